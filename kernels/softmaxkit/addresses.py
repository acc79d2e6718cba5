"""Where a NumPy array keeps its address, lengths and strides. Asking NumPy takes longer than a small kernel."""

import ctypes

import numpy as np

# Byte offsets in an array object, by NumPy's C interface. Lengths and strides lie behind a pointer.
DATA_OFFSET, LENGTHS_OFFSET, STRIDES_OFFSET = (object.__basicsize__ + offset for offset in (0, 16, 24))
_word_at = ctypes.c_ssize_t.from_address


def address_of(array: object) -> int:
    return _word_at(id(array) + DATA_OFFSET).value


def _verify() -> None:
    """A pointer is followed only once the address has proved to be in its place."""
    probe = np.empty((3, 5), np.float32)

    def pair_at(offset: int) -> tuple[int, ...]:
        return tuple((ctypes.c_ssize_t * 2).from_address(_word_at(id(probe) + offset).value))

    placed = ctypes.sizeof(ctypes.c_void_p) == 8 and address_of(probe) == probe.ctypes.data
    if not (placed and pair_at(LENGTHS_OFFSET) == probe.shape and pair_at(STRIDES_OFFSET) == probe.strides):
        raise ImportError(f"NumPy {np.__version__} on this Python lays out its arrays in an unknown way")


_verify()
