"""The pattern of a failed `diff`."""

import math
from collections.abc import Mapping

import numpy as np

from softmaxkit.dtypes import F64, Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.sources import Shape, Source
from softmaxkit.verify.comparing.slabs import Grid
from softmaxkit.verify.diagnosis import patterns
from softmaxkit.verify.diagnosis.causes import sampling
from softmaxkit.verify.diagnosis.causes.reading import gather
from softmaxkit.verify.diagnosis.evidence import Failure
from softmaxkit.verify.diagnosis.patterns import curves, moves, residuals
from softmaxkit.verify.diagnosis.patterns.residuals import Residuals
from softmaxkit.verify.diff.rules import Kind
from softmaxkit.verify.records import Pattern, Plot

ENTRIES = 1 << 14  # of the sample, unless a few rows have more


def pattern_of(
    a: Source, b: Source, grid: Grid, kind: Kind, failure: Failure, numbers: Mapping[str, float]
) -> tuple[Pattern, Plot]:
    length = math.prod(grid.shape[axis] for axis in grid.axes)
    firsts = np.array(failure.failing_rows[: max(3, ENTRIES // length)])
    columns = np.arange(length) if length <= ENTRIES else sampling.excerpt(grid.shape, grid.axes, failure.worst_entry)

    def read(source: Source, rows: Array, columns: Array) -> Array:
        return gather(source, sampling.indices_of(grid.shape, grid.axes, rows, columns)).astype(F64)

    def allowed(values: Array) -> Array:
        return np.abs(values) * numbers["rtol"] + numbers["atol"] + numbers["by_magnitude"] * numbers["magnitude"]

    def recognise(number: int, entries: Array, candidates: Array) -> Array:
        seen = observed[number, entries]
        return np.asarray((np.abs(read(a, candidates, columns[entries]) - seen) <= allowed(seen)).all(1))

    with np.errstate(all="ignore"):
        expected, observed = read(a, firsts, columns), read(b, firsts, columns)
        rows = _residuals(expected, observed, allowed(expected) + 1e-150, columns, kind)
        moved = moves.within_rows(rows) or moves.between_rows(rows, firsts, grid.row_shape, recognise)
        pattern, plot = patterns.read(rows, failure.where, moved or _shuffled(a, b, grid.shape, numbers["rtol"]))
    return pattern._replace(look_at=LOOK_AT.get(pattern.kind, pattern.look_at)), plot


# A and B may come from any operation.
LOOK_AT = {
    "row-factor": "what is applied to each row as a whole: a norm, a sum or a scale",
    "block-factor": "how tiles are merged, or a scale for each block",
    "by-logit": "a function of each value: a scale, an activation, a clamp or rounding",
    "by-position": "what differs from position to position: a bias, a weight or a mask",
}


def _residuals(expected: Array, observed: Array, allowed: Array, columns: Array, kind: Kind) -> Residuals:
    alike = (expected == observed) | (np.isnan(expected) & np.isnan(observed))
    measures = [residuals.ratio(expected, observed, allowed), residuals.difference(expected, observed, allowed)]
    gap = observed - expected
    if kind == "logits":
        fills = (expected <= HIGHEST_FILL) & (observed <= HIGHEST_FILL)
        gap = np.where(fills, np.nan, gap)
        gap = gap - np.nan_to_num(curves.medians(gap, np.isfinite(gap)), posinf=0.0)
        alike, measures = alike | fills, [measures[1]._replace(values=gap)]
    logit, name = (np.log(expected), "log-probability") if kind == "probabilities" else (expected, kind[:-1])
    wrong = ~(alike | (np.abs(gap) <= allowed))
    return Residuals(expected, observed, wrong, measures, logit, name, columns, -np.inf if kind == "logits" else 0.0)


def _shuffled(a: Source, b: Source, shape: Shape, rtol: float) -> str | None:
    if math.prod(shape) > 64 * ENTRIES:
        return None
    expected, observed = (
        source.read(tuple(map(slice, [0] * len(shape), shape, strict=False))).astype(F64).ravel() for source in (a, b)
    )
    return "B holds A's values in other places" if moves.holds_the_same(expected, observed, rtol) else None
