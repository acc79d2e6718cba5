"""Errors that follow the logit, or the position."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.patterns.residuals import Residual, Residuals
from softmaxkit.verify.records import PatternKind

MOST_ROUGHNESS = 0.25
FEWEST_POINTS = 3  # that have a neighbour on either side


class Curve(NamedTuple):
    kind: PatternKind
    name: str  # of the variable
    variable: Array
    values: Array  # the errors, less a constant for each row
    pooled: bool  # one curve serves all rows
    repeats: bool = False


def smoothest(rows: Residuals, residual: Residual) -> Curve | None:
    """The variable that the errors are a function of. A plain one is preferred unless another is far better."""
    scored = [(roughness(curve, residual), curve) for curve in _curves(rows, residual)]
    least = min(score for score, _ in scored)
    return next(curve for score, curve in scored if score <= 2 * least + 0.01) if least < MOST_ROUGHNESS else None


def _curves(rows: Residuals, residual: Residual) -> Iterator[Curve]:
    values, usable, name = residual.values, residual.usable & np.isfinite(rows.logit), rows.logit_name
    top = np.where(usable, rows.logit, -np.inf).argmax(1)[:, None]
    depth = rows.logit - np.take_along_axis(rows.logit, top, 1)
    from_top, centred = values - np.take_along_axis(values, top, 1), values - medians(values, usable)
    position = np.broadcast_to(rows.columns.astype(float), values.shape)
    yield Curve("by-logit", f"{name} less its row's peak", depth, from_top, True)
    yield Curve("by-logit", name, rows.logit, centred, False)
    yield Curve("by-logit", name, rows.logit, values, True)
    for variable in (depth, rows.logit):
        yield Curve("by-logit", f"{name}, modulo ln 2", variable % math.log(2), from_top, variable is depth, True)
    for variable in (position, *rows.by_position):
        own = "position" if variable is position else "position's bias or distance"
        for pooled in (True, False):
            yield Curve("by-position", own, np.broadcast_to(variable, values.shape), centred, pooled)


def medians(values: Array, usable: Array) -> Array:
    rising = np.sort(np.where(usable, values, np.inf), 1)
    return np.take_along_axis(rising, np.maximum(usable.sum(1, keepdims=True) - 1, 0) // 2, 1)


def roughness(curve: Curve, residual: Residual) -> float:
    """How much of the errors' variation their neighbours along the variable leave unexplained: about 1 for noise."""
    usable = residual.usable & np.isfinite(curve.variable) & np.isfinite(curve.values)
    if not usable.any():
        return math.inf
    centred = curve.values - (np.median(curve.values[usable]) if curve.pooled else medians(curve.values, usable))
    groups = np.broadcast_to(np.arange(len(usable))[:, None] * (not curve.pooled), usable.shape)[usable]
    order = np.lexsort((curve.variable[usable], groups))
    x, y, noise, groups = *(one[usable][order] for one in (curve.variable, centred, residual.noise)), groups[order]
    inner = groups[:-2] == groups[2:]
    if np.count_nonzero(inner) < FEWEST_POINTS - 2 * (len(y) < 5):
        return math.inf
    along = np.nan_to_num((x[1:-1] - x[:-2]) / (x[2:] - x[:-2]), nan=0.5)
    missed = np.abs(y[1:-1] - y[:-2] - along * (y[2:] - y[:-2]))
    near = noise[1:-1] + (1 - along) * noise[:-2] + along * noise[2:]
    left, whole = np.maximum(missed - near / 2, 0)[inner], np.maximum(np.abs(y[1:-1]) - noise[1:-1] / 2, 0)[inner]
    # Few points lie on a smooth curve by luck, so they must lie on it exactly.
    return float(left.sum() / whole.sum() * (1 + 16 / len(left))) if whole.sum() > 0 else math.inf


def describe(curve: Curve, residual: Residual) -> str:
    usable = residual.usable & np.isfinite(curve.variable) & np.isfinite(curve.values)
    usable[1:] &= curve.pooled
    if curve.repeats or not usable.any():
        return (
            f"the error follows the {curve.name}, by {residual.amount(np.where(residual.usable, curve.values, np.nan))}"
        )
    order = np.argsort(curve.variable[usable])
    x, y = curve.variable[usable][order], curve.values[usable][order]
    places = sorted({0, len(x) - 1, int(np.abs(y).argmax()), int(np.abs(x - (x[0] + x[-1]) / 2).argmin())})
    points = ", ".join(f"{y[place]:+.2g} at {x[place]:.3g}" for place in places)
    return f"the error follows the {curve.name}: {'in one row, ' * (not curve.pooled)}{points}"
