"""`diff`: compares any two tensors, as values or as distributions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from softmaxkit import dtypes, imports, system, tiles
from softmaxkit.binding import reduced_axes
from softmaxkit.dtypes import Array
from softmaxkit.errors import EmptyError, InputError
from softmaxkit.layouts import blocking_of
from softmaxkit.options import Options
from softmaxkit.sources import Region, Shape, Source, memory_order, reshaped
from softmaxkit.streaming import Limits, Progress, unwatched
from softmaxkit.verify import wording
from softmaxkit.verify.comparing import glimpses, shares, views
from softmaxkit.verify.comparing.slabs import MOST_INTERPRETED, Grid, Slab, working_bytes
from softmaxkit.verify.comparing.tally import Tally
from softmaxkit.verify.comparing.witnesses import Witnesses
from softmaxkit.verify.diagnosis.evidence import Failure
from softmaxkit.verify.diff import rules
from softmaxkit.verify.diff.distributions import Gathered
from softmaxkit.verify.diff.magnitude import Magnitude, magnitude_of
from softmaxkit.verify.diff.rules import SIDES, DiffForm, Rule
from softmaxkit.verify.precision import Precision, declared_by, precision_of
from softmaxkit.verify.records import Difference, Errors, Pattern, Plot

_OTHER_SHAPE = Pattern("misplaced", "the shapes differ", "a reshape, a transpose or padding", ())
SLOPE_SUMS = ("lean", "lean_squared", "weight")
LARGEST_ORDINARY = 1e30  # a magnitude above this leaves no room to tell fills from values
MAGNIFIED = 4.0  # Right f32 exports of ViT and distilgpt2 needed up to this many allowances for their probabilities.
NOISE_STEPS = 64.0  # A sum that should be 0 leaves some eps of its terms. Attention's dQ was measured at up to 20.
STANDARD_ERRORS = 3.0
MOST_PROBABILITY = 1.02  # a probability of 1 that was rounded up


def compare(
    a: Source,
    b: Source,
    rule: Rule,
    options: Options,
    limits: Limits,
    rows: Source | None = None,
    progress: Progress = unwatched,
    with_maps: bool = False,
    targets: Source | None = None,
) -> Difference:
    """`a` is the reference. Of `options`, the axes and the layout count. `targets` has each row's right entry."""
    for name, source in (("a", a), ("b", b)):
        if source.dtype.kind not in "biu" and not dtypes.is_float(source.dtype):
            raise InputError(f"{dtypes.name_of(source.dtype)} values can't be compared", operand=name)
    rank, declared = max(len(a.shape), len(b.shape)), {"A": declared_by(a), "B": declared_by(b)}
    diff = partial(_Diff, rule=rule, options=options, limits=limits, rows=rows, targets=targets)
    a, b = (_logical(source, options, rank) for source in (a, b))
    if a.shape == b.shape:
        return _at_found_precision(a, b, rule, declared, diff, progress, with_maps)
    summary, order = f"The shapes differ: {list(a.shape)} and {list(b.shape)}", views.transposing(b.shape, a.shape)
    if order is None or not math.prod(a.shape):
        return Difference(False, summary + ".", pattern=_OTHER_SHAPE)
    turned = _at_found_precision(a, views.Rearranged(b, order), rule, declared, diff, progress, False)
    outcome = "the values match" if turned.passed else "the values still differ"
    return Difference(
        False,
        f"{summary}; with the second transposed by {list(order)}, {outcome}.",
        transpose=order,
        pattern=_OTHER_SHAPE,
    )


def _at_found_precision(
    a: Source,
    b: Source,
    rule: Rule,
    stated: dict[str, Precision | None],
    diff: Callable[[Source, Source, Precision], _Diff],
    progress: Progress,
    with_maps: bool,
) -> Difference:
    """A side that is proven to hold f32, f16 or bf16 values counts as of that type. All else must be `stated`."""
    declared = reduce(
        Precision.coarser, filter(None, stated.values()), precision_of(a.dtype).coarser(precision_of(b.dtype))
    )
    sides, found, precision = {"A": a, "B": b}, {}, declared
    for name, source in sides.items() if rule.rtol is None and rule.atol is None and not rule.is_by_kl else ():
        one = None if stated[name] else glimpses.found_precision(source)
        if one and (one.precision.eps > declared.eps or one.precision.is_uniform):
            found[name] = one
            if one.is_proven:
                sides[name], precision = glimpses.OnGrid(source, one.precision), precision.coarser(one.precision)
    difference = diff(sides["A"], sides["B"], precision).difference(progress, with_maps)
    if not all(getattr(side, "holds", True) for side in sides.values()):
        difference, found = diff(a, b, declared).difference(progress, with_maps), {}
    told = [
        wording.found_precision(one.precision, sides[name].dtype, False, f"{name} holds")
        if one.is_proven
        else _coarseness(name, one.precision)
        for name, one in found.items()
        if one.is_proven or not difference
    ]
    told += [f"{name} has {one.name}, which the allowance includes" for name, one in stated.items() if one]
    return replace(difference, notes=(*told, *difference.notes))


