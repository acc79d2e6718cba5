"""Memory for results, which is used again once a result has been freed.

The C library hands a freed block of this size back to the system, and the next call then faults each page in again.
Between two matrix products, that took longer than the softmax itself.
"""

import math

import numpy as np

from softmaxkit.dtypes import Array, DType
from softmaxkit.sources import Shape, aligned

# One block of each power of two is kept, up to this size, so less than twice this stays in use.
MOST_BYTES = 32 << 20
LEAST_BYTES = 128 << 10  # glibc's threshold for mapping a block by itself, and for trimming its heap.

_BYTE = np.dtype(np.uint8)
_spare: dict[int, Array] = {}  # By size. A single operation on a dict is atomic, so this needs no lock.


class _Lease:
    """The base of a result and of all its views. It gives the block back when the last of them is freed."""

    __slots__ = ("block", "spare")

    def __init__(self, block: Array) -> None:
        self.block, self.spare = block, _spare

    def __buffer__(self, flags: int) -> memoryview:
        return self.block.data

    def __del__(self) -> None:
        self.spare[len(self.block)] = self.block


def allocate(shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
    """Return an uninitialised array without gaps, in C order unless `strides` say otherwise."""
    size = math.prod(shape) * dtype.itemsize
    if size < LEAST_BYTES:
        return np.ndarray(shape, dtype, None, 0, strides)
    if size > MOST_BYTES:
        return np.ndarray(shape, dtype, aligned((size,), _BYTE, None), 0, strides)
    size = 1 << (size - 1).bit_length()
    block = _spare.pop(size, None)
    return np.ndarray(shape, dtype, _Lease(aligned((size,), _BYTE, None) if block is None else block), 0, strides)
