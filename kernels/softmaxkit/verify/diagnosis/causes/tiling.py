"""Faults of kernels that take a row in blocks."""

from collections.abc import Iterator

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.replay import Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample

BLOCKS = tuple(1 << power for power in range(3, 14))


def split_rows(sample: Sample) -> Replays:
    for block, peaks, sums in _blocks(sample):
        log_y = sample.z - np.repeat(peaks + np.log(sums), block, 1)[:, : sample.length]
        expected = sample.result_of(np.where(sample.z == -np.inf, -np.inf, log_y))
        yield Replay(sample, f"normalised each block of {block} entries apart", {"block": block}, expected=expected)


def stale_sum(sample: Sample) -> Replays:
    for block, peaks, sums in _blocks(sample) if fitting.only_sums_differ(sample) else ():
        running = np.maximum.accumulate(peaks, 1)
        total = np.where(sums > 0, sums * np.exp(peaks - running), 0.0).sum(1, keepdims=True)
        expected = sample.result_of(sample.z - sample.peak - np.log(total + np.exp(sample.sinks - sample.peak)))
        summary = f"never rescaled the running sum when the maximum rose: blocks of {block}"
        yield Replay(sample, summary, {"block": block}, expected=expected)


def _blocks(sample: Sample) -> Iterator[tuple[int, Array, Array]]:
    """Each length of block, with every block's maximum and its sum of exp(z - maximum)."""
    for block in (block for block in BLOCKS if block < sample.length and not sample.is_excerpt):
        padded = np.pad(sample.z, [(0, 0), (0, -sample.length % block)], constant_values=-np.inf)
        z = padded.reshape(len(padded), -1, block)
        peaks = z.max(2)
        yield block, peaks, np.exp(z - np.nan_to_num(peaks, neginf=0.0)[..., None]).sum(2)
