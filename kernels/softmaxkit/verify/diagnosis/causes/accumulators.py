"""Sums that lose digits."""

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import BF16, F16, F32, F64, Array, DType
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.reading import gather
from softmaxkit.verify.diagnosis.causes.replay import CHAIN_LIMIT, Proof, Replay, Replays, match
from softmaxkit.verify.diagnosis.causes.sample import Sample

LANES = (1, 8, 16, 4, 32, 64, 2)
MOST_SUMMED = 1 << 22  # entries, over all the orders of summation that are tried for one type


def narrow_accumulator(sample: Sample) -> Replays:
    z = sample.whole_logits if sample.is_excerpt else sample.z
    if z is not None and fitting.only_sums_differ(sample):
        yield from _sums_of(sample, z - sample.peak, sample.z - sample.peak, (F16, BF16, F32), 1.0)
    narrow = sample.origin.evidence.narrow_input
    if narrow and narrow.dtype and not sample.is_excerpt:  # such a kernel may well round every other step too
        shifted = (sample.z - sample.peak).astype(narrow.dtype).astype(F64)
        rounded = sample.with_logits(shifted)
        if fitting.only_sums_differ(rounded) and not match(
            Replay(sample, "", expected=rounded.right, limit=CHAIN_LIMIT)
        ):
            yield from _sums_of(sample, shifted, shifted, (narrow.dtype,), CHAIN_LIMIT)


def _sums_of(sample: Sample, whole: Array, shifted: Array, types: tuple[DType, ...], limit: float) -> Replays:
    """`whole` is z - max for whole rows, and `shifted` for the sample's entries."""
    peak, terms = sample.peak, np.exp(whole).astype(F32)
    exact = terms.sum(1, keepdims=True, dtype=F64)
    declared, firsts = sample.origin.sources.get("sinks"), tuple(index[:, :1] for index in sample.indices)
    sinks = np.exp(gather(declared, firsts).astype(F64) - peak) if declared else 0.0

    def replay(total: Array, summary: str, proof: Proof = Proof.EXACT, **parameters: object) -> Replay:
        expected = sample.result_of(shifted - np.log(total.astype(F64) + sinks))
        return Replay(sample, summary, parameters, expected=expected, limit=limit, proof=proof)

    shift = fitting.row_shifts(sample)
    for dtype in types:
        name = dtypes.name_of(dtype)
        yield replay(exact.astype(dtype), f"held the sum in {name}", dtype=name)
        for lanes in LANES[: max(1, MOST_SUMMED // 2 // terms.size)]:
            how = f"in {lanes} lanes of {name}" if lanes > 1 else f"one entry after another in {name}"
            yield replay(_serial_sum(terms, dtype, lanes), f"summed {how}", dtype=name, lanes=lanes)
        # In any order of summation the total is a number of the type, which finer results can show.
        by_chance = min(1.0, 4 * float(sample.rounding_of(np.ones(()))) / float(dtypes.limits(dtype).eps))
        if by_chance ** len(np.unique(exact)) < 1e-3 and np.abs(shift).max() < 0.5:
            total = (np.exp(sample.log_total - peak - shift) - sinks).astype(dtype)
            yield replay(total, f"summed in {name}: every row's total is a {name} number", Proof.PATTERN, dtype=name)


def _serial_sum(terms: Array, dtype: DType, lanes: int) -> Array:
    padded = np.zeros((len(terms), -(-terms.shape[1] // lanes) * lanes), dtype)
    padded[:, : terms.shape[1]] = terms
    by_lane = np.cumsum(padded.reshape(len(terms), -1, lanes), 1, dtype)[:, -1]
    return np.cumsum(by_lane, 1, dtype)[:, -1:]


def rounded_normaliser(sample: Sample) -> Replays:
    if sample.backward:
        yield from _gradient_from_rounded_total(sample)
    if sample.backward or sample.open_ended or not fitting.only_sums_differ(sample):
        return
    for dtype in (F32, BF16, F16, F64):
        rounded = sample.with_logits(sample.z.astype(np.promote_types(dtype, F32)).astype(F64))
        name, exact = dtypes.name_of(dtype), rounded.log_total
        # Near a tie it may have gone the other way.
        nearest, other = (total.astype(dtype).astype(F64) for total in (exact, exact - fitting.row_shifts(rounded)))
        is_tie = np.abs(other - exact) <= 1.1 * np.abs(nearest - exact)
        expected = sample.result_of(rounded.z - np.where(is_tie, other, nearest))
        summary = f"subtracted max + log(sum) as one {name} number, which rounds the logarithm away as the logits grow"
        yield Replay(sample, summary, {"dtype": name}, expected=expected)


def _gradient_from_rounded_total(sample: Sample) -> Replays:
    """PyTorch's gradient of logsumexp is exp(x - y), from the saved y, and it rounds that difference too."""
    for dtype in () if sample.is_excerpt else (BF16, F16, F32):
        name, total = dtypes.name_of(dtype), sample.log_total
        summary = f"subtracted the logsumexp as one {name} number, which is too coarse for logits of this size"
        # Its forward pass may round log(sum) before it adds the maximum, and the sum before that.
        sums = np.exp(total - sample.peak)
        stepwise = (
            sample.peak + np.log(one).astype(dtype).astype(F64) for one in (sums, sums.astype(dtype).astype(F64))
        )
        rounded = [one.astype(dtype).astype(F64) for one in (total, *stepwise)]
        for held in (F64, dtype):
            weights = [np.exp((sample.z - one).astype(held).astype(F64)) for one in rounded]
            gradients = np.stack([sample.gradient_of(one * sample.wide("dy")) for one in weights])
            nearest = np.abs(gradients - sample.seen).sum(2).argmin(0)
            yield Replay(sample, summary, {"dtype": name}, expected=gradients[nearest, np.arange(len(nearest))])
