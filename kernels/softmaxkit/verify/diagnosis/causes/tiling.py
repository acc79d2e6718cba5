"""Faults of kernels that take a row in blocks."""

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.causes import fitting, traits
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample, log_sum
from softmaxkit.verify.diagnosis.patterns import runs

BLOCKS = tuple(1 << power for power in range(2, 14))
MOST_SCANNED = 1 << 22  # entries, over all the lengths of block that are tried


def split_rows(sample: Sample) -> Replays:
    for block in [] if sample.is_excerpt else runs.block_widths(fitting.residual_of(sample), sample.columns):
        z = in_blocks(sample.z, block, -np.inf)
        totals = log_sum(z.reshape(-1, block)).reshape(len(z), -1)
        log_y = sample.z - np.repeat(totals, block, 1)[:, : sample.length]
        expected = sample.result_of(np.where(sample.z == -np.inf, -np.inf, log_y))
        yield Replay(sample, f"normalised each block of {block} entries apart", {"block": block}, expected=expected)


def stale_sum(sample: Sample) -> Replays:
    if sample.open_ended or sample.is_excerpt or not fitting.only_sums_differ(sample):
        return
    used, z = sample.log_total - fitting.row_shifts(sample), sample.z - sample.peak
    sinks, rows = np.exp(sample.sinks - sample.peak), np.flatnonzero(sample.failing)[:6]
    running = np.nan_to_num(np.maximum.accumulate(z, 1), neginf=0.0)

    def log_total(block: int, rows: Array | slice) -> Array:
        """Each term was taken against the maximum as it stood at the end of its block."""
        ends = np.minimum(sample.columns // block * block + block, sample.length) - 1
        return np.asarray(
            np.log(np.exp(z[rows] - running[rows][:, ends]).sum(1, keepdims=True) + sinks[rows]) + sample.peak[rows]
        )

    usual = [block for block in BLOCKS if block < sample.length]
    others = np.arange(1, sample.length)
    others = others[np.argsort(-np.gcd(others, 8), kind="stable")][: MOST_SCANNED // 8 // (len(rows) * sample.length)]
    misfits = {block: float(np.abs(log_total(block, rows) - used[rows]).sum()) for block in [*usual, *others.tolist()]}
    for block in sorted(misfits, key=misfits.__getitem__)[:4]:
        expected = sample.result_of(sample.z - log_total(block, slice(None)))
        summary = f"never rescaled the running sum when the maximum rose: blocks of {block}"
        yield Replay(
            sample, summary, {"block": block}, expected=expected, proof=Proof.EXACT if block in usual else Proof.FITTED
        )


def masked_block(sample: Sample) -> Replays:
    """The maximum of a block with nothing kept is -inf, and -inf minus -inf spoils the sum."""
    spoilt, lead = sample.spoilt & sample.failing & ~sample.empty[:, 0], traits.leading_dropped(sample)
    if not spoilt.any():
        return
    least = int(lead[spoilt].min())
    most_clean = int(lead.max(where=~sample.spoilt & ~sample.empty[:, 0], initial=-1))
    if least > most_clean and least >= (1 if most_clean >= 0 else traits.LEAST_LEAD):
        block = max(1 << least.bit_length() - 1, most_clean + 1)
        summary = f"gave NaN where a row's first block, of up to {least:,} entries, has nothing kept"
        yield Replay(sample, summary, {"block": block, "first": True}, expected=sample.spoilt_in(lead >= block))
        return
    for block in (block for block in reversed(BLOCKS) if block < sample.length and most_clean >= 0):
        rows = (in_blocks(sample.log_y, block, -np.inf) == -np.inf).all(2).any(1)
        summary = f"gave NaN where any block of {block} entries has nothing kept"
        yield Replay(sample, summary, {"block": block, "first": False}, expected=sample.spoilt_in(rows))


def in_blocks(values: Array, block: int, fill: float) -> Array:
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % block)], constant_values=fill)
    return padded.reshape(len(padded), -1, block)
