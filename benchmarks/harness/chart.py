"""One SVG of bar panels, on a transparent ground."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from benchmarks.harness.report import number

_PANEL_WIDTH, _LABEL_WIDTH, _BAR_END, _ROW, _MARGIN = 430, 90, 330, 22, 12
_LETTER_WIDTH = 8
# Mid-tones, as a page's theme need not match the system's that a media query would see.
_STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#767f89}.title{font-weight:600}"
    "rect{fill:#9aa3ad}rect.ours{fill:#2f81f7}text.ours{fill:#2f81f7;font-weight:600}"
)


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    values: Mapping[str, float]


def bar_chart(panels: Sequence[Panel], highlight: str) -> str:
    panel_height = (max(len(panel.values) for panel in panels) + 2) * _ROW
    width = min(len(panels), 2) * _PANEL_WIDTH + 2 * _MARGIN
    height = (len(panels) + 1) // 2 * panel_height + _ROW + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">',
        f"<title>{escape(highlight)} beside other gateways</title>",
        f"<style>{_STYLE}</style>",
    ]
    for place, panel in enumerate(panels):
        x, y = _MARGIN + place % 2 * _PANEL_WIDTH, _ROW + place // 2 * panel_height
        parts += [f'<g transform="translate({x} {y})">', *_draw(panel, highlight), "</g>"]
    note = "Shorter is better. Each panel has its own linear scale."
    parts += [f'<text x="{_MARGIN}" y="{height - _MARGIN}">{note}</text>', "</svg>"]
    return "\n".join(parts) + "\n"


def _draw(panel: Panel, highlight: str) -> list[str]:
    parts = [f'<text class="title">{escape(panel.title)}</text>']
    longest = max(*panel.values.values(), 1e-9)
    left = max(_LABEL_WIDTH, _LETTER_WIDTH * max(map(len, panel.values)))
    for row, (name, value) in enumerate(panel.values.items(), start=1):
        y, length = row * _ROW, max(1.5, value / longest * (_BAR_END - left))
        style = ' class="ours"' if name.startswith(highlight) else ""
        label = f"{number(value)} {escape(panel.unit)}"
        parts += [
            f'<text{style} y="{y}">{escape(name)}</text>',
            f'<rect{style} x="{left}" y="{y - 12}" width="{length:.1f}" height="15"/>',
            f'<text{style} x="{left + length + 6:.1f}" y="{y}">{label}</text>',
        ]
    return parts