def _coarseness(side: str, found: Precision) -> str:
    """Explain a grid that may be chance. Only the user can say that it was meant."""
    held = f"values that {found.name} can hold" if found.dtype else found.name
    tolerance = f"an atol of {found.floor:.3g}" if found.is_uniform else f"an rtol of {found.eps:.3g}"
    return f"{side} has only {held}; if it was rounded to that, give {tolerance}"


def _logical(source: Source, options: Options, rank: int) -> Source:
    """A tensor with one axis fewer than the other is taken to be its dense form."""
    blocking = blocking_of(options, source.shape) if len(source.shape) == rank else None
    return blocking.logical(source) if blocking else source


class _Slope(NamedTuple):
    """b over a, across the whole tensor. Rounding errors cancel in it, so it shows a factor that no entry does."""

    factor: float
    share: float  # of its allowance

    @classmethod
    def of(cls, sums: Array, most: float) -> _Slope | None:
        lean, lean_squared, weight = sums.tolist()
        if not (weight and most):
            return None
        # With few entries the errors don't cancel, and their own size widens the allowance.
        return cls(1 + lean / weight, abs(lean) / (most * weight + STANDARD_ERRORS * math.sqrt(lean_squared)))


class _Diff:
    def __init__(
        self,
        a: Source,
        b: Source,
        precision: Precision,
        rule: Rule,
        options: Options,
        limits: Limits,
        rows: Source | None,
        targets: Source | None,
    ) -> None:
        if not math.prod(a.shape):
            raise EmptyError(f"shape {list(a.shape)} has no entries, so there is nothing to compare", operand="a")
        shape = a.shape or (1,)
        a, b, axes = reshaped(a, shape), reshaped(b, shape), reduced_axes(options, len(shape))
        self.rule, self.grid, self.a = rule, _grid(a, b, axes, limits), a
        self.rows = rows and views.counted_rows(rows, shape, axes)
        length = math.prod(shape[axis] for axis in axes)
        if rule.kind == "logits" and length == 1:
            reason = f"the rows of {list(shape)} have one entry, which a shift makes equal to any other"
            raise InputError(reason, {"kind": "values"}, *[{"axis": "N"}] * (math.prod(shape) > 1), operand="a")
        self.k = min(rule.top_k, length)
        self.integers = not (dtypes.is_float(a.dtype) or dtypes.is_float(b.dtype)) and rule.kind == "values"
        by_kl = rule.is_by_kl
        self.needs_magnitude = not (self.integers or by_kl or rule.atol is not None or rule.kind == "probabilities")
        by_rows = self.needs_magnitude and rule.kind == "values"
        self.form = DiffForm(rule.kind, self.integers, by_kl, not rule.has_zero, rule.rtol is None, by_rows)
        self.precision, self.b = precision, b
        self._is_stored_precision = precision.name in [precision_of(side.dtype).name for side in (a, b)]
        # f32 holds both sides exactly, and the default floor is within its range.
        exact = all(dtypes.is_float(side.dtype) and side.dtype.itemsize <= 4 for side in (a, b))
        floored = rule.numbers(self.precision, self.integers)["atol"] >= precision_of(dtypes.F32).floor
        self.screens = exact and floored and rule.kind == "values"
        a, b = views.Remembering(a), views.Remembering(b)
        self.readers: dict[str, Callable[[Region], Array]] = {"expected": a.read, "observed": b.read}
        self.readers["same"] = lambda region: a.read(region) == b.read(region)
        if targets and rule.kind == "values":
            raise InputError("a perplexity needs distributions", {"kind": "logits"}, {"kind": "probabilities"})
        self.gathered = None if rule.kind == "values" else Gathered(self.a, self.b, self.grid, rule, self.k, targets)

    def difference(self, progress: Progress, with_maps: bool) -> Difference:
        rule = self.rule
        magnitude = magnitude_of(self.a, self.rows) if self.needs_magnitude else Magnitude(0.0, math.inf)
        if magnitude.median > LARGEST_ORDINARY:
            self.form = self.form._replace(equates_fills=False)
        numbers = self._numbers(magnitude)
        tally, witnesses = Tally(self.grid, numbers, with_maps), Witnesses(of_passing=False)
        sums = sum(self.grid.walk(self.readers, numbers, lambda slab: self._examine(slab, tally, witnesses), progress))
        errors = tally.errors()
        if rule.kind == "probabilities" and (tally.largest["negative"] > 0 or tally.largest["peak"] > MOST_PROBABILITY):
            raise InputError("values outside 0 to 1 are no probabilities; compare them as logits", operand="a")
        slope = _Slope.of(np.asarray(sums), numbers["most_slope"])
        if slope and slope.share > 1:
            errors = errors._replace(worst_share=max(errors.worst_share, slope.share))
        by_entry = (
            f"|b - a| <= {numbers['rtol']:.3g} |a| + {numbers['atol'] + numbers['by_magnitude'] * magnitude.median:.3g}"
        )
        pattern, plot = self._pattern(tally, witnesses, errors, slope)
        difference = Difference(
            pattern=pattern,
            plots=(plot,) if plot else (),
            precision=None if self.integers else self.precision.name,
            passed=errors.worst_share <= 1 and not errors.failing_rows and errors.finite_entries > 0,
            summary=_summary(errors, slope, None if self._is_stored_precision else self.precision, rule.kind),
            notes=tuple(self._advice(tally, errors)),
            errors=errors,
            rule=rule.kl_limits or by_entry,
            magnitude=magnitude.median if self.needs_magnitude else None,
            slope=slope.factor if slope else None,
            maps=tally.canvas.maps if tally.canvas else None,
        )
        return self.gathered.added_to(difference, with_maps) if self.gathered else difference

    def _advice(self, tally: Tally, errors: Errors) -> Iterator[str]:
        """Say what to do if every failing row is of a kind that right results fail on."""
        failing = errors.failing_rows
        if failing and tally.counts["failing_distributions"] == failing and errors.worst_share <= MAGNIFIED:
            slack = math.ceil(errors.worst_share * self.rule.slack)
            yield f"these rows are probabilities, which magnify their logits' rounding; a slack of {slack} accepts that"
        if failing and tally.counts["failing_tiny"] == failing:
            atol = float(f"{2 * errors.largest_error:.1g}")
            yield f"these rows are tiny beside the rest; if they are rounding noise around 0, give an atol of {atol:g}"

    def _pattern(
        self, tally: Tally, witnesses: Witnesses, errors: Errors, slope: _Slope | None
    ) -> tuple[Pattern | None, Plot | None]:
        if errors.failing_rows:
            with imports.guarded():
                from softmaxkit.verify.diff import looks  # a pass needs none of it

            return looks.pattern_of(
                self.a, self.b, self.grid, self.rule.kind, Failure.of(tally, witnesses), tally.numbers
            )
        if slope and slope.share > 1:
            return Pattern("row-factor", f"every row is off by a factor of {slope.factor:.6g}", "a scale", ()), None
        return wording.nothing_compared(errors), None

    def _numbers(self, magnitude: Magnitude) -> dict[str, float]:
        precision = self.precision
        rule = self.rule
        return (
            precision.resolution(rule.atol is None and not rule.is_by_kl)
            | rule.numbers(precision, self.integers)
            | {
                "magnitude": magnitude.median,
                "fills_from": magnitude.fills_from,
                "max_kl": self.rule.row_limit,
                "inverse_eps": 1 / precision.eps,
                "floor": precision.floor,
                "smallest_normal": precision.smallest_normal,
                "least_sloped": 2 * precision.smallest_normal,  # below, rounding and flushing are not relative
            }
        )

    def _examine(self, slab: Slab, tally: Tally, witnesses: Witnesses) -> Array:
        """Returns the slab's part of the slope's sums."""
        counted, rows = slab.per_row(self.rows) if self.rows else None, slab.rows
        if self.form.by_rows:
            self._find_row_magnitudes(slab)
        if self.rule.kind != "values":
            self._survey(slab)
        look = partial(tally.add_tile, slab, counted)
        slab.visit(rules.measure, self.form, look, shares.clearly_pass if self.screens else None)
        with np.errstate(all="ignore"):
            share = np.fmax(rows["kl"] / self.rule.row_limit, 0.0) if self.form.by_kl else rows["worst"]
        if self.rule.kind == "logits":  # a shift can make a row's one live entry equal to anything
            rows["finite"] = rows["telling"] = np.maximum(rows["live"] - 1, 0)
        tally.add_rows(slab, counted, share)
        witnesses.add(slab, counted, share)
        if self.form.by_rows and (failing := (share > 1) & (True if counted is None else counted)).any():
            kinds = {"failing_distributions": "is_distribution", "failing_tiny": "is_tiny"}
            tally.count({name: np.count_nonzero(rows[kind][failing]) for name, kind in kinds.items()})
        chosen = slice(None) if counted is None else counted
        if self.gathered:
            self.gathered.add(slab, counted)
        if "negative" in rows:
            peaks = rows["expected_peak"]
            tally.raise_to(counted, {"negative": rows["negative"], "peak": np.where(peaks < np.inf, peaks, 0.0)})
        return np.array([rows[name][chosen].sum() if name in rows else 0.0 for name in SLOPE_SUMS])

    def _find_row_magnitudes(self, slab: Slab) -> None:
        """The tensor's magnitude: doubled as far as the row's median allows, or held to a few of its means."""
        rows = slab.rows
        slab.sweep(rules.find_sizes, self.form, self.screens)
        few_low, doublings = rows["low"] <= rules.MOST_LOW * rows["sized"], np.zeros(slab.row_count, int)
        # At least half of a row must reach a level, and its mean then reaches the magnitude.
        if (few_low & (rows["size"] / np.maximum(rows["sized"], 1) > slab.numbers["magnitude"])).any():
            slab.sweep(rules.find_levels, self.form, self.screens)
            doublings = np.sum([2 * rows[f"reaching {level}"] > rows["sized"] for level in rules.ROW_LEVELS], 0)
        is_distribution = abs(rows["mass"] - 1) <= rules.MASS_SLACK
        with np.errstate(all="ignore"):
            raised = np.ldexp(slab.numbers["magnitude"], doublings * few_low)
            mean, reference = rows["size"] / rows["sized"], precision_of(self.a.dtype)
            noise = NOISE_STEPS * min(reference.eps, precision_of(dtypes.F32).eps) * slab.numbers["magnitude"]
            rows["is_tiny"] = mean < noise
            # To a reference that is finer than the comparison, a row of its own rounding noise is a row of zeros.
            is_zero = rows["is_tiny"] & (reference.eps < self.precision.eps)
            rows["magnitude"] = np.where(is_zero, raised, np.fmin(raised, rules.MOST_MEANS * mean))
        rows["is_distribution"] = is_distribution.astype(np.float64)

    def _survey(self, slab: Slab) -> None:
        """Each row's peak, its k-th largest value and, for logits, the shift between the two sides."""
        rows = slab.rows
        slab.sweep(rules.find_peaks, self.form)
        rows |= {f"{side}_level": rows[f"{side}_peak"] for side in SIDES}
        for _ in range(self.k - 1):
            slab.sweep(rules.descend, self.form)
            for side in SIDES:
                short = rows[f"{side}_reaching"] < self.k
                rows[f"{side}_level"] = np.where(short, rows[f"{side}_next"], rows[f"{side}_level"])
        if self.rule.kind == "logits":
            slab.sweep(rules.weigh, self.form)
            rows |= {f"{side}_log_total": np.log(np.maximum(rows[f"{side}_total"], 1.0)) for side in SIDES}
            with np.errstate(all="ignore"):
                shift = sum(rows[f"observed_{name}"] - rows[f"expected_{name}"] for name in ("peak", "log_total"))
            rows["shift"] = np.where(np.isfinite(shift) & (rows["moved"] > 0), shift, 0.0)


