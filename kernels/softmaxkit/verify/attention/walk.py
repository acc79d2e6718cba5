"""One pass over attention's output, beside the right one."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from softmaxkit import system
from softmaxkit.dtypes import F64, Array
from softmaxkit.jit.expressions import Entries, Term
from softmaxkit.sources import Region, Source, read_under, shape_of
from softmaxkit.streaming import Limits, Progress, unwatched
from softmaxkit.verify.attention.allowance import Bound, Sums
from softmaxkit.verify.attention.attending import MOST_KEYS, Attending, Held, unit_of
from softmaxkit.verify.attention.heads import Heads, pieces, rows_of
from softmaxkit.verify.check.walk import Walk, Walked
from softmaxkit.verify.comparing import shares, views
from softmaxkit.verify.comparing.slabs import MOST_INTERPRETED, Grid, Slab
from softmaxkit.verify.comparing.tally import Tally
from softmaxkit.verify.comparing.witnesses import Witnesses
from softmaxkit.verify.precision import precision_of

AXES = ("batches", "heads", "queries", "channels")
THREAD_BYTES = 24 << 20
MOST_INTERPRETED_SCORES = 1 << 20


class Right(NamedTuple):
    """For a region of rows."""

    output: Array
    allowed: Array
    sums: Sums
    peak: Array
    is_uniform: Array  # an empty row that is taken for the mean of the values


@dataclass(frozen=True)
class AttentionWalk(Walk):
    """`inputs["x"]` is the `Heads`. `observed` is the output."""

    lse: Source | None = None
    held: Held | None = None

    @property
    def heads(self) -> Heads:
        heads = self.inputs["x"]
        assert isinstance(heads, Heads)
        return heads

    @cached_property
    def bound(self) -> Bound:
        # Weights meet the values in their type, unless those are only stored narrower than the queries.
        weights = min(precision_of(self.heads.q.dtype), precision_of(self.heads.v.dtype), key=lambda one: one.eps)
        return Bound(self.judge, weights, self.heads.q.shape[3])

    def right(self, region: Region, observed: Array) -> Right:
        compiled = self.judge.problem.size > MOST_INTERPRETED_SCORES
        sums, peak = Attending(self.heads, self.judge, region, self.held, compiled).sums()
        empty, policy = sums.lse == -np.inf, self.judge.problem.options.empty_rows
        with np.errstate(all="ignore"):
            output, allowed = sums.output, self.bound.of_output(sums)
            is_uniform = empty & (
                policy == "uniform" or self.judge.takes_uniform & (observed != 0).any(3, keepdims=True)
            )
            if is_uniform.any():
                mean, size = self._mean_values(region)
                eps = 4 * self.bound.weights.eps + self.judge.numbers["eps_sum"] + self.judge.numbers["eps_out"]
                output, allowed = np.where(is_uniform, mean, output), allowed + np.where(is_uniform, eps * size, 0.0)
        return Right(np.where(empty, np.nan, output) if policy == "nan" else output, allowed, sums, peak, is_uniform)

    def _mean_values(self, region: Region) -> Array:
        """And their mean size."""
        own, keys = self.heads.key_heads(region[1]), self.heads.shape[3]
        blocks = (rows_of(self.heads.v, region[0], own, block) for block in pieces(slice(0, keys), MOST_KEYS))
        totals = sum(np.stack([block, np.abs(block)]).sum(3, keepdims=True) for block in blocks)
        return np.repeat(np.asarray(totals) / keys, shape_of(region)[1] // (own.stop - own.start), 2)

    def shares_of(self, region: Region) -> Array:
        """Each row's worst, without a tally."""
        observed = rows_of(self.observed, *region[:3])
        right = self.right(region, observed)
        return np.asarray(shares_within(observed, right.output, right.allowed).max(3))

    def run(
        self, limits: Limits, progress: Progress = unwatched, with_maps: bool = False, independent: bool = False
    ) -> AttentionWalked:
        shape, numbers = self.observed.shape, self.judge.numbers
        threads = max(1, min(limits.threads or system.usable_cores(), limits.budget // THREAD_BYTES))
        tile, compiled = (*unit_of(self.heads), shape[3]), math.prod(shape) > 16 * MOST_INTERPRETED
        grid = Grid(shape, (3,), (0, 1, 2, 3), tile, threads, compiled, AXES)
        walked, observed = Walked(self, Tally(grid, numbers, with_maps), Witnesses()), views.Remembering(self.observed)
        totals = self.lse and Walked(self, Tally(grid.collapsed(), numbers, with_maps), Witnesses())

        def work(slab: Slab) -> None:
            right = self.right(slab.region, observed.read(slab.region))
            counted = slab.per_row(self.rows) if self.rows else None
            if self.tolerance.empty_rows == "ignore":
                counted = slab.flat(right.peak > -np.inf) & (True if counted is None else counted)
            _compare(walked, slab, counted, right.output, right.allowed, observed.read(slab.region))
            _add_row_facts(walked.tally, slab, counted, right)
            if totals and self.lse:
                _compare(totals, slab.collapsed(), counted, *self._right_lse(right, read_under(self.lse, slab.region)))

        for _ in grid.walk({}, numbers, work, progress):
            pass
        return AttentionWalked(self, walked.tally, walked.witnesses, totals or None)

    def _right_lse(self, right: Right, observed: Array) -> tuple[Array, Array, Array]:
        """Kernels agree on no value for an empty row, but for its not being NaN."""
        with np.errstate(all="ignore"):
            free = (right.sums.lse == -np.inf) & ~np.isnan(observed)
            allowed = self.bound.of_lse(right.sums, precision_of(observed.dtype).eps)
            return np.where(free, observed.astype(F64), right.sums.lse), allowed, observed


@dataclass(frozen=True)
class AttentionWalked(Walked):
    lse: Walked | None = None


def shares_within(observed: Array, expected: Array, allowed: Array) -> Array:
    """As `measure`, on arrays."""
    with np.errstate(all="ignore"):
        alike = (observed == expected) | (np.isnan(expected) & ~np.isfinite(observed))
        return np.where(alike, 0.0, np.fmin(np.abs(observed - expected) / allowed, np.inf))


def measure(at: Entries[Any]) -> dict[str, Term]:
    """Where a kept input is not finite, so is the result: in what way depends on the order of the sums."""
    expected, observed = at.entry("expected"), at.entry("observed")
    alike = at.equal(expected, observed) | (at.is_nan(expected) & ~(abs(observed) < math.inf))
    return shares.measures(at, shares.Pair(expected, observed, abs(observed - expected), at.entry("allowed"), alike))


def _compare(
    walked: Walked, rows: Slab, counted: Array | None, expected: Array, allowed: Array, observed: Array
) -> None:
    arrays = {"expected": expected, "allowed": allowed, "observed": observed}
    readers = {name: partial(lambda values, region: values, values) for name, values in arrays.items()}
    slab = Slab(rows.grid, rows.region, readers, rows.numbers, 1)
    slab.visit(measure, None, partial(walked.tally.add_tile, slab, counted))
    walked.tally.add_rows(slab, counted, slab.rows["worst"])
    walked.witnesses.add(slab, counted, slab.rows["worst"])


def _add_row_facts(tally: Tally, slab: Slab, counted: Array | None, right: Right) -> None:
    peak, among = slab.flat(right.peak), True if counted is None else counted
    kinds = {"nan_rows": peak == np.inf, "empty": peak == -np.inf, "uniform": slab.flat(right.is_uniform)}
    tally.count({name: np.count_nonzero(rows & among) for name, rows in kinds.items()})
    tally.raise_to(np.isfinite(peak) & among, {"peak": peak, "negated_peak": -peak})
    squares, values, count = np.split(right.sums.totals[..., :-1], [right.output.shape[3], -1], 3)
    with np.errstate(all="ignore"):
        shared = np.square(values).sum(3) / count[..., 0] / squares.sum(3)
    tally.raise_to(None, {"unshared": 1 - shared.ravel()})
