"""Memory for results, which is used again once a result has been freed.

The C library hands a freed block of this size back to the system, and the next call then faults each page in again.
Between two matrix products, that took longer than the softmax itself.
"""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from softmaxkit.dtypes import Array, DType
from softmaxkit.sources import Shape, aligned

MOST_BYTES = 32 << 20  # Larger results get huge pages, of which there are few to fault in.
LEAST_BYTES = 128 << 10  # glibc's threshold for mapping a block by itself, and for trimming its heap.

_BYTE = np.dtype(np.uint8)
# A loop frees its last result only when it has the next, so it needs two blocks. A deque's operations are atomic.
_spare: deque[Array] = deque(maxlen=2)
# Results in a block of over twice their size. There are only two, so that keeping many results wastes little.
_oversized: weakref.WeakSet[_Lease] = weakref.WeakSet()


class _Lease:
    """The base of a result and of all its views. It gives the block back when the last of them is freed."""

    __slots__ = ("__weakref__", "block", "spare")

    def __init__(self, block: Array) -> None:
        self.block, self.spare = block, _spare

    def __buffer__(self, flags: int) -> memoryview:
        return self.block.data

    def __del__(self) -> None:
        self.spare.append(self.block)


def allocate(shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
    """Return an uninitialised array without gaps, in C order unless `strides` say otherwise."""
    size = math.prod(shape) * dtype.itemsize
    if size < LEAST_BYTES:
        return np.ndarray(shape, dtype, None, 0, strides)
    if size > MOST_BYTES:
        return np.ndarray(shape, dtype, aligned((size,), _BYTE, None), 0, strides)
    return np.ndarray(shape, dtype, _lease(size), 0, strides)


def _lease(size: int) -> _Lease:
    """Prefer the block that was freed last, even a much larger one: it is the likeliest to be in the cache.

    With a block for each size instead, series of changing shapes took 1.2 to 1.4 times as long.
    """
    with suppress(IndexError):
        block = _spare.pop()
        if size <= len(block) <= 2 * size:
            return _Lease(block)
        if size <= len(block) and len(_oversized) < 2:
            _oversized.add(lease := _Lease(block))
            return lease
    return _Lease(aligned((1 << (size - 1).bit_length(),), _BYTE, None))
