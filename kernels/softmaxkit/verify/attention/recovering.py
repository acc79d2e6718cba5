"""What attention's output shows of its probabilities: a factor in each row, or the keys at which rows were cut."""

from collections.abc import Iterator

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.attention.sample import AttentionSample
from softmaxkit.verify.diagnosis.causes import fitting

MIXTURES = 6  # of the channels, which are enough to compare cuts by
NEAR = 4.0  # a share of the allowance


def recovered(sample: AttentionSample) -> Array:
    output, failing = sample.output, sample.failing[:, None]
    weights = np.where(failing, fitting.anchored(sample, sample.right), sample.right)
    if (sample.judged(weights) > 1).any():
        cuts = [(float(np.log1p(np.fmin(sample.judged(cut)[:, 0], 1e9)).sum()), cut) for cut in _cuts(sample)]
        cut = min(cuts, key=lambda scored: scored[0])[1]
        fits = (sample.judged(cut)[:, 0] < NEAR)[sample.failing & sample.weight.any(1)]
        weights = cut if fits.size and fits.mean() > 0.5 else weights
    weights = np.where(sample.empty, 1 / sample.length, weights)
    weights = np.where(output.any(1, keepdims=True), weights, 0.0)
    return np.where(np.isfinite(output).all(1, keepdims=True), weights, np.nan)


def _cuts(sample: AttentionSample) -> Iterator[Array]:
    """The best other start of the rows, and the best other end: each by the query, and as one key for a batch."""
    free = sample.keeping(causal=None, window=None, lengths=None)
    terms, columns = np.nan_to_num(np.exp(free.z - np.maximum(sample.peak, free.peak - 200))), sample.columns
    sinks = np.exp(sample.sinks - np.maximum(sample.peak, free.peak - 200))
    start = sample.kept.argmax(1)[:, None] if "window" in sample.keeps else np.zeros((len(terms), 1), int)
    end = sample.length - sample.kept[:, ::-1].argmax(1)[:, None] * ~sample.empty - sample.length * sample.empty
    batches, _, queries = sample.firsts[:, :3].T
    for is_end in (True, False):
        own = terms * (columns >= start if is_end else columns < end)
        costs = np.array([_costs(sample, row, own[row], sinks[row], is_end) for row in range(len(own))])
        by_query = np.clip(queries[:, None] + np.arange(-queries.max(), sample.length + 1), 0, sample.length)
        by_key = (np.minimum if is_end else np.maximum)(np.arange(sample.length + 1), end if is_end else start)
        for places, groups in ((by_query, 0 * batches), (by_key, 0 * batches), (by_key, batches)):
            pooled = (groups[:, None] == groups) @ np.take_along_axis(costs, places, 1)
            # Of cuts that fit alike, that which drops the least.
            best = places.shape[1] - 1 - pooled[:, ::-1].argmin(1) if is_end else pooled.argmin(1)
            cut = np.take_along_axis(places, best[:, None], 1)
            kept = own * (columns < cut if is_end else columns >= cut)
            yield np.nan_to_num(kept / (kept.sum(1, keepdims=True) + sinks))


def _costs(sample: AttentionSample, row: int, terms: Array, sink: Array, is_end: bool) -> Array:
    """How far the row's output is from that of each cut, from before the first key to after the last."""
    weight, order = sample.weight[row], slice(None, None, 1 if is_end else -1)
    mixtures = np.cos(np.arange(len(weight))[:, None] ** 2 * np.arange(1, MIXTURES + 1) + 0.5) * weight[:, None]
    values = sample.mixers[row].values
    parts = np.column_stack([values @ mixtures.astype(values.dtype), np.ones(len(terms))]) * terms[:, None]
    sums = np.vstack([np.zeros(MIXTURES + 1), np.cumsum(parts[order], 0)])[order]
    gaps = np.nan_to_num(sums[:, :-1] / (sums[:, -1:] + sink)) - np.nan_to_num(sample.output[row]) @ mixtures
    return np.asarray(np.log1p(np.square(gaps).mean(1) / len(weight)))
