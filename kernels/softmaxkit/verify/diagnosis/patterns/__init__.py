"""What a failure looks like. That says which stage is wrong, even where no cause fits."""

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.patterns import curves, runs
from softmaxkit.verify.diagnosis.patterns.curves import Curve
from softmaxkit.verify.diagnosis.patterns.residuals import Residual, Residuals
from softmaxkit.verify.records import Pattern, PatternKind, Plot, Positions

MOST_POINTS = 2000
MOST_COLUMNS = 1 << 15  # that a shape is read from
LOOK_AT: dict[PatternKind, str] = {
    "non-finite": "what those rows have in common, and any inf - inf or 0 / 0 that it leads to",
    "support": "the mask, an underflow, a cut-off, or entries that were never written",
    "misplaced": "the indexing: strides, offsets and the order of axes",
    "row-factor": "the sum and the division; the exponentials are right",
    "block-factor": "how tiles, warps or lanes merge their maxima and sums",
    "by-logit": "exp, the scale, a cap or a clamp",
    "by-position": "the bias and the mask, and the handling of a row's ends",
    "scattered": "a race, memory that was never written, or another input",
}
Found = tuple[PatternKind, str]


def read(rows: Residuals, where: tuple[Positions, ...], moved: str | None, shared: str = "") -> tuple[Pattern, Plot]:
    """`moved` says where the values belong, if elsewhere. `shared` is what sets the failing rows' inputs apart."""
    near = rows.near_the_errors(MOST_COLUMNS)
    least = max(1, np.count_nonzero(near.wrong & _are_numbers(near)) / 2)
    shaped, residual, curve = _shape_of(
        near, [one for one in near.measures if (one.usable & near.wrong).sum() >= least]
    )
    found = (
        _non_finite(rows, shared)
        or (("misplaced", moved) if moved else None)
        or _support(rows, curve if residual is near.measures[0] else None, shared)
        or shaped
    )
    kind, summary = found
    return Pattern(kind, summary, LOOK_AT[kind], where), _plot(near, residual, curve if found is shaped else None)


def _are_numbers(rows: Residuals) -> Array:
    """Neither side is 0, dropped, infinite or NaN."""
    sides = [np.isfinite(side) & ~rows.is_nothing(side) for side in (rows.expected, rows.observed)]
    return np.asarray(sides[0] & sides[1])


def _non_finite(rows: Residuals, shared: str) -> Found | None:
    observed, expected = (
        rows.wrong & ~np.isfinite(side) & ~rows.is_nothing(side) for side in (rows.observed, rows.expected)
    )
    if observed.any():
        kinds = [
            name for name, test in (("NaN", np.isnan), ("infinity", np.isinf)) if test(rows.observed[observed]).any()
        ]
        return "non-finite", f"{' and '.join(kinds)} {_extent(observed, rows)}{shared}"
    return ("non-finite", f"numbers where NaN or infinity is right{shared}") if expected.any() else None


def _support(rows: Residuals, curve: Curve | None, shared: str) -> Found | None:
    lost, leaked = (rows.wrong & rows.is_nothing(side) for side in (rows.observed, rows.expected))
    nothing = "-inf" if rows.nothing < 0 else "zeros"
    if leaked.any():
        return "support", f"values where there should be {nothing}" + f", and {nothing} elsewhere" * bool(lost.any())
    highest_lost = np.where(lost, rows.logit, -np.inf).max(1, keepdims=True)
    are_lowest = (
        lost.any() and not (_are_numbers(rows) & (rows.logit < highest_lost)).any() and _are_numbers(rows).any(1).all()
    )
    if not lost.any() or (curve and are_lowest):  # a wrong curve may end in an underflow
        return None
    return "support", f"{nothing} " + (
        f"in place of the lowest {rows.logit_name}s" if are_lowest else _extent(lost, rows) + shared
    )


def _extent(marked: Array, rows: Residuals) -> str:
    whole = (
        (marked | rows.is_nothing(rows.expected) | ~rows.wrong).all(1)
        & (marked.sum(1) > 1)
        & ~(_are_numbers(rows)).any(1)
    )
    return "over whole rows" if whole[marked.any(1)].all() else "in place of some values"


def _shape_of(rows: Residuals, measures: list[Residual]) -> tuple[Found, Residual, Curve | None]:
    for residual in measures:
        if summary := runs.row_factor(residual):
            return ("row-factor", summary), residual, None
    for residual in measures:
        if summary := runs.block_factor(residual, rows.columns):
            return ("block-factor", summary), residual, None
    for residual in measures:
        if curve := curves.smoothest(rows, residual):
            return (curve.kind, curves.describe(curve, residual)), residual, curve
    failing, shown = np.flatnonzero(rows.wrong.any(0)), (measures or rows.measures)[0]
    if len(rows.wrong) > 2 and 0 < 2 * len(failing) <= len(rows.columns) and rows.wrong[:, failing].mean() > 0.7:
        return ("by-position", "the same positions are wrong in every failing row"), shown, None
    amount = "a few entries in a row are" if 4 * rows.wrong.mean() < 1 else "the values are"
    return ("scattered", f"{amount} off, in no order of {rows.logit_name} or position"), shown, None


def _plot(rows: Residuals, residual: Residual, curve: Curve | None) -> Plot:
    x = curve.variable if curve else np.broadcast_to(rows.columns, rows.wrong.shape)
    lost = np.where(rows.is_nothing(rows.observed), -np.inf, np.inf)
    y = np.where(residual.usable, curve.values if curve else residual.values, lost)
    shown = np.flatnonzero((residual.usable | (rows.wrong & ~_are_numbers(rows))) & np.isfinite(x))
    # The failing entries may be few, and must not be thinned out with the rest.
    groups = [shown[rows.wrong.flat[shown] == fails] for fails in (False, True)]
    shown = np.concatenate([group[:: 1 + len(group) // (MOST_POINTS // 2)] for group in groups])
    return Plot(
        "The errors of some failing rows",
        curve.name if curve else "position in the row",
        residual.label,
        x.flat[shown],
        y.flat[shown],
        rows.wrong.flat[shown],
    )
