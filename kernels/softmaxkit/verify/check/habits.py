"""Ways of computing a softmax that are right, although they err by more than the bound.

Each is recomputed on some failing rows and then on the whole tensor, and must match within the usual bound. Where one
has a number to fit, that moves no probability by `MOST_FITTED`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from softmaxkit import reference
from softmaxkit.dtypes import F32, F64, Array, DType
from softmaxkit.errors import BackendError, InputError
from softmaxkit.problem import Problem
from softmaxkit.sources import InMemory, Region, Source, compact_strides, everything, memory_order, read_under
from softmaxkit.streaming import Limits
from softmaxkit.verify.bound.allowance import MOST_FITTED, MOST_LOST
from softmaxkit.verify.bound.roundings import ROUNDINGS, stepwise_logits
from softmaxkit.verify.check.reproduction import reproduce
from softmaxkit.verify.check.walk import Accepted, Run, Walk, Walked
from softmaxkit.verify.comparing.slabs import Readers
from softmaxkit.verify.diagnosis.causes.sample import PLAIN
from softmaxkit.verify.precision import Precision

TRIED_ROWS = 16
LONGEST_ROW = 1 << 21
FIXED_STEP = 2.0**-14  # a table of exp in 16 bits gives no less, and errs by no more


class Habit(NamedTuple):
    note: str
    applied: Callable[[Walk], Walk]
    is_exact: bool = False  # one row that it mends is proof of it, whatever else is wrong


def replayed(walked: Walked, run: Run, narrow_input: Precision | None) -> Accepted | None:
    """Return the habit that mends the failing rows. Others may still fail under it."""
    return best(walked.walk, walked, run, list(_exact_habits(walked.walk, narrow_input)))


def _exact_habits(walk: Walk, narrow: Precision | None) -> Iterator[Habit]:
    if narrow and narrow.dtype and walk.judge.form.rounds_logits and not walk.tolerance.compute:
        note = f"the scores were scaled and masked in {narrow.name}, as eager attention does"
        for rounding in ROUNDINGS:
            yield Habit(note, partial(_with_rounded_logits, narrow.dtype, rounding), is_exact=True)
    if (coding := walk.judge.out.coding) and coding.dtype.itemsize == 2 and not walk.options.operation.logarithmic:
        note = "the exponentials were held in 16-bit fixed point, as in LiteRT, which moves the sum of a wide row"
        yield Habit(note, partial(replace, adjust=_in_fixed_point))
        return
    if "sinks" not in walk.inputs:
        dtype = walk.judge.compute_dtype
        note = f"each row's logsumexp was rounded before it was subtracted, which moved it by less than {MOST_LOST:.1%}"
        yield Habit(note, partial(replace, adjust=partial(_with_rounded_total, dtype, walk.judge.form.rounds_logits)))
    if "sinks" not in walk.inputs and walk.judge.compute_dtype == F32:
        note = f"each row was summed one entry after another in f32, which moved its mass by less than {MOST_LOST:.1%}"
        yield Habit(note, partial(replace, adjust=_summed_serially))


def best(walk: Walk, walked: Walked, run: Run, habits: list[Habit]) -> Accepted | None:
    """Return the first habit under which the whole tensor passes or, failing that, the one that mends most."""
    tried, left = rows_left(walk, walked, habits)
    nearest = None
    for count, habit in sorted(zip(left, habits, strict=False), key=lambda pair: pair[0]):
        if count <= (tried * 2 // 3 if habit.is_exact and not nearest else 0):
            with suppress(BackendError, InputError):  # a row doesn't fit the memory budget
                accepted = Accepted(habit.note, run(habit.applied(walk)))
                if not accepted.walked.failing_rows:
                    return accepted
                nearest = nearest or accepted
    return nearest


def rows_left(walk: Walk, walked: Walked, habits: list[Habit]) -> tuple[int, list[int]]:
    """Try habits on a few failing rows. Return their number, and how many still fail under each; none if none apply."""
    judge = walk.judge
    if not (judge.has_mass and walk.tolerance.is_derived) or judge.problem.row_length > LONGEST_ROW:
        return 0, []
    rows, options, tensors = reproduce(walk, walked.witnesses.failing, TRIED_ROWS)
    held: dict[str, Source] = {name: InMemory(one.read(everything(one.shape))) for name, one in tensors.items()}
    observed = held.pop("observed")
    trial = Walk(options, held, observed, walk.tolerance)
    return len(rows), [one.applied(trial).run(Limits(1 << 30, 1), independent=True).failing_rows for one in habits]


def _with_rounded_logits(dtype: DType, rounding: str, walk: Walk) -> Walk:
    inputs = {name: source for name, source in walk.inputs.items() if name != "bias"}
    options = replace(walk.options, out_dtype=walk.options.out_dtype, **PLAIN)
    return replace(walk, options=options, inputs=inputs | {"x": _RoundedLogits(walk, dtype, rounding)})


class _RoundedLogits:
    def __init__(self, walk: Walk, dtype: DType, rounding: str) -> None:
        self.walk, self.rounding, x = walk, rounding, walk.judge.sources["x"]
        self.shape, self.dtype = x.shape, dtype
        self.strides = compact_strides(x.shape, dtype.itemsize, memory_order(x))

    def read(self, region: Region) -> Array:
        sources = self.walk.judge.sources
        bias = read_under(sources["bias"], region) if "bias" in sources else None
        with np.errstate(all="ignore"):
            return stepwise_logits(sources["x"].read(region), bias, self.walk.options, self.dtype, self.rounding)


def _in_fixed_point(problem: Problem, readers: Readers, region: Region) -> Array:
    """Return the result of a table of exp that gives no less than `FIXED_STEP`.

    The table's own rounding moves each row's sum a little more. That much is fitted, from the row's largest value.
    """
    right, axes = readers["expected"](region), problem.axes
    peak, seen = right.max(axes, keepdims=True), readers["observed"](region).max(axes, keepdims=True)
    raised = np.maximum(peak * FIXED_STEP - right, 0.0).sum(axes, keepdims=True, where=readers["kept"](region))
    noise = np.minimum(np.sqrt(problem.row_length) * FIXED_STEP * peak + raised / 2, MOST_FITTED)
    with np.errstate(all="ignore"):
        return np.asarray(
            right / (1 + raised) * np.clip(np.nan_to_num(seen / peak * (1 + raised)), 1 - noise, 1 + noise)
        )


def _with_rounded_total(dtype: DType, rounds_logits: bool, problem: Problem, readers: Readers, region: Region) -> Array:
    """Return exp(z - logsumexp), the textbook formula, with a logsumexp that was rounded up or down to `dtype`."""
    x, right, seen = (readers[name](region).astype(F64) for name in ("x", "expected", "observed"))
    bias, axes = readers["bias"](region).astype(F64) if "bias" in readers else 0.0, problem.axes
    logarithmic = problem.operation.logarithmic
    with np.errstate(all="ignore"):
        peak = np.where(readers["kept"](region), reference.logits(problem, x, bias), -np.inf).max(axes, keepdims=True)
        top = right.max(axes, keepdims=True)
        log_sum = -(top if logarithmic else np.log(top))
        shift = np.log((np.exp(seen) if logarithmic else seen).sum(axes, keepdims=True))
        used = (peak + (log_sum - shift)).astype(dtype)
        step = np.spacing(np.abs(used)).astype(F64)
        # Logits that were rounded themselves have moved their logsumexp by up to a step more, and by any amount.
        shift, most = (shift, 2 * step) if rounds_logits else (log_sum - (used.astype(F64) - peak), step)
        shift = np.where(np.abs(shift) < np.minimum(most, MOST_LOST), shift, 0.0)
        return np.asarray(right + shift if logarithmic else right * np.exp(shift))


def _summed_serially(problem: Problem, readers: Readers, region: Region) -> Array:
    right, axes = readers["expected"](region), problem.axes
    with np.errstate(all="ignore"):
        peak = right.max(axes, keepdims=True)
        terms = (np.exp(right - peak) if problem.operation.logarithmic else right / peak).astype(F32)
        rows = np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(-1, problem.row_length)
        factor = (rows.sum(1, dtype=F64) / np.cumsum(rows, 1)[:, -1]).reshape(peak.shape)
        factor = np.where(np.abs(factor - 1) < MOST_LOST, factor, 1.0)
    return np.asarray(right + np.log(factor) if problem.operation.logarithmic else right * factor)
