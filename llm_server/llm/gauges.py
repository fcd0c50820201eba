"""Reads a few figures from an engine's Prometheus page."""

import re
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families


def read_gauges(page: bytes, names: Sequence[str]) -> list[float | None]:
    """Each one's sum over its labels, or None if it is not there."""
    # The page is long and the parser slow, so it gets only the lines that matter.
    wanted = rf"(?m)^(?:{'|'.join(map(re.escape, names))})[ {{].*"
    lines = "\n".join(re.findall(wanted, page.decode(errors="replace")))
    sums: dict[str, float] = {}
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            sums[sample.name] = sums.get(sample.name, 0) + sample.value
    return [sums.get(name) for name in names]
