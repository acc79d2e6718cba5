"""Values that lie in the wrong place, or that were never written."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.layouts import LAYOUTS
from softmaxkit.sources import Shape, Source
from softmaxkit.verify.diagnosis.causes import fitting, sampling, traits
from softmaxkit.verify.diagnosis.causes.reading import SMALL_ENTRIES, Indices, gather
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays, match
from softmaxkit.verify.diagnosis.causes.sample import Sample

GLIMPSE_ENTRIES, MOST_ENTRIES = 32, 1 << 12  # of a row of a large tensor, where each may cost a read
Places = Callable[[Indices], Array]  # the place in C-order storage of each entry


class Storage(NamedTuple):
    """The tensor, reshaped to `split` and stored with those axes in `order`."""

    name: str
    shape: Shape
    split: Shape
    order: Shape

    def places(self, indices: Indices) -> Array:
        parts = np.unravel_index(np.ravel_multi_index(indices, self.shape), self.split)
        return np.asarray(np.ravel_multi_index([parts[axis] for axis in self.order], self._stored))

    def inverse_places(self, indices: Indices) -> Array:
        parts = np.unravel_index(np.ravel_multi_index(indices, self.shape), self._stored)
        return np.asarray(np.ravel_multi_index([parts[axis] for axis in np.argsort(self.order)], self.split))

    @property
    def _stored(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)


def permuted_layout(sample: Sample) -> Replays:
    evidence, sources = sample.origin.evidence, sample.origin.sources
    inputs = [name for name in ("x", "dy") if name in sources]
    for arrangement in _arrangements(evidence.problem.shape):
        name, places = arrangement.name, arrangement.places
        yield from _moved(sample, sources, ["observed"], places, name, f"wrote the right values in {name}")
        # Of long rows only proportions are compared, which any wrong sum leaves as they are.
        if _mixes_rows(sample, places) and not (sample.is_excerpt and fitting.only_sums_differ(sample)):
            summary = f"took the tensors to be in {name}"
            yield from _moved(sample, sources, [*inputs, "observed"], places, name, summary)
        yield from _moved(sample, sources, inputs, places, name, f"took its input to be in {name}")
        summary = f"was given its input in {name}, and read it as dense"
        yield from _moved(sample, sources, inputs, arrangement.inverse_places, name, summary)
    if evidence.blocked:
        yield from _blocks_as_dense(sample, inputs)


def _mixes_rows(sample: Sample, places: Places) -> bool:
    """If not, moving both input and output only picks other rows, and their passing would prove nothing."""
    problem = sample.origin.evidence.problem
    moved = np.unravel_index(places(sample.part(slice(None), slice(MOST_ENTRIES)).indices), problem.shape)
    across = [index for axis, index in enumerate(moved) if axis not in problem.axes]
    return any(np.ptp(index[sample.failing], axis=1).any() for index in across)


def _arrangements(shape: Shape) -> Iterator[Storage]:
    rank, seen = len(shape), {tuple(axis for axis, length in enumerate(shape) if length > 1)}
    orders = {
        "Fortran order": tuple(reversed(range(rank))),
        "channels-last order (NHWC for NCHW)": (0, *range(2, rank), 1),
        "channels-first order (NCHW for NHWC)": (0, rank - 1, *range(1, rank - 1)),
        "an order with the last two axes swapped": (*range(rank - 2), rank - 1, rank - 2),
        **{f"the order of axes {list(order)}": order for order in itertools.permutations(range(rank * (rank <= 4)))},
    }
    for name, order in orders.items() if rank > 1 else ():
        if order and (moving := tuple(axis for axis in order if shape[axis] > 1)) not in seen:
            seen.add(moving)
            yield Storage(name, shape, shape, order)
    for name, (lanes, block_axis) in LAYOUTS.items():
        if rank > 2 and shape[1] % lanes == 0:
            split = (shape[0], shape[1] // lanes, lanes, math.prod(shape[2:]))
            yield Storage(f"the blocked layout {name}", shape, split, (1 - block_axis, block_axis, 3, 2))


def _blocks_as_dense(sample: Sample, inputs: list[str]) -> Replays:
    blocked, problem = sample.origin.evidence.blocked, sample.origin.evidence.problem
    assert blocked is not None
    assert blocked.options.layout is not None
    stored, name = {**blocked.inputs, "observed": blocked.observed}, "dense NCHW order"
    lanes, (batch, channels, *spatial) = LAYOUTS[blocked.options.layout][0], problem.shape
    for count in dict.fromkeys([-(-channels // lanes) * lanes, channels]):
        dense = (batch, count, *spatial)
        places = Storage(name, dense, dense, tuple(range(len(dense)))).places
        if problem.axes != (0,):  # rows along the batch are the same either way
            yield from _moved(sample, stored, [*inputs, "observed"], places, name, "read the blocked tensors as dense")
        yield from _moved(
            sample, stored, ["observed"], places, name, f"wrote the right values in {name}, not in blocks"
        )
    if problem.axes == (1,) and lanes < channels <= MOST_ENTRIES:
        for what, columns in (("blocks", np.arange(0, channels, lanes)), ("lanes", np.arange(lanes))):
            indices = tuple(columns[None] if axis == 1 else index[:, :1] for axis, index in enumerate(sample.indices))
            rows = sampling.read_entries(sample.origin, indices, sample.failing, np.arange(len(columns)), len(columns))
            summary = f"normalised the stored axis of the {what} alone, as if the tensor were dense"
            yield Replay(rows, summary, {"layout": name, "axis": what})


def _moved(
    sample: Sample, sources: Mapping[str, Source], names: list[str], places: Places, layout: str, summary: str
) -> Replays:
    """The replay in which the named tensors hold their entries at `places`."""

    def replay(rows: Sample) -> Replay:
        stored = places(rows.indices)
        read = {name: gather(sources[name], np.unravel_index(stored, sources[name].shape)) for name in names}
        moved = replace(rows, observed=read.pop("observed", rows.observed)).given(**read)
        return Replay(moved, summary, {"layout": layout, "tensors": names})

    if sample.origin.evidence.problem.size <= SMALL_ENTRIES:
        if sample.loose:
            yield replay(sample)
            return
        glimpse = sample.part(slice(1))
    else:
        glimpse, sample = _first_entries(sample.part(slice(1)), GLIMPSE_ENTRIES), _first_entries(sample, MOST_ENTRIES)
    # One or two values, such as zeros, are found wherever one looks: the move must mend more than those.
    if match(replay(glimpse)) and len(np.unique((whole := replay(sample)).sample.seen[sample.shares > 1])) > 2:
        yield whole


def _first_entries(sample: Sample, count: int) -> Sample:
    """From where the first row starts to keep entries."""
    if len(sample.columns) <= count:
        return sample
    start = min(int(sample.kept[0].argmax()), len(sample.columns) - count)
    return replace(sample.part(slice(None), slice(start, start + count)), open_ended=True)


def unwritten_rows(sample: Sample) -> Replays:
    """The second sign is a sharp boundary, with nothing else to tell the rows on either side apart."""
    problem, failure = sample.origin.evidence.problem, sample.origin.evidence.failure
    first = failure.first_failing_row
    start = int(np.ravel_multi_index(first, problem.row_shape))
    if not (start and sample.telling[~sample.failing].any()) or traits.shared_by_failing(sample):
        return
    later_rows = math.prod(problem.row_shape) - start
    after = np.ravel_multi_index(tuple(sample.firsts.T), problem.row_shape) - start
    ends = {f"from row {list(first)} on, it holds": after}
    for axis in (one for one in failure.where if one.axis not in problem.axes and one.ranges[0][0] > 0):
        if axis.ranges == ((first[axis.axis], axis.length - 1),):
            where = f"from {first[axis.axis]} on along axis {axis.axis}, it holds"
            ends[where] = np.where(sample.firsts[:, axis.axis] < first[axis.axis], -1, 1)
    for where, after in ends.items():
        for replay in (*_one_value(sample, after[:, None]), *_junk(sample, after)):
            parameters = {"first_row": list(first), "rows": min(failure.failing_row_count, later_rows)}
            yield replay._replace(summary=f"{where} {replay.summary}", parameters=parameters)


def _one_value(sample: Sample, after: Array) -> Replays:
    """`after` counts each row from the first failing one, in the middle of which writing may have stopped."""
    rows, after = sample.part(after[:, 0] >= 0), after[after[:, 0] >= 0]
    if not len(after):
        return
    fill = rows.seen[after.argmax(), -1]
    filled = (rows.seen == fill) | (np.isnan(rows.seen) & np.isnan(fill))
    unwritten = (after > 0) | np.logical_and.accumulate(filled[:, ::-1], 1)[:, ::-1]
    if unwritten.all(1).any() and np.count_nonzero(unwritten & (rows.shares > 1)) > 1:
        expected = np.where(unwritten, fill, rows.right)
        allowed = np.where(unwritten, rows.floor, rows.rounding_of(np.abs(expected) + np.abs(rows.peak)))
        yield Replay(rows, f"only {'NaN' if np.isnan(fill) else f'{fill:g}'}", expected=expected, allowed=allowed)


def _junk(sample: Sample, after: Array) -> Replays:
    rows = sample.part(sample.failing)
    if np.array_equal(after >= 0, sample.failing) and (~sample.failing & ~sample.empty[:, 0]).any() and _is_junk(rows):
        summary = "values that have nothing to do with the input"
        yield Replay(rows, summary, proof=Proof.PATTERN, is_recognised=True)


def _is_junk(rows: Sample) -> bool:
    """Nearly every entry fails, and most by more than any right value's size."""
    largest = np.abs(np.where(np.isfinite(rows.right), rows.right, 0.0)).max()
    far = ~(np.abs(rows.seen - rows.right) <= largest)
    return bool(rows.seen.size >= 8 and (rows.shares > 1).mean() > 0.95 and far.mean() > 0.6)
