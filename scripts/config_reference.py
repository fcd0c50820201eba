"""Rewrites the sample config, and the tables of settings and samplers in docs/."""

import re
from pathlib import Path

from llm_server.config.reference import reference_tables, sample_config
from llm_server.llm.reference import sampler_table

ROOT = Path(__file__).resolve().parents[1]
MARK = "<!-- Written by scripts/config_reference.py from here on. -->\n"


def wanted_files() -> dict[Path, str]:
    manual = ROOT / "docs/configuration.md"
    prose, _ = manual.read_text(encoding="utf-8").split(MARK)
    samplers = ROOT / "docs/samplers.md"
    before, after = re.split(
        r"(?m)^\| Field \| `vllm`.*\n(?:\|.*\n)+", samplers.read_text(encoding="utf-8")
    )
    return {
        samplers: before + sampler_table() + after,
        manual: f"{prose}{MARK}\n{reference_tables()}",
        ROOT / "config/config.sample.yml": sample_config(),
    }


if __name__ == "__main__":
    for path, text in wanted_files().items():
        path.write_text(text, encoding="utf-8")
