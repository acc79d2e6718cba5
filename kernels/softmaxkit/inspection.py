"""What a tensor holds, and what it looks like: logits, probabilities, log-probabilities or a mask."""

import math
from typing import NamedTuple

import numpy as np

from softmaxkit import dtypes, masks, reference, system, tiles
from softmaxkit.dtypes import Array
from softmaxkit.problem import Problem
from softmaxkit.sources import Region, Source, everything, memory_order, read_under, reshaped
from softmaxkit.streaming import Limits, Progress

SAMPLE_ENTRIES = 1 << 16
SAMPLE_ROWS = 64
SUM_SLACK = 0.05  # bf16 log-probabilities of a long row are this coarse
WORKING_BYTES = 32  # per entry of a tile


class Statistics(NamedTuple):
    """The range and the sum are those of the finite values."""

    size: int = 0
    least: float = math.inf
    most: float = -math.inf
    total: float = 0.0
    nans: int = 0
    positive_infinities: int = 0
    negative_infinities: int = 0
    zeros: int = 0
    ones: int = 0
    fills: int = 0  # low enough to drop an entry, as an additive mask

    @property
    def mean(self) -> float:
        finite = self.size - self.nans - self.positive_infinities - self.negative_infinities
        return self.total / finite if finite else math.nan

    def merged(self, other: Statistics) -> Statistics:
        sums = Statistics._make(mine + theirs for mine, theirs in zip(self, other, strict=True))
        return sums._replace(least=min(self.least, other.least), most=max(self.most, other.most))


def statistics(source: Source, limits: Limits, progress: Progress) -> Statistics:
    threads, size, found = limits.threads or system.usable_cores(), math.prod(source.shape), Statistics()
    regions = tiles.scan(source, min(tiles.CACHED_ENTRIES, limits.budget // (threads * WORKING_BYTES)))
    for part in tiles.walk(regions, lambda region: _describe(source.read(region)), threads):
        found = found.merged(part)
        progress(found.size / size)
    return found


def _as_floats(values: Array) -> Array:
    wide = dtypes.result_dtype(values.dtype) == dtypes.F64
    return values.astype(np.float64 if wide else np.float32, copy=False)


def _describe(stored: Array) -> Statistics:
    finite = values = _as_floats(stored).ravel("K")
    least, most, unusual = float(values.min()), float(values.max()), [0, 0, 0]
    if not (math.isfinite(least) and math.isfinite(most)):
        unusual = [int(np.count_nonzero(found)) for found in (values != values, values == np.inf, values == -np.inf)]
        finite = values[np.isfinite(values)]
        least, most = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
    marks = (values == 0, values == 1, values <= masks.HIGHEST_FILL)
    with np.errstate(over="ignore", invalid="ignore"):
        total = float(finite.sum(dtype=np.float64))
    return Statistics._make(
        (values.size, least, most, total, *unusual, *(int(np.count_nonzero(mark)) for mark in marks))
    )


def guess_kind(source: Source, found: Statistics) -> tuple[str, list[int]]:
    """What the tensor looks like, and the axes along which its first rows are distributions."""
    if not found.size or found.nans == found.size:
        return "nothing", []
    if found.zeros + found.fills == found.size and found.zeros and source.dtype.kind not in "bu":
        return "additive mask", []
    if found.zeros + found.ones == found.size:
        return "mask", []
    if not dtypes.is_float(source.dtype):
        return "integers", []
    source = reshaped(source, source.shape or (1,))
    logarithm = found.least < 0 or found.negative_infinities > 0
    if found.most <= (0 if logarithm else 1) + SUM_SLACK and not found.positive_infinities:
        axes = [axis for axis in range(len(source.shape)) if _sums_to_one(source, axis, logarithm)]
        if axes:
            return "log-probabilities" if logarithm else "probabilities", axes
    return "logits", []


def _sums_to_one(source: Source, axis: int, logarithm: bool) -> bool:
    """Whether the first rows along `axis` do, leaving out those that are empty or NaN."""
    order, length = memory_order(source), source.shape[axis]
    row = tuple(length if other == axis else 1 for other in range(len(order)))
    sample = tiles.grow(row, source.shape, order, max(SAMPLE_ENTRIES, SAMPLE_ROWS * length))
    sums = np.zeros([1 if other == axis else size for other, size in enumerate(sample)])
    for region in tiles.regions(sample, tiles.grow((1,) * len(order), sample, order, SAMPLE_ENTRIES), order):
        values = source.read(region).astype(np.float64)
        rows = tuple(slice(None) if other == axis else part for other, part in enumerate(region))
        sums[rows] += (np.exp(values) if logarithm else values).sum(axis, keepdims=True)
        if (sums[rows] > 1 + SUM_SLACK).any():
            return False
    live = sums[sums > 0]
    return live.size > 0 and bool((live > 1 - SUM_SLACK).all())


def objection_to_saved_output(problem: Problem, sources: dict[str, Source]) -> str | None:
    """Why x plainly isn't the output of the problem's operation, judging by its first kept entries."""
    if not problem.size:
        return None
    start = tuple(min(length, 1024) if axis == problem.axes[-1] else 1 for axis, length in enumerate(problem.shape))
    region: Region = everything(tiles.grow(start, problem.shape, problem.order, SAMPLE_ENTRIES))
    arrays = {name: read_under(source, region) for name, source in sources.items()}
    kept = reference.kept_entries(problem.tile(arrays), arrays, (0,) * len(region))
    x = arrays["x"].astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        y = np.where(kept & ~np.isnan(x), np.exp(x) if problem.operation.logarithmic else x, 0.0)
        largest = float(y.sum(problem.axes).max())
    if (outside := (y < 0) | (y > 1 + SUM_SLACK)).any():
        return f"it holds {float(x[outside][0]):.4g}"
    whole_rows = all(region[axis].stop == problem.shape[axis] for axis in problem.axes)
    if largest > 1 + 4 * SUM_SLACK or (0 < largest < 1e-3 and whole_rows and "sinks" not in sources):
        return f"a row's probabilities sum to {largest:.4g}"
    return None
