"""Errors that are constant over a row, or over parts of one."""

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.patterns.residuals import UNEXPLAINED, Residual

MOST_ROWS_ASIDE = 0.2  # that may fail in another way
LANES = (2, 4, 8, 16, 32, 64, 128, 256)


def row_factor(residual: Residual) -> str | None:
    whole = np.zeros(1, int)
    if not _mostly(residual.is_constant_in(whole)):
        return None
    return f"each failing row is off as a whole, by {residual.amount(residual.means(whole))}"


def block_factor(residual: Residual, columns: Array) -> str | None:
    counts = residual.usable.sum(1)
    for width in block_widths(residual, columns):
        if _mostly(residual.is_constant_in(columns // width)):
            amount = residual.amount(residual.means(columns // width))
            return f"each block of {width} entries is off as a whole, by {amount}"
    sizes = np.where(residual.usable, np.abs(residual.values), 0.0)
    visible = np.count_nonzero(sizes > 4 * UNEXPLAINED * sizes.max(1, keepdims=True), axis=1)  # the rest fit anything
    for lanes in (lanes for lanes in LANES if 2 * lanes <= counts.max() and lanes <= visible.max()):
        if _mostly(residual.is_constant_in(columns % lanes)):
            return f"entries that lie {lanes} apart are off by the same amount, as in {lanes} lanes"
    steps = _steps(residual)
    runs = np.cumsum(steps, 1)
    # A stray entry makes two steps around a run of one.
    lone = np.count_nonzero(steps[:, 1:] & steps[:, :-1])
    if (
        steps.any()
        and 4 * steps.sum() <= counts.sum()
        and 2.5 * lone < steps.sum()
        and _mostly(residual.is_constant_in(runs))
    ):
        return f"each row is off in runs of varying length, by {residual.amount(residual.means(runs))}"
    return None


def block_widths(residual: Residual, columns: Array) -> list[int]:
    """Those that have a boundary wherever the error steps, widest first."""
    steps, (before, _) = _steps(residual), _previous(residual)
    low, high = columns[before[steps]], np.broadcast_to(columns, steps.shape)[steps]
    if not len(high):
        return []
    surest = np.argmin(high - low)
    ends = np.arange(max(low[surest] + 1, high[surest] - 16), high[surest] + 1)
    widths = np.arange(ends[-1], 1, -1)
    widths = widths[(ends[:, None] % widths == 0).any(0)]
    return [width for width in widths.tolist() if (high // width > low // width).all()][:4]


def _steps(residual: Residual) -> Array:
    """Where the error differs from the last one that said anything."""
    before, exists = _previous(residual)
    values, noise = (np.take_along_axis(array, before, 1) for array in (residual.values, residual.noise))
    size = np.where(residual.usable, np.abs(residual.values), 0.0).max(1, keepdims=True)
    return np.asarray(
        exists & residual.usable & (np.abs(residual.values - values) > residual.noise + noise + UNEXPLAINED * size)
    )


def _previous(residual: Residual) -> tuple[Array, Array]:
    places = np.maximum.accumulate(np.where(residual.usable, np.arange(residual.values.shape[1]), -1), 1)
    before = np.pad(places[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
    return np.maximum(before, 0), before >= 0


def _mostly(rows: Array) -> bool:
    return bool(len(rows) and rows.mean() >= 1 - MOST_ROWS_ASIDE)
