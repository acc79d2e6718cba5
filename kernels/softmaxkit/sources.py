"""Sources and sinks: tensors that are read or written a region at a time, wherever they live."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from softmaxkit.addresses import address_of
from softmaxkit.dtypes import Array, DType

Shape = tuple[int, ...]
Region = tuple[slice, ...]  # one slice per axis, each with a start and a stop
_BYTE = np.dtype(np.uint8)


class Tensor(Protocol):
    """A description of stored elements. Strides are in bytes, and say which regions are cheap."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def strides(self) -> Shape: ...


class Source(Tensor, Protocol):
    def read(self, region: Region) -> Array:
        """The region's elements, in the source's own axis order. Callers must not change them."""


class Sink(Tensor, Protocol):
    def write(self, region: Region, values: Array) -> None:
        """Store the region. Called from several threads, with regions that don't overlap."""


class InMemory:
    """An array as a source and a sink."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides

    def read(self, region: Region) -> Array:
        return self.array[region] if region else self.array

    def write(self, region: Region, values: Array) -> None:
        self.array[region] = values


class Reshaped:
    """A source with axes of length 1 added or removed."""

    def __init__(self, source: Source, shape: Shape) -> None:
        self.source, self.shape, self.dtype = source, shape, source.dtype
        own = (axis for axis, length in enumerate(shape) if length != 1)
        self._axes = [None if length == 1 else next(own) for length in source.shape]
        strides = dict(zip(self._axes, source.strides, strict=True))
        self.strides = tuple(strides.get(axis, 0) for axis in range(len(shape)))

    def read(self, region: Region) -> Array:
        inner = tuple(slice(0, 1) if axis is None else region[axis] for axis in self._axes)
        return self.source.read(inner).reshape(shape_of(region))


class Mapped:
    """A source whose elements pass through a function that keeps their shape and order."""

    def __init__(self, source: Source, dtype: DType, function: Callable[[Array], Array]) -> None:
        self.source, self.function = source, function
        self.shape, self.dtype = source.shape, dtype
        self.strides = compact_strides(source.shape, dtype.itemsize, memory_order(source))

    def read(self, region: Region) -> Array:
        return self.function(self.source.read(region))


def reshaped(source: Source, shape: Shape) -> Source:
    return source if source.shape == shape else Reshaped(source, shape)


def everything(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)


def shape_of(region: Region) -> Shape:
    return tuple(part.stop - part.start for part in region)


def origin_of(region: Region) -> Shape:
    return tuple(part.start for part in region)


def broadcast_region(region: Region, shape: Shape) -> Region:
    """The part of a broadcast tensor of `shape` that lies under `region`."""
    return tuple(slice(0, 1) if length == 1 else part for part, length in zip(region, shape, strict=True))


def read_under(source: Source, region: Region) -> Array:
    return source.read(broadcast_region(region, source.shape))


def size_in_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def memory_order(tensor: Tensor) -> Shape:
    """Axes from the slowest in memory to the fastest. Those that never move come first."""
    moves = [abs(stride) * (length > 1) for stride, length in zip(tensor.strides, tensor.shape, strict=True)]
    return tuple(sorted(range(len(moves)), key=lambda axis: -(moves[axis] or math.inf)))


def compact_strides(shape: Shape, itemsize: int, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, with axes in `order` (default: C order)."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def allocate(shape: Shape, dtype: DType, order: Sequence[int]) -> Array:
    """An uninitialised array with its axes in `order` in memory."""
    return np.ndarray(shape, dtype, strides=compact_strides(shape, dtype.itemsize, order))


def aligned(shape: Shape, dtype: DType, values: Array | float | None = 0) -> Array:
    """A C-ordered array that starts on a cache line, as engines' own allocators place them. None leaves it unset."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, _BYTE)
    array: Array = np.ndarray(shape, dtype, memory, -address_of(memory) % 64)
    if values is not None:
        array[...] = values
    return array
