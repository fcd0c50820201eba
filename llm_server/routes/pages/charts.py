"""The geometry of a column chart. It is in percent, so the chart stretches and its text doesn't."""

import math
from collections.abc import Sequence
from typing import NamedTuple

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
    """To a round number whose half is whole too."""
    unit: int = 10 ** max(len(str(value)) - 2, 0)
    steps = (2, 4, 6, 10, 16, 20, 24, 30, 40, 50, 60, 80, 100)
    return next(step * unit for step in steps if step * unit >= value)
