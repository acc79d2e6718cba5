"""Results of a runtime that kept its logits in f32, and rounded only the 16-bit copy that was saved.

The logits that it really used are unknown, so they have to be fitted. Where one step of the saved type is small, that
may give a pass. Where it is large, as for bf16 near -100, the fit would match real faults too, and can only explain.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from softmaxkit import reference
from softmaxkit.dtypes import F64, Array
from softmaxkit.problem import Problem
from softmaxkit.sources import Region
from softmaxkit.verify.bound.allowance import MOST_FITTED
from softmaxkit.verify.check import habits
from softmaxkit.verify.check.habits import Habit
from softmaxkit.verify.check.walk import Accepted, Run, Walk, Walked
from softmaxkit.verify.comparing.slabs import Readers
from softmaxkit.verify.precision import Precision
from softmaxkit.verify.records import Cause

FIX = "Save the logits as f32, before they are rounded, and check again."


def accepted(walk: Walk, walked: Walked, run: Run, narrow: Precision) -> Accepted | None:
    """Return the walk in which everything passes, if wider logits give the result with less than `MOST_FITTED`."""
    found = habits.best(walk, walked, run, _fits(walk, narrow, MOST_FITTED))
    return found if found and not found.walked.failing_rows else None


def could_explain(walk: Walk, walked: Walked, narrow: Precision) -> bool:
    """Whether any logits that round to the saved ones would give a sample of the failing rows."""
    return habits.rows_left(walk, walked, _fits(walk, narrow, math.inf))[1] == [0]


def cause(narrow: Precision) -> Cause:
    summary = f"probably used wider logits than the saved {narrow.name} ones, which are too coarse to verify that"
    return Cause("unrounded-input", summary, FIX, {"dtype": narrow.name}, {})


def doubt(narrow: Precision) -> str:
    return f"rounding the logits to {narrow.name} can move a result this far. If the runtime kept wider ones: {FIX}"


def _fits(walk: Walk, narrow: Precision, most: float) -> list[Habit]:
    if walk.tolerance.compute or "sinks" in walk.inputs:
        return []
    note = f"wider logits than the saved {narrow.name} ones give this result, which they move by less than {most:.0%}"
    fitted = partial(_unrounded, narrow, walk.judge.out, most)
    return [Habit(f"{note}; save them as f32 to be sure", partial(replace, adjust=fitted))]


def _unrounded(
    saved: Precision, out: Precision, most: float, problem: Problem, readers: Readers, region: Region
) -> Array:
    """Return the result for the logits that round to the stored ones and come nearest to the observed values.

    `saved` is the precision of the logits, and `out` that of the result.
    A row in which the fit would move a probability by the fraction `most` or more keeps its right result.
    """
    x, right, seen = (readers[name](region).astype(F64) for name in ("x", "expected", "observed"))
    logarithmic, axes = problem.operation.logarithmic, problem.axes
    with np.errstate(all="ignore"):
        log_right, log_seen = (right, seen) if logarithmic else (np.log(right), np.log(seen))
        gap = log_seen - log_right
        telling = np.isfinite(gap)
        half_step = np.ldexp(saved.eps / 4, np.frexp(x)[1]) * (x != 0)
        room = np.where(telling, np.abs(half_step * reference.slope(problem, x)), 0.0)
        noise = np.abs(seen) * out.eps / 2 + out.floor
        reach = room + (noise if logarithmic else noise / seen)
        low = (gap - reach).max(axes, keepdims=True, where=telling, initial=-np.inf)
        high = (gap + reach).min(axes, keepdims=True, where=telling, initial=np.inf)
        moved = log_right + np.clip(np.nan_to_num(gap - (low + high) / 2), -room, room)
        moved -= np.log(np.exp(moved).sum(axes, keepdims=True))
        live = np.isfinite(log_right)
        is_slight = np.abs(moved - log_right).max(axes, keepdims=True, where=live, initial=0.0) < math.log1p(most)
        return np.where(live & is_slight, moved if logarithmic else np.exp(moved), right)
