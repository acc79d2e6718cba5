"""Faults in how blocks of keys are merged, and in the types that they pass through."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import BF16, F16, F32, F64, Array
from softmaxkit.sources import Mapped
from softmaxkit.verify.attention.sample import AttentionSample, Mixer
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import log_sum
from softmaxkit.verify.diagnosis.causes.tiling import BLOCKS, in_blocks

MOST_SCANNED = 1 << 20  # entries, over all the lengths of block that are tried
LEAST_SPLIT = 8  # keys; wrong weights on fewer are much like a wrong scale
SPLITS = (*range(2, 17), 24, 32, 64, 128)
MOST_ADDED = 1 << 11  # blocks, over all the narrow accumulators that are tried
NEARER = 0.6  # than the right output, must a replay come whose every rounding can't be foreseen
# The logarithm of a split's weight, from its log-sum-exp and its maximum.
MERGES: dict[str, Callable[[Array, Array], Array]] = {
    "took their base-2 logarithms for natural ones": lambda lse, peak: lse / math.log(2),
    "took their natural logarithms for base-2 ones": lambda lse, peak: lse * math.log(2),
    "gave them equal weights": lambda lse, peak: 0 * lse,
    "weighed them by their sums, without their maxima": lambda lse, peak: lse - peak,
    "weighed them by their maxima, without their sums": lambda lse, peak: peak,
}


def stale_output(sample: AttentionSample) -> Replays:
    for step in (1, -1):

        def weights(rows: AttentionSample, block: int, step: int = step) -> Array:
            z = in_blocks(rows.z, block, -np.inf)
            running = np.maximum.accumulate(z.max(2)[:, ::step], 1)[:, ::step, None]
            terms = np.nan_to_num(np.exp(z - running)).reshape(len(z), -1)[:, : rows.length]
            return np.where(rows.empty, 0.0, terms * np.exp(rows.z.max(1, keepdims=True) - rows.log_total))

        for block, proof in _likeliest(sample, weights, [block for block in BLOCKS if block < sample.length]):
            summary = f"never rescaled the running output when the maximum rose: blocks of {block}"
            summary += ", from the last to the first" * (step < 0)
            yield Replay(sample, summary, {"block": block}, expected=weights(sample, block), proof=proof)


def split_merge(sample: AttentionSample) -> Replays:
    even = (-(-sample.length // (count * step)) * step for step in (1, 64) for count in SPLITS)
    usual = [block for block in dict.fromkeys([*BLOCKS[2:], *even]) if LEAST_SPLIT <= block < sample.length]
    for how, merge in (*MERGES.items(), ("added them up without weights", None)):

        def weights(rows: AttentionSample, block: int, merge: Callable[[Array, Array], Array] | None = merge) -> Array:
            z = in_blocks(rows.z, block, -np.inf)
            lse = log_sum(z.reshape(-1, block)).reshape(z.shape[:2])
            shares = np.where(lse > -np.inf, merge(lse, z.max(2)) if merge else 0.0, -np.inf)
            shares = shares - log_sum(shares) if merge else shares
            terms: Array = np.nan_to_num(np.exp(z + (shares - lse)[..., None]))
            return terms.reshape(len(z), -1)[:, : rows.length]

        for block, proof in _likeliest(sample, weights, usual):
            summary = f"split the keys into parts of {block}, and {how}"
            yield Replay(sample, summary, {"block": block}, expected=weights(sample, block), proof=proof)


def _likeliest(
    sample: AttentionSample, weights: Callable[[AttentionSample, int], Array], usual: list[int]
) -> Iterator[tuple[int, Proof]]:
    """The lengths of block that suit the longest failing rows best."""
    lengths = np.where(sample.failing & sample.weight.any(1), sample.kept.sum(1), 0)
    rows = sample.part(np.argsort(-lengths, kind="stable")[: 1 + (sample.length < 1 << 12)])
    others = sorted(range(LEAST_SPLIT, min(sample.length, 513)), key=lambda block: -math.gcd(block, 16))
    blocks, misfit = list(dict.fromkeys([*usual, *others[:24]])), fitting.misfit_of(rows)
    costs = {
        block: float(np.square(misfit(weights(rows, block))).sum())
        for block in blocks[: MOST_SCANNED // rows.stated.size * bool(lengths.any())]
    }
    for block in sorted(costs, key=costs.__getitem__)[:3]:
        if costs[block] < 64 * rows.output.size:
            yield block, Proof.EXACT if block in usual else Proof.FITTED


def narrow_output(sample: AttentionSample) -> Replays:
    if sample.shares.max() * sample.eps_out > 1:
        return
    rows = sample.part(np.flatnonzero(sample.failing)[: 1 + 6 * 2048 // sample.length])
    blocks = [block for block in reversed(BLOCKS) if 16 <= block <= 512 and block < sample.length]
    blocks = [block for block in blocks if sample.length // block <= MOST_ADDED // 8]
    own = sample.origin.walk.bound.weights.dtype
    for dtype, block, held in itertools.product((BF16, F16), blocks, dict.fromkeys([F32, own or F32])):
        if _comes_nearer(rows, _accumulated(rows, block, dtype, held)):
            name = dtypes.name_of(dtype)
            summary = f"held the running output in {name}, over blocks of {block}"
            yield Replay(sample, summary, {"dtype": name, "block": block}, proof=Proof.FITTED, is_recognised=True)
            return


def _accumulated(rows: AttentionSample, block: int, dtype: dtypes.DType, held: dtypes.DType) -> Array:
    """The output of an online softmax whose weights are `held` in one type, and its running output in `dtype`."""
    z = in_blocks(rows.z, block, -np.inf)
    running = np.maximum(np.maximum.accumulate(z.max(2), 1), -1e300)
    terms = np.exp(z - running[..., None]).astype(held).astype(F64)
    values = {mixer: in_blocks(mixer.values.T, block, 0.0).transpose(1, 2, 0) for mixer in dict.fromkeys(rows.mixers)}
    parts = np.array([(own[:, None] @ values[mixer])[:, 0] for own, mixer in zip(terms, rows.mixers, strict=True)])
    output, factors = np.zeros(rows.output.shape), np.exp(-np.diff(running, axis=1, prepend=running[:, :1]))
    for number in range(z.shape[1]):
        output = (output * factors[:, number, None] + parts[:, number]).astype(dtype).astype(F64)
    return np.asarray(output * np.exp(running[:, -1:] - rows.log_total))


def narrow_inputs(sample: AttentionSample) -> Replays:
    """As engines do that take f32 and multiply in a narrower type."""
    walk = sample.origin.walk
    rows = sample.part(np.flatnonzero(sample.failing)[: 1 + 4 * 2048 // sample.length])
    for name, bits in (
        (("bf16", 16), ("f16", 0), ("tf32", 13))
        if not sample.origin.evidence.narrow_input and walk.heads.q.dtype.itemsize > 2
        else ()
    ):

        def rounded(values: Array, bits: int = bits) -> Array:
            if not bits:
                return values.astype(F16).astype(F32)
            return np.asarray((values.astype(F32).view(np.uint32) + (1 << bits - 1)) >> bits << bits).view(F32)

        heads = walk.heads._replace(q=Mapped(walk.heads.q, F32, rounded), k=Mapped(walk.heads.k, F32, rounded))
        keys, firsts = slice(0, rows.length), rows.firsts[:, :3].tolist()
        scores = np.vstack([heads.read((*(slice(at, at + 1) for at in first), keys))[0, 0] for first in firsts])
        narrow = replace(rows, mixers=np.array([Mixer(rounded(mixer.values)) for mixer in rows.mixers]))
        if _comes_nearer(rows, narrow.mixed(rows.given(x=scores).right), 0.8):
            summary, stated = f"rounded q, k and v to {name}", {"compute": "f16" if name == "tf32" else name}
            yield Replay(
                sample, summary, {"dtype": name, "stage": "input"}, stated, proof=Proof.FITTED, is_recognised=True
            )
            return


def _comes_nearer(rows: AttentionSample, output: Array, nearer: float = NEARER) -> bool:
    """Rounding errors that a replay shares with the observed values are no luck, given enough of them."""
    replayed, right = (np.square((rows.output - one) * rows.weight).sum() for one in (output, rows.mixed(rows.right)))
    return bool(np.count_nonzero(rows.weight) >= 32 and replayed < nearer**2 * right)
