"""Faults that show on very large or very small values."""

import itertools

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import BF16, F16, F32, F64, Array, DType
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays, match
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.wording import counted

EXP_DTYPES: tuple[DType, ...] = (F32, F16, F64)
WIDTHS = tuple(1 << power for power in range(0, 12))
UNDERFLOW = 87.0  # below its shift, from where a logit's f32 term loses digits
SUBNORMAL_LIMIT = 4.0  # a subnormal term may round the other way


def no_max_shift(sample: Sample) -> Replays:
    yield from _shifted_by(
        sample, np.zeros_like(sample.peak), "took exp of the logits without subtracting their maximum"
    )


def max_seeded_zero(sample: Sample) -> Replays:
    for seed in (0.0, *_seeds(sample)):
        replays = _shifted_by(sample, np.maximum(sample.peak, seed), f"started the search for the maximum at {seed:g}")
        proof = Proof.FITTED if seed else Proof.EXACT
        yield from (one._replace(parameters={**one.parameters, "seed": seed}, proof=proof) for one in replays)


def _seeds(sample: Sample) -> list[float]:
    """Round numbers far enough above the failing rows for them to underflow, and not that far above the others."""
    peak, live = sample.peak[:, 0], ~sample.empty[:, 0]
    low = float(peak.max(where=sample.failing & live, initial=-np.inf))
    high = float(peak.min(where=~sample.failing & live, initial=np.inf)) + UNDERFLOW
    if not -np.inf < low < min(high - UNDERFLOW, -UNDERFLOW) or high == np.inf:
        return []
    rounded = [
        float(f"{seed:.{digits}g}") for digits in (1, 2, 3) for seed in np.linspace(low + 40, min(high, low + 150), 8)
    ]
    return [seed for seed in dict.fromkeys(rounded) if low < seed < min(high, 0.0)][:12]


def wrong_maximum(sample: Sample) -> Replays:
    """Any shift gives the right result, until exp leaves its range."""
    if not _leaves_range(sample) or any(map(match, no_max_shift(sample))):
        return
    z, x, length = sample.z, np.where(sample.kept, sample.wide("x"), -np.inf), sample.length
    over = {"over dropped entries too": sample.logits, "of x, before the scale and the bias": x}
    if "bias" in sample.inputs:
        over["before the bias was added"] = z - sample.wide("bias") / sample.options.temperature
    for width in (width for width in WIDTHS if width < length):
        over[f"of the first {counted(width, 'entry')} only"] = z[:, :width]
    shifts = {f"took the maximum {how}": values.max(1, keepdims=True) for how, values in over.items()}
    shifts["took one maximum for all rows"] = np.full_like(sample.peak, sample.origin.evidence.highest_logit)
    shifts["took the maximum of |x|"] = np.where(z > -np.inf, np.abs(z), 0.0).max(1, keepdims=True)
    for summary, shift in shifts.items():
        if not np.array_equal(shift, sample.peak):
            yield from _shifted_by(sample, np.where(shift == -np.inf, sample.peak, shift), summary)


def maximum_without_tail(sample: Sample) -> Replays:
    """The sign that sets it apart from a missing shift is that every peak that overflows lies in the tail."""
    start = int(sample.z[sample.failing].argmax(1).min())
    if _leaves_range(sample) and 2 * sample.length <= 3 * start:
        entries, shift = sample.length - start, sample.z[:, :start].max(1, keepdims=True)
        summary = f"left at least the last {counted(entries, 'entry')} of each row out of the maximum"
        for replay in _shifted_by(sample, np.where(shift == -np.inf, sample.peak, shift), summary):
            yield replay._replace(parameters={**replay.parameters, "entries": entries})


def _leaves_range(sample: Sample) -> bool:
    return sample.takes_logits and not sample.is_excerpt and bool((~sample.telling & (sample.shares > 1)).any())


