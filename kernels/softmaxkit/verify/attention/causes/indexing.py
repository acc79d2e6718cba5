"""Queries, keys, values or results taken from the wrong place."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from softmaxkit.dtypes import F64, Array
from softmaxkit.sources import Source
from softmaxkit.verify.attention.sample import AttentionSample, Mixer
from softmaxkit.verify.diagnosis.causes.reading import gather
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays

# From the batch, the query's head and positions in a tensor, to the batch, head and positions that were read.
Place = Callable[[Source, int, int, Array], tuple[Array | int, Array | int, Array]]
MOST_READ = 1 << 25  # entries of k, over all the ways that are tried
SCREEN = 16.0  # a share that one row must stay within, for the others to be tried


def head_mapping(sample: AttentionSample) -> Replays:
    heads = sample.origin.walk.heads
    (batches, count, *_), group = heads.k.shape, heads.group
    ways: dict[str, Place] = {}
    if count > 1:
        ways["took key head h mod G for query head h"] = lambda source, batch, head, at: (batch, head % count, at)
        ways["took key head 0 for every query head"] = lambda source, batch, head, at: (batch, 0, at)
    if batches > 1:
        ways["took the first batch's heads for every batch"] = lambda source, batch, head, at: (0, head // group, at)
        ways["took key head h for query head h, running on into later batches"] = lambda source, batch, head, at: (
            (batch + head // count) % batches,
            head % count,
            at,
        )
    for names in ("kv", "k", "v"):
        for summary, place in _affordable(sample, ways):
            only = f", in {names} only" * (names != "kv")
            for moved in _moved(sample, dict.fromkeys(names, place)):
                yield Replay(moved, summary + only, {"tensors": list(names)})
    yield from _any_mapping(sample)


def _any_mapping(sample: AttentionSample) -> Replays:
    heads, chosen = sample.origin.walk.heads, {}
    count, own = heads.k.shape[1], sample.firsts[:, 1]
    for head in dict.fromkeys(own[sample.failing].tolist()) if count * _cost(sample) < MOST_READ // 4 else ():
        row = sample.part(np.flatnonzero(sample.failing & (own == head))[:1])
        shares = [_read(row, dict.fromkeys("kv", _taking({head: other}))).shares.max() for other in range(count)]
        if min(shares) > 1:
            return
        chosen[head] = int(np.argmin(shares))
    if chosen:
        taken = ", ".join(f"{other} for {head}" for head, other in sorted(chosen.items())[:6])
        mapping = {head: head // heads.group for head in own.tolist()} | chosen
        moved = _read(sample, dict.fromkeys("kv", _taking(mapping)))
        yield Replay(moved, f"took other key heads: {taken}", {"tensors": ["k", "v"]}, proof=Proof.FITTED)


def _taking(mapping: dict[int, int]) -> Place:
    return lambda source, batch, head, at: (batch, mapping[head], at)


def axis_order(sample: AttentionSample) -> Replays:
    count = sample.origin.walk.heads.q.shape[1]

    def position_first(source: Source, batch: int, head: int, at: Array) -> tuple[int, Array, Array]:
        _, heads, positions, _ = source.shape
        head_read, at = np.divmod(at * heads + head * heads // count, positions)
        return batch, head_read, at

    def head_first(source: Source, batch: int, head: int, at: Array) -> tuple[int, Array, Array]:
        _, heads, positions, _ = source.shape
        at, head_read = np.divmod(head * heads // count * positions + at, heads)
        return batch, head_read, at

    everything = ("q", "k", "v", "observed")
    for names in (everything[3:], everything, everything[:3], everything[1:3], "q", "k", "v") if count > 1 else ():
        for _, place in _affordable(sample, {"one way": position_first, "the other": head_first}):
            what = ", ".join("the output" if name == "observed" else name for name in names)
            summary = f"took heads for positions in {what}: [B,S,H,D] for [B,H,S,D], or the reverse"
            for moved in _moved(sample, dict.fromkeys(names, place)):
                yield Replay(moved, summary, {"tensors": list(names)})


def _cost(sample: AttentionSample) -> int:
    return sample.length * sample.origin.walk.heads.k.shape[3]


def _affordable(sample: AttentionSample, ways: dict[str, Place]) -> list[tuple[str, Place]]:
    return list(ways.items())[: MOST_READ // (16 * _cost(sample))]


def _moved(sample: AttentionSample, places: dict[str, Place]) -> Iterator[AttentionSample]:
    """The whole sample, if a failing row bears the move out. For a first of two faults, it need only come nearer."""
    row = sample.part(np.flatnonzero(sample.failing & (sample.weight.any(1) | ~sample.weight.any()))[:1])
    if len(row.output):
        share = _read(row, places).shares.max()
        if share < SCREEN or (sample.loose and share < row.shares.max()):
            yield _read(sample, places)


def _read(sample: AttentionSample, places: dict[str, Place]) -> AttentionSample:
    walk, firsts = sample.origin.walk, sample.firsts
    sources = walk.heads._asdict() | {"observed": walk.observed}
    scores, output, mixers = sample.wide("x"), sample.output.copy(), sample.mixers.copy()

    def vectors(name: str, batch: int, head: int, at: Array) -> Array:
        source, own = sources[name], head // walk.heads.group if name in "kv" else head
        index = places[name](source, batch, head, at) if name in places else (batch, own, at)
        return gather(source, (*(np.asarray(one)[..., None] for one in index), np.arange(source.shape[3]))).astype(F64)

    for batch, head in dict.fromkeys(map(tuple, firsts[:, :2].tolist())):
        rows = (firsts[:, :2] == (batch, head)).all(1)
        if places.keys() & {"q", "k"}:
            scores[rows] = vectors("q", batch, head, firsts[rows, 2]) @ vectors("k", batch, head, sample.columns).T
        if "v" in places:
            mixers[rows] = Mixer(vectors("v", batch, head, sample.columns))
        if "observed" in places:
            output[rows] = vectors("observed", batch, head, firsts[rows, 2])
    # Nothing is as it was stated, so the allowance is that of a changed row.
    stated, observed = np.full_like(sample.stated, -1.0), sample.observed.copy()
    moved = replace(sample, output=output, mixers=mixers, stated=stated, observed=observed).given(x=scores)
    assert isinstance(moved, AttentionSample)
    return moved
