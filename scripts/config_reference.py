"""Rewrites the sample config, and the tables of settings and samplers in docs/."""

import re
from pathlib import Path

from llm_server.config.reference import sample_config
from scripts.doc_tables import feature_table, reference_tables, sampler_table

ROOT = Path(__file__).resolve().parents[1]
MARK = "<!-- Written by scripts/config_reference.py from here on. -->\n"


def move_limits(page: str, tables: str) -> tuple[str, str]:
    """A setting with a row in the page of limits stands only there, beside a cell of its own."""
    rows = tables.splitlines(keepends=True)

    def moved(old: re.Match[str]) -> str:
        row = next(it for it in rows if it.startswith(old[1]))
        rows.remove(row)
        return f"{row.rstrip()}{old[2]}"

    page = re.sub(r"(?m)^(\| `\w+` \|)[^|\n]*\|[^|\n]*\|(.*\|)$", moved, page)
    return page, re.sub(r"### .*\n\n.*\n[|-]+\n\n", "", "".join(rows))  # no empty table


def wanted_files() -> dict[Path, str]:
    manual = ROOT / "docs/configuration.md"
    prose, _ = manual.read_text(encoding="utf-8").split(MARK)
    samplers = ROOT / "docs/samplers.md"
    before, between, after = re.split(
        r"(?m)^\| (?:Field|Feature \| Fields) \| `vllm`.*\n(?:\|.*\n)+",
        samplers.read_text(encoding="utf-8"),
    )
    limits = ROOT / "docs/limits.md"
    limits_page, tables = move_limits(limits.read_text(encoding="utf-8"), reference_tables())
    return {
        limits: limits_page,
        samplers: before + sampler_table() + between + feature_table() + after,
        manual: f"{prose}{MARK}\n{tables}",
        ROOT / "config/config.sample.yml": sample_config(),
    }


if __name__ == "__main__":
    for path, text in wanted_files().items():
        path.write_text(text, encoding="utf-8")
