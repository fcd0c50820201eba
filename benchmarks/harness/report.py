"""Figures as Markdown and JSON."""

import json
import math
import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path


def number(value: float) -> str:
    """Three significant digits, never an exponent."""
    if value == 0 or not math.isfinite(value) or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def write_json(path: Path, **results: object) -> None:
    machine = {
        "system": platform.system(),
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    }
    path.write_text(json.dumps({"machine": machine, **results}, indent=2) + "\n")
