"""Cuts a shape into tiles, and the one driver that walks them."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from softmaxkit.sources import Region, Shape, Tensor, memory_order

CACHED_ENTRIES = 1 << 19  # a tile of this size stays in the cache from read to write
GOOD_RUN_BYTES = 64 << 10  # a read or write this long costs little more than its bytes


class Fit(NamedTuple):
    tile: Shape
    run: float  # bytes of the shortest read or write that the tile needs; infinite if each tensor takes one


def grow(tile: Shape, shape: Shape, order: Sequence[int], entries: int, grain: Shape | None = None) -> Shape:
    """`tile`, lengthened along the fastest axes of `order` until it holds about `entries` entries."""
    lengths = list(tile)
    for axis in reversed(order):
        room = entries * lengths[axis] // math.prod(lengths)
        if room < shape[axis]:
            step = grain[axis] if grain else 1
            lengths[axis] = max(lengths[axis], room // step * step)
            break
        lengths[axis] = max(shape[axis], 1)
    return tuple(lengths)


def run_length(tile: Shape, shape: Shape, order: Sequence[int]) -> int:
    """The entries of a tile that lie together in a compact tensor with that axis order."""
    entries = 1
    for axis in reversed(order):
        entries *= tile[axis]
        if tile[axis] < shape[axis]:
            break
    return entries


def fit(least: Shape, shape: Shape, tensors: Sequence[tuple[Shape, float]], most_entries: int) -> Fit | None:
    """A multiple of `least` that suits tensors with these axis orders and item sizes, if one is small enough.

    It doubles along whichever tensor has the shortest runs, until it fills the cache and all are long.
    """
    if math.prod(least) > most_entries:
        return None
    if math.prod(shape) <= min(most_entries, CACHED_ENTRIES):
        return Fit(shape, math.inf)
    tile = least
    while True:
        entries = math.prod(tile)
        runs = [(run_length(tile, shape, order), size, order) for order, size in tensors]
        run, order = min((math.inf if run == entries else run * size, order) for run, size, order in runs)
        wanted = min(most_entries, CACHED_ENTRIES if run >= GOOD_RUN_BYTES else most_entries)
        grown = grow(tile, shape, order, min(wanted, 2 * entries), least)
        if grown == tile:
            return Fit(tile, run)
        tile = grown


def count(shape: Shape, tile: Shape) -> int:
    return math.prod(-(-length // step) for length, step in zip(shape, tile, strict=True))


def regions(shape: Shape, tile: Shape, order: Sequence[int]) -> Iterator[Region]:
    """Every tile, with the last axis of `order` changing fastest."""
    positions = [order.index(axis) for axis in range(len(shape))]
    for corner in itertools.product(*(range(0, shape[axis], tile[axis]) for axis in order)):
        starts = (corner[position] for position in positions)
        yield tuple(slice(start, min(start + step, end)) for start, step, end in zip(starts, tile, shape, strict=True))


def scan(tensor: Tensor, entries: int = CACHED_ENTRIES) -> Iterator[Region]:
    """Regions that cover a tensor in the order that it is stored."""
    order = memory_order(tensor)
    return regions(tensor.shape, grow((1,) * len(order), tensor.shape, order, entries), order)


def walk[Outcome](parts: Iterable[Region], work: Callable[[Region], Outcome], threads: int) -> Iterator[Outcome]:
    """`work` on each region, `threads` at a time. Outcomes come in order, and none runs on after an error."""
    if threads == 1:
        yield from map(work, parts)
        return
    executor = ThreadPoolExecutor(threads)
    pending: deque[Future[Outcome]] = deque()
    try:
        for region in parts:
            pending.append(executor.submit(work, region))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
