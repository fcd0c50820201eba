"""How the templates write numbers, times, tables and charts."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import cycle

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


def percent(share: float | None) -> str:
    return _NOTHING if share is None else f"{share:.0%}"


_MAX_LABELS = 4
_FILLED = 0.72  # of a column's share of the width
_UNITS: dict[str, Callable[[float], str]] = {
    "share": percent,
    "seconds": lambda value: f"{round(value, 1):g} s",
}


def chart(labels: Sequence[str], series: Mapping[str, Sequence[float | None]], unit: str) -> Markup:
    """Stacks the series as columns, but draws durations over each other, the largest first. The
    geometry is in percent, so that the chart stretches and its text does not."""
    write, is_stacked = _UNITS.get(unit, number), unit != "seconds"
    stacks = [[value or 0 for value in values] for values in zip(*series.values(), strict=True)]
    heights = list(map(sum if is_stacked else max, stacks))
    top, share = 1 if unit == "share" else _round_up(math.ceil(max(heights))), 100 / len(labels)
    names, shown = [escape(name) for name in series], [escape(label) for label in labels]
    parts = []
    for at in (0, 50, 100):
        mark = _UNITS.get(unit, compact)(top * (100 - at) / 100) if at < 100 else 0
        parts.append(f'<line x1="0" x2="100%" y1="{at}%" y2="{at}%"/>')
        parts.append(f'<text x="-8" y="{at}%" dy="4" text-anchor="end">{mark}</text>')
    for at, stack in enumerate(stacks):
        x, base = share * (at + (1 - _FILLED) / 2), 0.0
        for layer, value in enumerate(stack):
            if value:
                height = max(100 * value / top, 1)
                parts.append(
                    f'<rect class="layer-{layer}" x="{x:.2f}%" y="{100 - base - height:.1f}%" '
                    f'width="{share * _FILLED:.2f}%" height="{height:.1f}%">'
                    f"<title>{shown[at]}: {write(value)} {names[layer]}</title></rect>"
                )
                base += height * is_stacked
    every = 24 if len(labels) == 7 * 24 else math.ceil(len(labels) / _MAX_LABELS)
    for at in range(every // 2, len(labels), every):
        place = f'x="{share * (at + 0.5):.2f}%" y="100%" dy="18" text-anchor="middle"'
        parts.append(f"<text {place}>{shown[at][-5:]}</text>")
    most = f"The most was {write(max(heights))}, at {shown[heights.index(max(heights))]}."
    total = "" if unit else f"{number(sum(heights))} "
    label = f"{total}{', '.join(names)}{' in all' * bool(total)}. {most}"
    return Markup(
        f'<div class="chart"><svg role="img" aria-label="{label}">{"".join(parts)}</svg></div>'
    )


def _round_up(value: int) -> int:
    unit: int = 10 ** max(len(str(value)) - 2, 0)
    steps = (2, 4, 6, 10, 16, 20, 24, 30, 40, 50, 60, 80, 100)
    return next(step * unit for step in steps if step * unit >= value)


FILTERS = (number, compact, duration, percent, moment, json, labelled)
