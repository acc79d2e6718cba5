"""Where a call's tensors lie, and the few things that the call path must do to them there."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from softmaxkit import arrays, masks, recycling
from softmaxkit.dtypes import BOOL, Array, DType
from softmaxkit.errors import InputError
from softmaxkit.layouts import Blocking
from softmaxkit.operands import OPERANDS
from softmaxkit.sources import InMemory, Shape, Tensor, everything


class Memory(Protocol):
    def accept(self, name: str, value: Any) -> Any:
        """The user's operand, or `out`, as a tensor here. A mask becomes bool."""

    def describe(self, tensor: Any) -> Tensor: ...

    def allocate(self, shape: Shape, dtype: DType, strides: Shape) -> Any: ...

    def blocked(self, tensor: Any, blocking: Blocking) -> Any:
        """A tensor on logical axes, copied to the stored ones."""

    def apart_from(self, out: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """A copy, with the same strides, of each input that `out` overlaps other than entry for entry."""


class Host:
    """NumPy arrays, which may be views of a framework's tensors."""

    def accept(self, name: str, value: Any) -> Array:
        if name == "out":
            return _writable(value)
        array = arrays.to_numpy(name, value)
        return masks.kept_array(array) if array.dtype != BOOL and OPERANDS[name].holds == "mask" else array

    def describe(self, tensor: Array) -> Tensor:
        return tensor

    def allocate(self, shape: Shape, dtype: DType, strides: Shape) -> Array:
        return recycling.allocate(shape, dtype, strides)

    def blocked(self, tensor: Array, blocking: Blocking) -> Array:
        source = blocking.stored(InMemory(tensor))
        return source.read(everything(source.shape))

    def apart_from(self, out: Array, tensors: Mapping[str, Array]) -> dict[str, Array]:
        copies = {}
        for name, array in tensors.items():
            if array is not out and np.may_share_memory(array, out) and _layout(array) != _layout(out):
                low, high = np.lib.array_utils.byte_bounds(array)
                memory = np.empty(high - low, np.uint8)
                copies[name] = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)
                copies[name][...] = array
        return copies


def _writable(out: Any) -> Array:
    if type(out) is not np.ndarray and arrays.is_torch(out) and out.is_cpu:
        arrays.framework_of(type(out)).require_writable(out)
    elif not (isinstance(out, np.ndarray) and out.flags.writeable):
        raise InputError("out must be a writable NumPy array, or a PyTorch tensor on the input's device")
    return arrays.to_numpy("out", out)


def _layout(array: Array) -> tuple[object, ...]:
    return array.ctypes.data, array.shape, array.strides, array.itemsize


HOST = Host()
