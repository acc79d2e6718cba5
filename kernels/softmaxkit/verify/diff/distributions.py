"""What `diff` says of rows as distributions: KL, top choices and perplexity."""

import math
import threading
from collections import Counter
from dataclasses import replace

import numpy as np

from softmaxkit import dtypes, imports, placement
from softmaxkit.dtypes import F64, Array
from softmaxkit.errors import InputError
from softmaxkit.sources import Shape, Source, reshaped
from softmaxkit.verify import wording
from softmaxkit.verify.bound.allowance import MOST_FITTED
from softmaxkit.verify.comparing.slabs import Grid, Slab
from softmaxkit.verify.comparing.tally import MOST_SAMPLED, largest_places, percentiles, spread
from softmaxkit.verify.diff.rules import SIDES, Rule
from softmaxkit.verify.records import Difference, Distributions, Flip, Pattern, Plot

MOST_FLIPS, MOST_POSITIONS = 10, 2048
MOST_ROUNDED_KL = 0.1  # a mean that rounding, or 4-bit weights, may reach
LONGEST_SEARCHED = 1 << 24  # entries of a row whose top choice is looked up


class Gathered:
    """From slabs, in any order."""

    def __init__(self, a: Source, b: Source, grid: Grid, rule: Rule, k: int, targets: Source | None) -> None:
        self.sides, self.grid, self.rule, self.k = (a, b), grid, rule, k
        self.targets = targets and _laid(targets, grid)
        self.counts, self.largest = Counter[str](), np.zeros(3)  # KL, variation and shift
        self.sums: dict[str, list[float]] = {name: [] for name in ("kl", *SIDES)}
        self.samples: list[Array] = []
        self.flips: list[tuple[float, Shape]] = []
        self.positions = next((length for length in reversed(grid.row_shape) if length > 1), 1)
        self.by_position = np.zeros((2, min(self.positions, MOST_POSITIONS)))  # sums of KL, and counts
        self._lock = threading.Lock()

    def add(self, slab: Slab, counted: Array | None) -> None:
        chosen = np.ones(slab.row_count, bool) if counted is None else counted
        rows = {name: values[chosen] for name, values in slab.rows.items()}
        kl, variation, numbers = rows["kl"], np.minimum(rows["variation"], 1.0), slab.row_numbers[chosen]
        agrees, shifts = rows["common_top_1"] > 0, np.abs(rows.get("shift", 0 * variation))
        flipped = np.flatnonzero(~agrees)[largest_places(kl[~agrees], MOST_FLIPS)]
        firsts = np.stack(np.unravel_index(numbers, self.grid.row_shape), 1)
        losses = self._losses(slab.per_row(self.targets)[chosen], firsts, rows) if self.targets else {}
        cells = numbers % self.positions * self.by_position.shape[1] // self.positions
        with self._lock:
            self.counts.update(
                rows=len(kl),
                top_1=int(agrees.sum()),
                top_k=int(np.minimum(rows["common_top_k"], self.k).sum()),
                tied=int((agrees & (rows["top_1_places"] > rows["common_top_1"])).sum()),
                shifted=int(np.count_nonzero(shifts)),
                targets=len(losses.get("expected", ())),
            )
            self.largest = np.fmax(self.largest, [values.max(initial=0.0) for values in (kl, variation, shifts)])
            for name, values in ({"kl": kl} | losses).items():
                self.sums[name].append(float(values.sum()))
            self.samples.append(
                np.array([kl, variation])[:, spread(len(kl), MOST_SAMPLED / math.prod(self.grid.row_shape))]
            )
            self.flips = sorted([*self.flips, *((-float(kl[at]), tuple(firsts[at].tolist())) for at in flipped)])[
                :MOST_FLIPS
            ]
            self.by_position += [np.bincount(cells, weights, self.by_position.shape[1]) for weights in (kl, None)]

    def _losses(self, targets: Array, firsts: Array, rows: dict[str, Array]) -> dict[str, Array]:
        """Minus the log-probability of each row's target. Rows with a negative target are left out."""
        with imports.guarded():
            from softmaxkit.verify.diagnosis.causes.reading import gather

        (axis,), used = self.grid.axes, targets >= 0
        if (targets >= self.grid.shape[axis]).any():
            reason = f"targets holds {targets.max()}, but a row has {self.grid.shape[axis]:,} entries"
            raise InputError(reason, operand="targets")
        indices = tuple(
            targets[used].astype(np.int64) if own == axis else index for own, index in enumerate(firsts[used].T)
        )
        losses = {}
        for side, source in zip(SIDES, self.sides, strict=True) if used.any() else ():
            values = gather(source, indices).astype(F64)
            with np.errstate(all="ignore"):
                is_logits = self.rule.kind == "logits"
                losses[side] = (
                    (rows[f"{side}_peak"] + rows[f"{side}_log_total"])[used] - values if is_logits else -np.log(values)
                )
        return losses

    def added_to(self, difference: Difference, with_plot: bool) -> Difference:
        found, limit = self._distributions(), self.rule.max_mean_kl
        plots = (self._plot(), *difference.plots) if with_plot else difference.plots
        difference = replace(difference, distributions=found, plots=plots, notes=self._notes(found))
        if limit is not None and difference.passed and difference.errors:
            share = found.mean_kl / limit if limit else math.inf if found.mean_kl else 0.0
            summary = (
                f"The mean KL is {found.mean_kl:.3g}, {'above' if share > 1 else 'within'} the limit of {limit:g}."
            )
            errors = difference.errors._replace(worst_share=max(share, difference.errors.worst_share))
            pattern = Pattern("scattered", "the rows are too far apart on average", "the positions of most KL", ())
            difference = replace(
                difference, passed=share <= 1, summary=summary, errors=errors, pattern=pattern if share > 1 else None
            )
        if difference.passed and not self.rule.is_by_kl:
            difference = replace(difference, summary=difference.summary.removesuffix(".") + _movement(found) + ".")
        if difference.passed or not (difference.errors and difference.errors.finite_entries):
            return difference
        if not found.mean_kl <= MOST_ROUNDED_KL:
            return replace(
                difference, notes=(*difference.notes, "that much KL is more than rounding explains, so no limit suits")
            )
        limits = {"max_mean_kl": _above(found.mean_kl)} if self.rule.max_kl is None or limit is not None else {}
        return replace(
            difference, accept_with=limits | ({} if self.rule.max_kl is None else {"max_kl": _above(found.kl.max)})
        )

    def _distributions(self) -> Distributions:
        (kl, variation), counts = np.sort(np.concatenate(self.samples, 1)), self.counts
        totals = {name: float(np.sort(parts).sum()) for name, parts in self.sums.items()}
        with np.errstate(over="ignore"):
            a, b = (float(np.exp(totals[side] / max(counts["targets"], 1))) for side in SIDES)
        return Distributions(
            kl=percentiles(kl, float(self.largest[0])),
            total_variation=percentiles(variation, float(self.largest[1])),
            top_1=counts["top_1"] / counts["rows"],
            top_k=counts["top_k"] / (counts["rows"] * self.k),
            k=self.k,
            mean_kl=totals["kl"] / counts["rows"],
            flipped_rows=counts["rows"] - counts["top_1"],
            flips=tuple(self._flip(first, -negated) for negated, first in self.flips if self._is_searchable),
            tied_rows=counts["tied"],
            shifted_rows=counts["shifted"],
            largest_shift=float(self.largest[2]),
            perplexities=(a, b) if counts["targets"] else None,
        )

    @property
    def _is_searchable(self) -> bool:
        return math.prod(self.grid.shape[axis] for axis in self.grid.axes) <= LONGEST_SEARCHED

    def _flip(self, first: Shape, kl: float) -> Flip:
        shape, axes = self.grid.shape, self.grid.axes
        region = tuple(slice(0, shape[axis]) if axis in axes else slice(at, at + 1) for axis, at in enumerate(first))
        a, b = (int(np.nan_to_num(side.read(region).astype(F64), nan=-np.inf).argmax()) for side in self.sides)
        return Flip(tuple(at for axis, at in enumerate(first) if axis not in axes), a, b, kl)

    def _notes(self, found: Distributions) -> tuple[str, ...]:
        rows = wording.counted(found.shifted_rows, "row")
        shifted = f"in {rows}, B lies up to {found.largest_shift:.3g} higher or lower"
        tied = f"in {wording.counted(found.tied_rows, 'row')}, a tie for the top choice counts as agreement"
        is_told = found.shifted_rows and found.largest_shift > 1e-3 and not self.rule.is_by_kl
        return (*[f"{shifted} as a whole, which is no error"] * bool(is_told), *[tied] * bool(found.tied_rows))

    def _plot(self) -> Plot:
        cells = np.flatnonzero(self.by_position[1])
        kl, limit = self.by_position[0, cells] / self.by_position[1, cells], self.rule.max_kl or self.rule.max_mean_kl
        positions = cells * self.positions // self.by_position.shape[1]
        return Plot("KL by position", "position", "mean KL, in nats", positions, kl, kl > (limit or np.inf), limit)


def _movement(found: Distributions) -> str:
    """Return the clauses for what a pass would hide: one step of a large 16-bit logit moves a probability far."""
    flips = f"; the top choice differs in {wording.counted(found.flipped_rows, 'row')}"
    moved = f"; up to {found.total_variation.max:.0%} of a row's probability has moved"
    return flips * bool(found.flipped_rows) + moved * (found.total_variation.max >= MOST_FITTED)


def _laid(targets: Source, grid: Grid) -> Source:
    if targets.dtype.kind not in "iu" or len(grid.axes) > 1:
        reason = f"targets holds {dtypes.name_of(targets.dtype)}, but must hold each row's index along one axis"
        raise InputError(reason, operand="targets")
    return reshaped(targets, placement.per_row("targets", targets.shape, grid.shape, grid.axes))


def _above(value: float) -> float:
    """A round number, with some room."""
    decade = 10.0 ** math.floor(math.log10(max(value, 1e-30) * 1.2))
    return float(f"{next(step for step in (2, 5, 10) if step * decade >= value * 1.2) * decade:.1g}")
