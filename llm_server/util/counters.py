"""Counts by caller, which must not keep an entry for everyone who ever came."""

from collections import Counter


def add_to(counts: Counter[str], name: str, change: int) -> int:
    """Returns the sum. A name at zero is forgotten."""
    if count := counts.pop(name, 0) + change:
        counts[name] = count
    return count