def _grid(a: Source, b: Source, axes: Shape, limits: Limits) -> Grid:
    """Tiles hold whole rows, unless that makes for short reads."""
    shape, threads = a.shape, limits.threads or system.usable_cores()
    row = tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
    entry_bytes = a.dtype.itemsize + b.dtype.itemsize + working_bytes(math.prod(row))
    most = max(1, limits.budget // (threads * entry_bytes))
    tensors = [(memory_order(source), source.dtype.itemsize) for source in (a, b)]
    fit = tiles.fit(row, shape, tensors, most)
    if fit is None or fit.run < tiles.GOOD_RUN_BYTES // 32:
        fit = tiles.fit((1,) * len(shape), shape, tensors, most)
    assert fit is not None
    threads = min(threads, tiles.count(shape, fit.tile))
    return Grid(shape, axes, memory_order(a), fit.tile, threads, math.prod(shape) > MOST_INTERPRETED)


def _summary(errors: Errors, slope: _Slope | None, precision: Precision | None, kind: rules.Kind) -> str:
    if errors.failing_rows:
        sentence = wording.disagreement(errors, "distribution")
    elif slope and slope.share > 1:
        sentence = f"B is {slope.factor:.6g} times A throughout, which rounding doesn't explain"
    else:
        sentence, masked = (
            wording.agreement(errors, precision),
            errors.entries - errors.finite_entries - errors.both_nan,
        )
        if masked and errors.finite_entries and kind != "logits":
            sentence += f"; both hold an infinity or a mask value in {wording.counted(masked, 'place')}"
    return f"{sentence}{wording.not_compared_in(errors)}."
