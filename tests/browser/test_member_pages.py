"""A member's own page, signing in with a real OpenID provider, and the admin's list of members."""

import re
import subprocess
import sys

import pytest
import requests
from playwright.sync_api import expect

from tests.browser.steps import follow, press
from tests.support.clients import generate, wait_until
from tests.support.ports import free_port, is_listening
from tests.support.processes import ProcessTree
from tests.support.real_engines import CACHE
from tests.support.sharing import serving

PHONE = {"width": 360, "height": 740}
FITS = "document.documentElement.scrollWidth <= innerWidth"


@pytest.fixture
def provider(cleanup, tmp_path):
    """The mock needs an older Authlib than ours, so it gets an environment of its own."""
    venv, port = CACHE / "oidc-provider-mock-0.3.4", free_port()
    if not (program := venv / "bin/oidc-provider-mock").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        install = [venv / "bin/pip", "install", "-q", "oidc-provider-mock==0.3.4", "authlib==1.6.*"]
        subprocess.run(install, check=True)
    mock = ProcessTree([program, "--port", port], tmp_path / "provider.log")
    cleanup.callback(mock.kill)
    mock.wait_ready(lambda: is_listening(port), 30)
    return f"http://localhost:{port}"


def test_a_newcomer_has_a_working_config_in_three_clicks_until_they_lose_their_group(
    browser, engine, provider
):
    def set_groups(*groups):
        claims = {"preferred_username": "Zoë", "groups": groups}
        requests.put(f"{provider}/users/zoe", json=claims, timeout=5).raise_for_status()

    set_groups("readers")
    sign_in = {"provider": "oidc", "issuer": provider, "client_id": "us", "client_secret": "secret"}
    sign_in |= {"tiers": {"readers": "guest"}, "check_interval": 1}
    config = {"sign_in": sign_in, "tiers": {"guest": {"daily_tokens": 5000}}, "auth_required": True}
    with serving(engine, **config) as server, browser.new_context(viewport=PHONE) as context:
        page = context.new_page()
        page.goto(server.url)

        page.get_by_role("link", name="Sign in with").click()
        page.get_by_placeholder("sub").fill("zoe")
        press(page, "Authorize")
        expect(page.get_by_role("heading", name="Zoë")).to_be_visible()
        assert (page.url, page.evaluate(FITS)) == (f"{server.url}/me", True)
        press(page, "Create key")

        key = page.locator("#secret").inner_text()
        expect(page.locator("#agents")).to_contain_text(f"export LLM_SERVER_KEY={key}")
        assert generate(server, key=key).status == 200
        set_groups()
        wait_until(lambda: generate(server, key=key).status == 403, interval=0.2)
        set_groups("readers")
        wait_until(lambda: generate(server, key=key).status == 200, interval=0.2)


def test_a_member_sees_what_is_left_and_manages_their_keys_on_a_phone(page, server):
    first = server.add_key(name="<b>Ann</b>", tier="guest")
    page.set_viewport_size(PHONE)
    page.goto("/")
    follow(page, "My account")
    page.get_by_label("One of your keys").fill(first)
    press(page, "Sign in with this key")
    expect(page.get_by_role("heading", name="<b>Ann</b>")).to_be_visible()

    generate(server, key=first, max_tokens=4)
    expect(page.locator("#left")).to_contain_text("4,995 of 5,000")
    page.get_by_label("A label for a new key").fill("Phone")
    press(page, "Create key")
    phone = page.locator("#secret").inner_text()
    page.reload()
    expect(page.locator("#usage svg")).to_have_attribute("aria-label", re.compile("^5 tokens"))
    assert page.evaluate(FITS)
    press(page, "Revoke Phone")
    press(page, "Revoke")

    expect(page.locator("#news")).to_have_text("The key Phone is revoked.")
    assert [generate(server, key=key).status for key in (first, phone)] == [200, 401]


def test_the_admin_finds_members_and_changes_many_at_once(admin, server):
    keys = [server.add_key(name=name) for name in ("Renée", "René", "Bob")]
    follow(admin, "Members")
    search = admin.get_by_role("searchbox")

    search.fill("rene")
    press(admin, "Search")
    for name in ("Renée", "René"):
        admin.get_by_label(f"Select {name}", exact=True).check()
    admin.get_by_label("Tier", exact=False).last.select_option("guest")
    press(admin, "Move the selected")
    expect(admin.locator("#news")).to_have_text("Moved 2 members to the tier guest.")
    admin.get_by_label("Select all 2").check()
    press(admin, "Suspend the selected")
    press(admin, "Suspend")
    follow(admin, "René")
    press(admin, "Save")

    expect(admin.locator("#news")).to_have_text("Saved René.")
    expect(admin.get_by_role("row").filter(has_text="suspended")).to_have_count(2)
    assert [generate(server, key=key).status for key in keys] == [403, 403, 200]
    search.fill(keys[2])
    press(admin, "Search")
    expect(admin.locator("tbody tr")).to_contain_text(["Bob"])
    assert keys[2] not in admin.url + admin.content()


def test_the_admin_gives_a_member_a_tighter_key_and_a_link(admin, server):
    server.add_key(name="Cy", daily_tokens=1000)
    follow(admin, "Members")
    follow(admin, "Cy")

    follow(admin, "Add a key")
    admin.get_by_label("Label").fill("bot")
    admin.get_by_label("Uses").fill("1")
    press(admin, "Create key")
    bot = admin.locator("#secret").inner_text()
    follow(admin, "Done")
    follow(admin, "bot")
    admin.get_by_label("Uses").fill("2")
    press(admin, "Save")
    press(admin, "Make a link")
    admin.goto(admin.locator("#secret").inner_text())
    press(admin, "Sign in")

    expect(admin.locator("#keys")).to_contain_text("Its own limits: max uses 2.")
    assert [generate(server, key=bot).status for _ in "123"] == [200, 200, 403]
