"""A figure with no peer to compare, and the limit that it should stay within."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.harness.report import markdown_table, number


@dataclass(frozen=True)
class Finding:
    what: str
    value: float
    unit: str = ""
    at_most: float | None = None

    def target(self) -> str:
        if self.at_most is None:
            return ""
        verdict = "met" if self.value <= self.at_most else "MISSED"
        return f"at most {_quantity(self.at_most, self.unit)}: {verdict}"


def ratio(what: str, value: float, base: float, at_most: float | None = None) -> Finding:
    return Finding(what, value / base if base else float("inf"), "×", at_most)


def table(findings: Iterable[Finding]) -> str:
    rows = ([each.what, _quantity(each.value, each.unit), each.target()] for each in findings)
    return markdown_table(["measure", "result", "target"], rows)


def _quantity(value: float, unit: str) -> str:
    return f"{number(value)}{'' if unit in ('', '×', '%') else ' '}{unit}"
