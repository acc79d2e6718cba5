"""Quantised results whose codes mean something else than was stated."""

from collections.abc import Iterator

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import Array, DType
from softmaxkit.quantised import Coding
from softmaxkit.verify.diagnosis.causes.replay import Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample

LEAST_SPAN = 8  # steps that the codes must spread over, to follow the right values by more than luck


def wrapped(sample: Sample) -> Replays:
    """The highest values overflow their type."""
    for coding, codes, dtype in _readings(sample):
        count, right = 1 << 8 * dtype.itemsize, np.rint(sample.right / coding.scale) + coding.zero_point
        wraps = (right >= np.iinfo(dtype).max) & (codes < right - count / 2)
        if dtype == coding.dtype and wraps.any() and _agree(sample, codes + count * wraps, right):
            summary = f"let the highest results wrap around to {np.iinfo(dtype).min}, instead of saturating"
            yield Replay(sample, summary, {"levels": round(1 / coding.scale), "wraps": True}, is_recognised=True)


def wrong_zero_point(sample: Sample) -> Replays:
    for coding, codes, dtype in _readings(sample):
        zero_point = round(float(np.median((codes - sample.right / coding.scale)[np.isfinite(sample.right)])))
        if (zero_point, dtype) != coding[1:] and _fits(sample, codes, Coding(coding.scale, zero_point, dtype)):
            kind = f", as {dtypes.name_of(dtype)}" * (dtype != coding.dtype)
            summary = f"gave codes with the zero point {zero_point}{kind}, not {coding.zero_point}"
            yield Replay(
                sample, summary, {"zero_point": zero_point, "dtype": dtypes.name_of(dtype)}, is_recognised=True
            )


def wrong_output_scale(sample: Sample) -> Replays:
    if any(wrong_zero_point(sample)):
        return
    for coding, codes, dtype in _readings(sample):
        inside = np.isfinite(sample.right) & (codes > np.iinfo(dtype).min) & (codes < np.iinfo(dtype).max)
        if len(np.unique(codes[inside])) < 3:
            continue
        levels, zero_point = np.polynomial.polynomial.polyfit(sample.right[inside], codes[inside], 1)[::-1].tolist()
        usual = [2.0 ** round(np.log2(abs(levels) + 1)) - less for less in (0, 1)]
        for count in (count for count in (*usual, float(f"{levels:.4g}")) if count > 0):
            for zero in dict.fromkeys([coding.zero_point, round(zero_point)]):
                if abs(count * coding.scale - 1) > 1e-4 and _fits(sample, codes, Coding(1 / count, zero, dtype)):
                    summary = f"gave codes with the scale 1/{count:g}, not 1/{1 / coding.scale:g}"
                    summary += f", and the zero point {zero}" * (zero != coding.zero_point)
                    yield Replay(sample, summary, {"scale": 1 / count, "zero_point": zero}, is_recognised=True)
                    return


def _readings(sample: Sample) -> Iterator[tuple[Coding, Array, DType]]:
    """The stated coding, with the observed codes in their own type, and in that of the other sign."""
    found = sample.tolerance.found
    if found and (coding := found.coding) and sample.excused is None and np.isfinite(sample.right).any():
        codes = (np.rint(sample.seen / coding.scale) + coding.zero_point).astype(coding.dtype)
        other = np.dtype(f"{'u' if coding.dtype.kind == 'i' else 'i'}{coding.dtype.itemsize}")
        yield from ((coding, codes.view(dtype).astype(float), dtype) for dtype in (coding.dtype, other))


def _fits(sample: Sample, codes: Array, coding: Coding) -> bool:
    limits = np.iinfo(coding.dtype)
    right = np.clip(sample.right / coding.scale + coding.zero_point, limits.min, limits.max)
    return bool(np.ptp(codes) >= LEAST_SPAN) and _agree(sample, codes, right)


def _agree(sample: Sample, codes: Array, right: Array) -> bool:
    found = sample.tolerance.found
    assert found is not None and found.coding is not None
    return bool(np.abs(codes - right).max() <= found.floor / found.coding.scale)