def _shifted_by(sample: Sample, shift: Array, summary: str) -> Replays:
    for dtype in EXP_DTYPES:
        if dtype == F16 and sample.floor < 1e-9 and not sample.telling.any():
            continue  # ordinary logits leave f16's range, and nothing else says that it was used
        limits, name = dtypes.limits(dtype), dtypes.name_of(dtype)
        # A sum that overflows even after the right shift is the accumulator's fault.
        highest, lowest = np.log(float(limits.max)), -1 if dtype == F16 else -10
        fits = sample.log_total - sample.peak < highest
        overflows = (sample.log_total - shift > highest) & fits
        near_edge = ((sample.log_total - shift > highest - 2) & fits) | (sample.peak - shift < lowest)
        if not (near_edge | sample.empty)[sample.failing].all():
            continue
        shifted = (sample.z - shift).astype(np.promote_types(sample.origin.judge.compute_dtype, F32)).astype(F64)
        for flushes, saturates in itertools.product((False, True), (False, True)[: 1 + bool(overflows.any())]):
            terms = _in_range(np.exp(np.minimum(shifted, highest - 0.1) if saturates else shifted), dtype, flushes)
            total = terms.sum(1, keepdims=True) + _in_range(np.exp(sample.sinks - shift), dtype, flushes)
            total = _in_range(total, dtype, flushes)
            if flushes and saturates:  # such hardware multiplies by a reciprocal, which is flushed as well
                total = 1 / _in_range(1 / total, dtype, flushes)
            expected = sample.result_of(shifted - np.log(total) if sample.logarithmic else np.log(terms / total))
            # Some engines write dropped entries apart from the rest.
            expected = np.where(~sample.kept & (sample.seen == sample.nothing), sample.nothing, expected)
            ending = "saturates at the end of" if saturates else "overflows" if overflows.any() else "underflows"
            yield Replay(
                sample, f"{summary}, so exp {ending} {name}", {"dtype": name}, expected=expected, limit=SUBNORMAL_LIMIT
            )


def nan_swallowed(sample: Sample) -> Replays:
    x = sample.wide("x")
    for name, special in (("NaN", np.isnan(x)), ("+inf", x == np.inf)):
        stand_ins = {"dropped": -np.inf, "0": 0.0, "the highest finite logit": 1e30}
        for meaning, value in stand_ins.items() if (special & sample.kept).any() else ():
            summary = f"took {name} in the input for {meaning}, so that the row looks healthy"
            yield Replay(sample.given(x=np.where(special, value, x)), summary, {"special": name, "taken_for": meaning})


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
    yield from _clipped_range(sample)
    raised = (sample.shares > 1) & (sample.log_seen > sample.log_y) & np.isfinite(sample.log_seen)
    if not raised.any() or (sample.is_excerpt and sample.whole_logits is None):
        return
    top = np.take_along_axis(sample.log_seen - sample.z, sample.z.argmax(1)[:, None], 1) + sample.peak
    lowest = float(np.median((sample.log_seen - top)[raised]))
    if not -1e3 < lowest < -3:
        return
    # Any one stray value is some floor, so one that is not a whole number takes several.
    floors = {float(round(lowest)): Proof.EXACT}
    if raised.sum() > 3 and abs(lowest - round(lowest)) > sample.eps_out:
        floors = dict.fromkeys(fitting.roundings(lowest), Proof.FITTED) | floors
    for (floor, proof), dropped_too in itertools.product(floors.items(), (False, True)):
        clipped = (sample.kept | dropped_too) & ~sample.empty
        z = np.where(clipped, np.maximum(sample.z, sample.peak + floor), -np.inf)
        if raised.sum() > 1 or floor % 2 == 0:
            summary = f"clamped x - max at {floor:g}" + (", as Paddle's CPU kernels do" if floor == -64 else "")
            yield Replay(sample.with_logits(z), summary, {"floor": floor}, proof=proof)


def _clipped_range(sample: Sample) -> Replays:
    """The logits themselves are held to a range, before the maximum comes off."""
    highest = float(np.abs(sample.z[sample.failing]).max(where=np.isfinite(sample.z[sample.failing]), initial=0.0))
    for sides, words in (((False, True), "at most {:g}"), ((True, True), "within +-{:g}")) if highest > 1 else ():

        def clipped(limit: float, sides: tuple[bool, bool] = sides) -> Sample:
            z = np.clip(sample.z, -limit if sides[0] else -np.inf, limit)
            return sample.with_logits(np.where(sample.z == -np.inf, -np.inf, z))

        fitted = fitting.fit(sample, lambda limit: clipped(limit).right, [highest * part for part in (0.3, 0.7, 0.95)])
        for limit in fitting.roundings(fitted) if fitted and fitted > 1 else ():
            yield Replay(clipped(limit), f"held the logits {words.format(limit)}", {"limit": limit}, proof=Proof.FITTED)
