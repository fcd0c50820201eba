"""How the templates write numbers, times, tables and charts."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import cycle
from typing import NamedTuple

import orjson
from markupsafe import Markup, escape

_NOTHING = "–"


def number(value: float | None) -> str:
    return _NOTHING if value is None else f"{value:,.0f}"


def compact(value: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{float(f'{value / size:.3g}'):g}{letter}"
    return f"{value:.0f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _NOTHING
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def moment(timestamp: float | None, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    if timestamp is None:
        return _NOTHING
    # A key's expiry can be any number, and the calendar ends with the year 9999.
    return datetime.fromtimestamp(min(max(timestamp, 0), 253402300799), UTC).strftime(form)


def json(value: object) -> str:
    """Jinja's `tojson` is for scripts, and would spell `<|end|>` in escapes."""
    return orjson.dumps(value).decode()


def labelled(rows: Markup, headings: Sequence[str]) -> Markup:
    labels = cycle(escape(heading.rstrip("#")) for heading in headings)
    return Markup(re.sub(r"<t[dh]\b", lambda tag: f'{tag[0]} data-label="{next(labels)}"', rows))


_MAX_LABELS = 5
_FILLED = 0.72  # of a column's share of the width


class Column(NamedTuple):
    x: float
    width: float
    height: float
    labelled: bool


class Chart(NamedTuple):
    top: int
    columns: list[Column]


def columns(values: Sequence[int]) -> Chart:
    """The geometry is in percent, so that the chart stretches and its text does not."""
    top, share = _round_up(max(values)), 100 / len(values)
    every = math.ceil(len(values) / _MAX_LABELS)
    return Chart(
        top,
        [
            Column(
                x=round(share * (at + (1 - _FILLED) / 2), 3),
                width=round(share * _FILLED, 3),
                height=round(max(100 * value / top, 1), 2) if value else 0,
                labelled=at % every == every // 2,
            )
            for at, value in enumerate(values)
        ],
    )


def _round_up(value: int) -> int:
    unit: int = 10 ** max(len(str(value)) - 2, 0)
    steps = (2, 4, 6, 10, 16, 20, 24, 30, 40, 50, 60, 80, 100)
    return next(step * unit for step in steps if step * unit >= value)


FILTERS = (number, compact, duration, moment, json, labelled)
