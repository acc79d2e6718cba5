"""Brings the tensors of a comparison onto logical axes, and says which rows take part."""

import threading
from collections.abc import Mapping

import numpy as np

from softmaxkit import masks, placement
from softmaxkit.binding import Geometry
from softmaxkit.dtypes import Array
from softmaxkit.operands import OPERANDS
from softmaxkit.sources import Region, Shape, Source, read_under, reshaped, shape_of


class Remembering:
    """A source that each thread can ask for the same region twice, at the price of one read."""

    def __init__(self, source: Source) -> None:
        self.source, self.shape, self.dtype, self.strides = source, source.shape, source.dtype, source.strides
        self._last: dict[int, tuple[Region, Array]] = {}

    def read(self, region: Region) -> Array:
        thread = threading.get_ident()
        last = self._last.get(thread)
        if last is None or last[0] != region:
            last = self._last[thread] = region, self.source.read(region)
        return last[1]


class Rearranged:
    """A source with its axes in another order."""

    def __init__(self, source: Source, order: Shape) -> None:
        self.source, self.order, self.dtype = source, order, source.dtype
        self.shape = tuple(source.shape[axis] for axis in order)
        self.strides = tuple(source.strides[axis] for axis in order)

    def read(self, region: Region) -> Array:
        own = tuple(region[self.order.index(axis)] for axis in range(len(region)))
        return self.source.read(own).transpose(self.order)


class Part:
    """A region of a source."""

    def __init__(self, source: Source, region: Region) -> None:
        self.source, self.region, self.dtype, self.strides = source, region, source.dtype, source.strides
        self.shape = shape_of(region)

    def read(self, region: Region) -> Array:
        pairs = zip(self.region, region, strict=True)
        return self.source.read(tuple(slice(own.start + part.start, own.start + part.stop) for own, part in pairs))


class _Broadcast:
    def __init__(self, source: Source, shape: Shape) -> None:
        self.source, self.shape, self.dtype, self.strides = source, shape, source.dtype, source.strides

    def read(self, region: Region) -> Array:
        return np.broadcast_to(read_under(self.source, region), shape_of(region))


def logical(geometry: Geometry, source: Source) -> Source:
    """A tensor with a value for each stored entry, or for each row, without its layout."""
    assert geometry.blocking
    if 1 in geometry.reduced and source.shape[-1] == 1:  # the channels are gone, and the layout with them
        rows = tuple(1 if axis in geometry.reduced else length for axis, length in enumerate(geometry.logical))
        return reshaped(source, rows)
    return geometry.blocking.logical(source)


def unblocked(geometry: Geometry, inputs: Mapping[str, Source]) -> dict[str, Source]:
    """A problem's inputs without their layout. Those that broadcast from a lower rank are on logical axes already."""
    sources = dict(inputs)
    for name, source in inputs.items():
        if not OPERANDS[name].broadcasts:
            sources[name] = logical(geometry, geometry.place(OPERANDS[name], source))
        elif len(source.shape) == len(geometry.stored):
            sources[name] = logical(geometry, _Broadcast(source, geometry.stored))
    return sources


def counted_rows(rows: Source, shape: Shape, axes: Shape) -> Source:
    """A mask of rows as booleans on the tensor's axes."""
    laid = reshaped(rows, placement.per_row("rows", rows.shape, shape, axes))
    return masks.as_keep(laid, masks.kind_of(rows), operand="rows")


def transposing(shape: Shape, wanted: Shape) -> Shape | None:
    """An order of the axes of `shape` that makes it `wanted`. Axes of equal length keep their order."""
    if sorted(shape) != sorted(wanted):
        return None
    free = {length: iter([axis for axis, own in enumerate(shape) if own == length]) for length in shape}
    return tuple(next(free[length]) for length in wanted)
