"""A problem's result as a source: computed a tile at a time, in bounded memory."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from softmaxkit import backends, system, tiles
from softmaxkit.backends.protocol import Backend, Kernel, Stages
from softmaxkit.dtypes import Array
from softmaxkit.errors import BackendError, InputError
from softmaxkit.problem import Problem
from softmaxkit.sources import (
    Region,
    Shape,
    Sink,
    Source,
    Tensor,
    allocate,
    broadcast_region,
    memory_order,
    origin_of,
    read_under,
    shape_of,
)

Progress = Callable[[float], None]  # told the fraction of the work that is done

DEFAULT_BUDGET = 128 << 20
TOTALS_BYTES = 64  # per row, at most
WRITE_COST = 4  # a write must be this many times as long as a read to be as cheap
STAGING_GAIN = 4  # reading everything again pays if it makes each read this many times longer


def unwatched(fraction: float) -> None:
    """The progress of work that no one is watching."""


def part_of(progress: Progress, done: int, count: int) -> Progress:
    """The progress of one of `count` equal parts, after `done` others."""
    return lambda fraction: progress((done + fraction) / count)


class Limits(NamedTuple):
    budget: int = DEFAULT_BUDGET  # bytes of tensor data held at once
    threads: int | None = None


class Stopwatch:
    """Seconds by activity, summed over threads."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    @contextmanager
    def timing(self, activity: str, threads: int = 1) -> Iterator[None]:
        """With `threads` at work side by side, each counts for its part of the elapsed time."""
        start = time.perf_counter()
        yield
        with self._lock:
            self.seconds[activity] += (time.perf_counter() - start) / threads


