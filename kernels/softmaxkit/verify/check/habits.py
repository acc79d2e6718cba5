"""Ways of computing a softmax that are right, although they err by more than the bound.

Each is replayed on some failing rows and then on the whole tensor, within the usual bound. None widens that.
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
from softmaxkit.verify.bound.roundings import ROUNDINGS, stepwise_logits
from softmaxkit.verify.check.reproduction import reproduce
from softmaxkit.verify.check.walk import Accepted, Run, Walk, Walked
from softmaxkit.verify.comparing.slabs import Readers
from softmaxkit.verify.diagnosis.causes.sample import PLAIN
from softmaxkit.verify.precision import Precision

TRIED_ROWS = 16
LONGEST_ROW = 1 << 21
FIXED_STEP = 2.0**-14  # a table of exp in 16 bits gives no less, and errs by no more
MOST_LOST = 1e-3  # of a row's mass, in a serial sum


class Habit(NamedTuple):
    note: str
    applied: Callable[[Walk], Walk]
    is_exact: bool = False  # one row that it mends is proof of it, whatever else is wrong


def replayed(walked: Walked, run: Run, narrow_input: Precision | None) -> Accepted | None:
    """The habit that needs no fitting and mends the failing rows. Others may still fail under it."""
    return _best(walked.walk, walked, run, list(_exact_habits(walked.walk, narrow_input)))


def fitted(walk: Walk, walked: Walked, run: Run, narrow_input: Precision | None) -> Accepted | None:
    """The habit that fits much, and so must wait until no cause has. It counts only if everything then passes."""
    if not narrow_input or walk.tolerance.compute or "sinks" in walk.inputs:
        return None
    note = (
        f"the runtime kept wider logits than the {narrow_input.name} copy that was saved; save them as f32 to be sure"
    )
    accepted = _best(walk, walked, run, [Habit(note, partial(replace, adjust=partial(_unrounded, narrow_input)))])
    return accepted if accepted and not accepted.walked.failing_rows else None


def _exact_habits(walk: Walk, narrow: Precision | None) -> Iterator[Habit]:
    if narrow and narrow.dtype and walk.judge.form.rounds_logits and not walk.tolerance.compute:
        note = f"the scores were scaled and masked in {narrow.name}, as eager attention does"
        for rounding in ROUNDINGS:
            yield Habit(note, partial(_with_rounded_logits, narrow.dtype, rounding), is_exact=True)
    if (coding := walk.judge.out.coding) and coding.dtype.itemsize == 2 and not walk.options.operation.logarithmic:
        note = "the exponentials were held in 16-bit fixed point, as in LiteRT, which moves the sum of a wide row"
        yield Habit(note, partial(replace, adjust=_in_fixed_point))
    elif "sinks" not in walk.inputs and walk.judge.compute_dtype == F32:
        note = f"each row was summed one entry after another in f32, which moved its mass by less than {MOST_LOST:.1%}"
        yield Habit(note, partial(replace, adjust=_summed_serially))


def _best(walk: Walk, walked: Walked, run: Run, habits: list[Habit]) -> Accepted | None:
    if (
        not (habits and walk.judge.has_mass and walk.tolerance.is_derived)
        or walk.judge.problem.row_length > LONGEST_ROW
    ):
        return None
    rows, options, tensors = reproduce(walk, walked.witnesses.failing, TRIED_ROWS)
    held: dict[str, Source] = {name: InMemory(one.read(everything(one.shape))) for name, one in tensors.items()}
    observed = held.pop("observed")
    trial = Walk(options, held, observed, walk.tolerance)
    left = [habit.applied(trial).run(Limits(1 << 30, 1), independent=True).failing_rows for habit in habits]
    habit = habits[left.index(min(left))]
    if min(left) <= (len(rows) * 2 // 3 if habit.is_exact else 0):
        with suppress(BackendError, InputError):  # a row doesn't fit the memory budget
            return Accepted(habit.note, run(habit.applied(walk)))
    return None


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
    """The sum is that which the row's peak shows, as far as the rounding of its terms can have moved it."""
    right, axes = readers["expected"](region), problem.axes
    peak, seen = right.max(axes, keepdims=True), readers["observed"](region).max(axes, keepdims=True)
    tiny = np.count_nonzero((right > 0) & (right < peak * FIXED_STEP), axes, keepdims=True)
    noise = np.sqrt(problem.row_length) * FIXED_STEP * peak
    with np.errstate(all="ignore"):
        return np.asarray(
            right * np.clip(np.nan_to_num(seen / peak), 1 / (1 + tiny * FIXED_STEP * peak + noise), 1 + noise)
        )


def _summed_serially(problem: Problem, readers: Readers, region: Region) -> Array:
    right, axes = readers["expected"](region), problem.axes
    with np.errstate(all="ignore"):
        peak = right.max(axes, keepdims=True)
        terms = (np.exp(right - peak) if problem.operation.logarithmic else right / peak).astype(F32)
        rows = np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(-1, problem.row_length)
        factor = (rows.sum(1, dtype=F64) / np.cumsum(rows, 1)[:, -1]).reshape(peak.shape)
        factor = np.where(np.abs(factor - 1) < MOST_LOST, factor, 1.0)
    return np.asarray(right + np.log(factor) if problem.operation.logarithmic else right * factor)


def _unrounded(precision: Precision, problem: Problem, readers: Readers, region: Region) -> Array:
    """The result for logits that round to the stored ones, and come as near to the observed values as those can."""
    x, right, seen = (readers[name](region).astype(F64) for name in ("x", "expected", "observed"))
    logarithmic, axes = problem.operation.logarithmic, problem.axes
    with np.errstate(all="ignore"):
        log_right, log_seen = (right, seen) if logarithmic else (np.log(right), np.log(seen))
        gap = log_seen - log_right
        telling = np.isfinite(gap)
        half_step = np.ldexp(precision.eps / 4, np.frexp(x)[1]) * (x != 0)
        room = np.where(telling, np.abs(half_step * reference.slope(problem, x)), 0.0)
        noise = np.abs(seen) * precision.eps / 2 + precision.floor
        reach = room + (noise if logarithmic else noise / seen)
        low = (gap - reach).max(axes, keepdims=True, where=telling, initial=-np.inf)
        high = (gap + reach).min(axes, keepdims=True, where=telling, initial=np.inf)
        moved = log_right + np.clip(np.nan_to_num(gap - (low + high) / 2), -room, room)
        moved -= np.log(np.exp(moved).sum(axes, keepdims=True))
        return np.where(np.isfinite(log_right), moved if logarithmic else np.exp(moved), right)
