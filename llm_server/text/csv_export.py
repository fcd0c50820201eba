"""Rows as CSV that a spreadsheet shows and does not run."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from llm_server.generation import Json


def as_csv(columns: Sequence[str], rows: Iterable[Json]) -> str:
    text = io.StringIO()
    cells = ([_inert(row[column]) for column in columns] for row in rows)
    csv.writer(text).writerows([columns, *cells])
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, and round an id like 1234e5."""
    at_risk = isinstance(value, str) and re.match(r"\s*[=+@-]|\d+(e\d+)?$", value)
    return f"'{value}" if at_risk else value