class Result:
    """Tiles hold whole rows where that is cheap. Otherwise each reduction gets a pass of its own over the inputs.

    `beside` are the tensors that the consumer reads or writes tile for tile, and `extra_bytes` is what else it
    needs for each entry.
    """

    def __init__(
        self,
        problem: Problem,
        sources: Mapping[str, Source],
        backend: Backend,
        limits: Limits,
        beside: Sequence[Tensor] = (),
        extra_bytes: int = 0,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.problem, self.sources, self.limits = problem, sources, limits
        self.backend = backends.for_size(backend, problem)
        self.shape, self.dtype, self.strides = problem.operands["out"]
        self.stopwatch = stopwatch or Stopwatch()
        self.threads = limits.threads or system.usable_cores()
        inputs = [source for source in sources.values() if source.shape == problem.shape]
        self._layouts = [(memory_order(source), float(source.dtype.itemsize)) for source in inputs]
        self._layouts += [
            (memory_order(tensor), tensor.dtype.itemsize / WRITE_COST) for tensor in beside if not problem.per_row
        ]
        self._entry_bytes = sum(tensor.dtype.itemsize for tensor in (*inputs, *beside, self))
        self._entry_bytes += backend.WORKING_BYTES + extra_bytes
        self._kernels: dict[object, Kernel] = {}
        self._stages: Stages | None = None
        self._totals: Array | None = None
        self._least_tile = problem.shape
        self.tile = self._choose_tile_and_threads() if problem.size else tuple(length or 1 for length in self.shape)
        self.tile_count = tiles.count(problem.shape, self.tile)
        self.threads = max(1, min(self.threads, self.tile_count))

    @property
    def passes(self) -> int:
        """How many times the inputs are read."""
        return 1 + (self._stages.count if self._stages else 0)

    def walk[Outcome](self, work: Callable[[Region], Outcome], progress: Progress = unwatched) -> Iterator[Outcome]:
        """`work` on each tile, in threads. It gets the tile's result from `read`."""
        self.reduce(progress)
        regions = tiles.regions(self.shape, self.tile, self.problem.order)
        count = tiles.count(self.shape, self.tile)
        for done, outcome in enumerate(tiles.walk(regions, work, self.threads), 1):
            progress((self.passes - 1 + done / count) / self.passes)
            yield outcome

    def write_to(self, sink: Sink, progress: Progress = unwatched) -> None:
        def work(region: Region) -> None:
            values = self.read(region)
            with self.stopwatch.timing("save", self.threads):
                sink.write(region, values)

        for _ in self.walk(work, progress):
            pass

    def reduce(self, progress: Progress = unwatched) -> None:
        """Find every row's totals, if tiles don't hold whole rows and that isn't done yet."""
        if self._stages is None or self._totals is not None:
            return
        stages, totals, order = self._stages, self._stages.start(), self.problem.order
        grain, shape = self.backend.grain(self.problem), self.problem.shape
        # Grown in x's order alone, so that blocks merge in the order of the whole problem.
        fitted = tiles.fit(grain, shape, [(order, self.sources["x"].dtype.itemsize)], self._most_entries())
        tile = fitted.tile if fitted else grain
        count = tiles.count(shape, tile)
        for stage in range(stages.count):

            def work(region: Region, stage: int = stage) -> Callable[[], None]:
                problem, arrays = self._load(region)
                with self.stopwatch.timing("kernel", self.threads):
                    return stages.reduce(stage, problem, arrays, origin_of(region), _under(totals, region))

            for done, merge in enumerate(tiles.walk(tiles.regions(shape, tile, order), work, self.threads), 1):
                merge()
                progress((stage + done / count) / self.passes)
        self._totals = totals

    def read(self, region: Region) -> Array:
        """Any region. One that cuts rows costs as much as the whole rows, unless they have been staged."""
        self.reduce()
        rows = self._whole_rows(region) if self._stages is None else region
        problem, arrays = self._load(rows)
        kernel = self._kernel(problem) if self._stages is None else None
        with self.stopwatch.timing("kernel", self.threads):
            if kernel:
                kernel(arrays, origin_of(rows))
            elif self._stages and self._totals is not None:
                self._stages.apply(problem, arrays, origin_of(rows), _under(self._totals, rows))
        pairs = zip(region, rows, strict=True)
        return arrays["out"][*(slice(part.start - held.start, part.stop - held.start) for part, held in pairs)]

    def _whole_rows(self, region: Region) -> Region:
        pairs = zip(region, self._least_tile, self.problem.shape, strict=True)
        return tuple(slice(0, length) if least == length else part for part, least, length in pairs)

    def _load(self, region: Region) -> tuple[Problem, dict[str, Array]]:
        with self.stopwatch.timing("load", self.threads):
            arrays = {name: _read_as_declared(source, region) for name, source in self.sources.items()}
        arrays["out"] = allocate(shape_of(broadcast_region(region, self.shape)), self.dtype, self.problem.order)
        return self.problem.tile(arrays), arrays

    def _kernel(self, tile: Problem) -> Kernel:
        key = tuple(tile.operands.values())
        if key not in self._kernels:
            with self.stopwatch.timing("compile", self.threads):
                self._kernels[key] = self.backend.prepare(tile, self.limits.threads if self.threads == 1 else 1)
        return self._kernels[key]

    def _most_entries(self) -> int:
        return self.limits.budget // (self.threads * self._entry_bytes)

    def _choose_tile_and_threads(self) -> Shape:
        """Each thread holds a tile, so fewer threads make room for larger ones."""
        while self.threads > 1:
            with suppress(BackendError, InputError):
                return self._choose_tile()
            self.threads = self.threads * 3 // 4
        return self._choose_tile()

    def _choose_tile(self) -> Shape:
        problem, grain = self.problem, self.backend.grain(self.problem)
        self._least_tile = tuple(
            length if axis in problem.axes else grain[axis] for axis, length in enumerate(problem.shape)
        )
        whole = self._fit(self._least_tile)
        if whole and whole.run >= tiles.GOOD_RUN_BYTES // STAGING_GAIN:
            return whole.tile
        totals_bytes = math.prod(problem.row_shape) * TOTALS_BYTES
        cut = self._fit((1,) * len(self.shape))
        if cut and 4 * totals_bytes <= self.limits.budget and not (whole and cut.run < STAGING_GAIN * whole.run):
            try:
                self._stages = self.backend.stages(problem)
            except BackendError:
                if not whole:
                    raise
            else:
                return cut.tile
        if not whole:
            needed = min(4 * totals_bytes, math.prod(self._least_tile) * self._entry_bytes * self.threads)
            raise InputError("the memory budget is too small for this shape", {"max_memory": needed + (1 << 20)})
        return whole.tile

    def _fit(self, least: Shape) -> tiles.Fit | None:
        return tiles.fit(least, self.problem.shape, self._layouts, self._most_entries())


def _read_as_declared(source: Source, region: Region) -> Array:
    """Kernels join a tile's axes as the source's strides allow. Gaps that the source didn't declare are closed."""
    values, order = read_under(source, region), memory_order(source)
    moving = [axis for axis, length in enumerate(values.shape) if length > 1]
    if all(values.strides[axis] == source.strides[axis] for axis in moving):
        return values
    if values.transpose(order).flags.c_contiguous:
        return values
    compact = allocate(values.shape, values.dtype, order)
    compact[...] = values
    return compact


def _under(totals: Array, region: Region) -> Array:
    return totals[broadcast_region(region, totals.shape)]
