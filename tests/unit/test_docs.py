"""The manual's links lead somewhere, and the README leads to every page."""

import re

import pytest

from llm_server.routes.pages.client_configs import client_configs
from tests.support.processes import ROOT

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def links(page):
    """Each relative one, as its file and its anchor."""
    for link in re.findall(r'(?:\]\(|src="|href=")([^)"\s]+)', prose(page)):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name
)
def test_every_link_resolves(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]

    assert broken == []


def test_the_readme_links_every_page():
    assert set(PAGES) - {target for target, _ in links(README)} == set()


def test_the_manual_has_the_configs_of_the_connect_card():
    manual = (ROOT / "docs/clients.md").read_text(encoding="utf-8")

    for config in client_configs("http://127.0.0.1:5000", "MODEL", 65536, 8192):
        assert f"\n{config.text}\n" in manual, config.client
