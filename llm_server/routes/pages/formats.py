"""How the templates write numbers, times and tables."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import cycle
from types import MappingProxyType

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
    """Gives each cell its column's heading, which a phone shows above it."""
    labels = cycle(escape(heading.rstrip("#")) for heading in headings)
    return Markup(re.sub(r"<t[dh]\b", lambda tag: f'{tag[0]} data-label="{next(labels)}"', rows))


FILTERS = MappingProxyType(
    {it.__name__: it for it in (number, compact, duration, moment, json, labelled)}
)
