"""Faults that show on very large or very small values."""

import itertools

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import BF16, F16, F32, F64, Array, DType
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample

EXP_DTYPES: tuple[DType, ...] = (F32, F16, F64)
SUBNORMAL_LIMIT = 4.0  # a subnormal term may round the other way


def no_max_shift(sample: Sample) -> Replays:
    yield from _shifted_by(
        sample, np.zeros_like(sample.peak), "took exp of the logits without subtracting their maximum"
    )


def max_seeded_zero(sample: Sample) -> Replays:
    yield from _shifted_by(sample, np.maximum(sample.peak, 0.0), "started the search for the maximum at 0")


def _shifted_by(sample: Sample, shift: Array, summary: str) -> Replays:
    for dtype, flushes in itertools.product(EXP_DTYPES, (False, True)):
        limits, name = dtypes.limits(dtype), dtypes.name_of(dtype)
        # A sum that overflows even after the right shift is the accumulator's fault.
        highest = np.log(float(limits.max))
        overflows = ((sample.log_total - shift > highest) & (sample.log_total - sample.peak < highest)).any()
        if not overflows and (sample.peak - shift)[sample.failing].min() > (-1 if dtype == F16 else -10):
            continue
        shifted = (sample.z - shift).astype(np.promote_types(sample.origin.judge.compute_dtype, F32)).astype(F64)
        terms = _in_range(np.exp(shifted), dtype, flushes)
        total = terms.sum(1, keepdims=True) + _in_range(np.exp(sample.sinks - shift), dtype, flushes)
        total = _in_range(total, dtype, flushes)
        log_y = shifted - np.log(total) if sample.logarithmic else np.log(terms / total)
        expected = sample.result_of(log_y)
        # Some engines write dropped entries apart from the rest.
        expected = np.where(~sample.kept & (sample.seen == sample.nothing), sample.nothing, expected)
        outcome = f"{summary}, so exp {'overflows' if overflows else 'underflows'} {name}"
        yield Replay(sample, outcome, {"dtype": name}, expected=expected, limit=SUBNORMAL_LIMIT)


def _in_range(values: Array, dtype: DType, flushes: bool) -> Array:
    """With the type's overflow and underflow, but not its rounding of normal numbers."""
    rounded = values.astype(dtype).astype(F64)
    tiny = values < float(dtypes.limits(dtype).smallest_normal)
    return np.where(tiny & flushes, 0.0, np.where(tiny | np.isinf(rounded), rounded, values))


def log_of_softmax(sample: Sample) -> Replays:
    if not sample.logarithmic:
        return
    y, failed = np.exp(sample.log_y), sample.shares > 1
    stored: tuple[DType, ...] = (F32, F16, BF16, F64)
    for dtype, flushes in itertools.product(stored, (False, True)):
        limits, name = dtypes.limits(dtype), dtypes.name_of(dtype)
        tiny, step = y < float(limits.smallest_normal), float(limits.smallest_subnormal)
        if not (tiny & failed).any() or (flushes and dtype == F16):  # hardware keeps f16's subnormals
            continue
        rounded = np.where(tiny & flushes, 0.0, y.astype(dtype).astype(F64))
        near_tie = np.abs(np.exp(sample.seen) - y) <= step + y * 1e-4 + np.where(tiny, 0, y * float(limits.eps) / 2)
        on_grid = np.abs(np.log(np.exp(sample.seen).astype(dtype).astype(F64)) - sample.seen) <= sample.rounding_of(
            sample.seen
        )
        expected = np.where(near_tie & on_grid, sample.seen, np.log(rounded))
        lowest = float(np.log(float(limits.smallest_normal)) if flushes else np.log(step) - np.log(2))
        summary = f"took the logarithm of probabilities rounded to {name}, which is -inf below {lowest:.1f}"
        yield Replay(sample, summary, {"dtype": name, "lowest": round(lowest, 1)}, expected=expected, limit=2.0)


def clipped_logits(sample: Sample) -> Replays:
    raised = (sample.shares > 1) & (sample.log_seen > sample.log_y) & np.isfinite(sample.log_seen)
    if not raised.any() or (sample.is_excerpt and sample.whole_logits is None):
        return
    lowest = float(np.median((sample.log_seen + sample.log_total - sample.peak)[raised]))
    if not -1e3 < lowest < -5:
        return
    # Any one stray value is some floor, so one that is not a whole number takes several.
    floors = {float(round(lowest)): Proof.EXACT}
    if raised.sum() > 3 and abs(lowest - round(lowest)) > sample.eps_out:
        floors[round(lowest, 5)] = Proof.FITTED
    for (floor, proof), dropped_too in itertools.product(floors.items(), (False, True)):
        clipped = (sample.kept | dropped_too) & ~sample.empty
        z = np.where(clipped, np.maximum(sample.z, sample.peak + floor), -np.inf)
        if raised.sum() > 1 or floor % 2 == 0:
            summary = f"clamped x - max at {floor:g}" + (", as Paddle's CPU kernels do" if floor == -64 else "")
            yield Replay(sample.with_logits(z), summary, {"floor": floor}, proof=proof)
