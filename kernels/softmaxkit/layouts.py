"""Channel-blocked layouts: how logical N, C, H, W axes lie in a stored tensor."""

from dataclasses import dataclass

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError
from softmaxkit.options import Options
from softmaxkit.sources import Region, Shape, Source, compact_strides, reshaped, shape_of

# Channels per block, and the stored axis that counts blocks. The lanes of a block are always last.
LAYOUTS = {"nchw8c": (8, 1), "nchw16c": (16, 1), "nc4hw4": (4, 1), "c4nhw4": (4, 0)}


@dataclass(frozen=True)
class Blocking:
    lanes: int
    block_axis: int
    channels: int

    def logical_shape(self, stored: Shape) -> Shape:
        return (stored[1 - self.block_axis], self.channels, *stored[2:-1])

    def stored_shape(self, logical: Shape) -> Shape:
        return self.arrange(logical[0], -(-logical[1] // self.lanes), logical[2:], self.lanes)

    def stored_steps(self, logical: Shape) -> Shape:
        """The steps along stored axes of a count that takes `logical` steps along logical ones."""
        return self.arrange(logical[0], logical[1] * self.lanes, logical[2:], logical[1])

    def arrange(self, batch: int, blocks: int, spatial: Shape, lanes: int) -> Shape:
        return (*((batch, blocks) if self.block_axis else (blocks, batch)), *spatial, lanes)

    def stored(self, source: Source) -> Source:
        """A logical tensor, or one that broadcasts to it, on the stored axes."""
        batch, channels, *spatial = source.shape
        if channels == 1:
            return reshaped(source, self.arrange(batch, 1, tuple(spatial), 1))
        return Blocked(source, self)

    def logical(self, source: Source) -> Source:
        """A stored tensor on the logical axes, without its padding."""
        return _Unblocked(source, self)


def blocking_of(options: Options, stored: Shape) -> Blocking | None:
    if options.layout is None:
        return None
    lanes, block_axis = LAYOUTS[options.layout]
    if len(stored) < 3 or stored[-1] != lanes:
        leading = "N, blocks" if block_axis else "blocks, N"
        reason = f"{options.layout} is stored as [{leading}, ..., {lanes}], but the shape is {list(stored)}"
        raise InputError(reason, operand="x")
    most = stored[block_axis] * lanes
    if options.channels is None or not most - lanes < options.channels <= most:
        reason = f"the true channel count of shape {list(stored)} lies between {most - lanes + 1} and {most}"
        raise InputError(reason, {"channels": "C"}, operand="x")
    return Blocking(lanes, block_axis, int(options.channels))


class Blocked:
    def __init__(self, source: Source, blocking: Blocking) -> None:
        self.source, self.blocking, self.dtype = source, blocking, source.dtype
        self.shape = blocking.stored_shape(source.shape)
        self.strides = compact_strides(self.shape, self.dtype.itemsize)

    def read(self, region: Region) -> Array:
        lanes, axis = self.blocking.lanes, self.blocking.block_axis
        blocks = region[axis]
        channels = slice(blocks.start * lanes, min(blocks.stop * lanes, self.blocking.channels))
        values = self.source.read((region[1 - axis], channels, *region[2:-1]))
        padded = np.zeros((len(values), (blocks.stop - blocks.start) * lanes, *values.shape[2:]), self.dtype)
        padded[:, : values.shape[1]] = values
        split = padded.reshape(len(values), blocks.stop - blocks.start, lanes, *values.shape[2:])
        return np.ascontiguousarray(np.moveaxis(split, (1, 2), (axis, -1))[..., region[-1]])


class _Unblocked:
    def __init__(self, source: Source, blocking: Blocking) -> None:
        self.source, self.blocking, self.dtype = source, blocking, source.dtype
        self.shape = blocking.logical_shape(source.shape)
        self.strides = compact_strides(self.shape, self.dtype.itemsize)

    def read(self, region: Region) -> Array:
        lanes, axis = self.blocking.lanes, self.blocking.block_axis
        batch, channels, *spatial = region
        blocks = slice(channels.start // lanes, -(-channels.stop // lanes))
        leading = (batch, blocks) if axis else (blocks, batch)
        split = np.moveaxis(self.source.read((*leading, *spatial, slice(0, lanes))), (axis, -1), (1, 2))
        joined = np.ascontiguousarray(split).reshape(len(split), split.shape[1] * lanes, *split.shape[3:])
        return joined[:, channels.start % lanes :][:, : shape_of(region)[1]]
