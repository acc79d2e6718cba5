"""A plot as SVG inside a page."""

import html
import math

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.records import Plot

WIDTH, HEIGHT = 720, 300
LEFT, RIGHT, TOP, BOTTOM = 78, 708, 22, 244  # of the area that the finite points fill
BEYOND = 12  # from that area, where the points lie that have no finite y
TICKS = 6


def render(plot: Plot) -> str:
    finite = np.isfinite(plot.y)
    across, up = _Axis(plot.x, LEFT, RIGHT), _Axis(np.append(plot.y[finite], plot.limit or 0.0), BOTTOM, TOP)
    heights = np.where(finite, up.places(plot.y), np.where(plot.y < 0, BOTTOM + BEYOND, TOP - BEYOND))
    parts = [_line(LEFT, y, RIGHT, y) + _label(LEFT - 6, y + 4, text, "end") for y, text in up.ticks()]
    parts += [_line(x, TOP, x, BOTTOM) + _label(x, BOTTOM + 30, text) for x, text in across.ticks()]
    for edge, text in ((BOTTOM + BEYOND, "lost"), (TOP - BEYOND, "no number")):
        parts += [_label(LEFT - 6, edge + 4, text, "end")] * bool((heights == edge).any())
    if plot.limit is not None:
        y = float(up.places(np.asarray(plot.limit)))
        parts += [_line(LEFT, y, RIGHT, y, "limit"), _label(RIGHT, y - 4, "limit", "end")]
    for kind, chosen in (("passes", ~plot.fails), ("fails", plot.fails)):
        points = zip(across.places(plot.x[chosen]).tolist(), heights[chosen].tolist(), strict=True)
        dots = "".join(dict.fromkeys(f"M{x:.1f} {y:.1f}h0" for x, y in points))
        parts.append(f'<path class="{kind}" d="{dots}"/>')
    parts.append(_label((LEFT + RIGHT) / 2, HEIGHT - 6, plot.across))
    parts.append(f'<g transform="rotate(-90)">{_label(-(TOP + BOTTOM) / 2, 13, plot.up)}</g>')
    name = html.escape(f"{plot.up} against {plot.across}")
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{name}">{"".join(parts)}</svg>'


class _Axis:
    def __init__(self, values: Array, start: float, end: float) -> None:
        values = np.clip(values, -1e300, 1e300)
        self.low, self.high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        if self.high - self.low <= 1e-9 * abs(self.high) + 1e-300:
            self.low, self.high = self.low - (abs(self.low) or 1) / 2, self.high + (abs(self.high) or 1) / 2
        self.start, self.end = start, end

    def places(self, values: Array) -> Array:
        part = (np.clip(values, self.low, self.high) - self.low) / (self.high - self.low)
        return np.asarray(self.start + part * (self.end - self.start))

    def ticks(self) -> list[tuple[float, str]]:
        least = (self.high - self.low) / TICKS
        decade = 10.0 ** math.floor(math.log10(least))
        step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)
        values = np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1) * step
        return list(zip(self.places(values).tolist(), (f"{value:.7g}" for value in values), strict=True))


def _line(x1: float, y1: float, x2: float, y2: float, kind: str = "grid") -> str:
    return f'<path class="{kind}" d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"/>'


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{html.escape(text)}</text>'
