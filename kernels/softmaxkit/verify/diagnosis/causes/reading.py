"""Reads scattered entries of a source, in bounded memory and with few reads."""

import math

import numpy as np

from softmaxkit import dtypes, tiles
from softmaxkit.dtypes import Array
from softmaxkit.sources import InMemory, Region, Shape, Source, everything, memory_order, shape_of

Indices = tuple[Array, ...]  # one array for each axis; they broadcast together

PAGE_BYTES = 4096  # a read of one entry costs as much as a read of this many bytes
SMALL_ENTRIES = 1 << 18  # a tensor of this size is read whole
MOST_BOX_ENTRIES = 1 << 20


def gather(source: Source, indices: Indices) -> Array:
    """The entries at `indices`. The source may be broadcast."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    own = [index * (length > 1) for index, length in zip(indices, source.shape, strict=True)]
    if isinstance(source, InMemory) or math.prod(source.shape) <= SMALL_ENTRIES:
        values = source.read(everything(source.shape))[tuple(own)]
    else:
        values = _from_boxes(source, [np.broadcast_to(index, shape).ravel() for index in own]).reshape(shape)
    return np.asarray(values, dtypes.in_native_order(values.dtype))


def bytes_per_entry(source: Source, axes: Shape) -> int:
    """What it costs to read an entry of a row along `axes`."""
    strides = [abs(source.strides[axis]) for axis in axes if source.shape[axis] > 1]
    return min(PAGE_BYTES, *strides) if strides else 0


def _from_boxes(source: Source, indices: list[Array]) -> Array:
    """Halves the box around the entries until it is worth reading whole."""
    box = tuple(slice(int(index.min()), int(index.max()) + 1) for index in indices)
    region, count = _without_short_gaps(source, box), len(indices[0])
    size, order = math.prod(shape_of(region)), memory_order(source)
    reads = size // tiles.run_length(shape_of(region), source.shape, order)
    if size <= min(MOST_BOX_ENTRIES, count * PAGE_BYTES) and reads <= 16 * count:
        within = tuple(index - part.start for index, part in zip(indices, region, strict=True))
        return np.asarray(source.read(region)[within])
    axis = next(axis for axis in order if box[axis].stop - box[axis].start > 1)
    lower = indices[axis] < (box[axis].start + box[axis].stop) // 2
    values = np.empty(count, source.dtype)
    for half in (lower, ~lower):
        values[half] = _from_boxes(source, [index[half] for index in indices])
    return values


def _without_short_gaps(source: Source, box: Region) -> Region:
    """Widens the box over the fastest axes, as far as they fit in a page together."""
    region, size = list(box), source.dtype.itemsize
    for axis in reversed(memory_order(source)):
        size *= source.shape[axis]
        if size > PAGE_BYTES:
            break
        region[axis] = slice(0, source.shape[axis])
    return tuple(region)
