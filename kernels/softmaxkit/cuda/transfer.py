"""Copies NumPy arrays to the device and back."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from softmaxkit import dtypes
from softmaxkit.cuda.device import Tensor
from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError
from softmaxkit.problem import Arrays, Operand, Problem
from softmaxkit.sources import memory_order

# ml_dtypes and NumPy name their types as PyTorch does.
TORCH_DTYPES: dict[str, Any] = {name: getattr(torch, dtype.name) for name, dtype in dtypes.BY_NAME.items()}


def on_device(problem: Problem) -> Problem:
    """The problem as its copies lie: without gaps, in native byte order, and still broadcast."""
    operands = {name: _copied(operand) for name, operand in problem.operands.items()}
    operands["out"] = Operand.compact(problem.shape, dtypes.in_native_order(problem.out_dtype), problem.order)
    return replace(problem, operands=operands, parent=problem.parent or problem)


def send(problem: Problem, arrays: Arrays, where: Any) -> dict[str, Tensor]:
    """Flat copies of a host problem's inputs, and room for its result, as `on_device` describes them."""
    inputs = {name: operand for name, operand in problem.operands.items() if name != "out"}
    tensors = {name: to_device(_stored(arrays[name], operand), where) for name, operand in inputs.items()}
    dtype = TORCH_DTYPES[dtypes.name_of(problem.out_dtype)]
    return tensors | {"out": torch.empty(problem.size, dtype=dtype, device=where)}


def fetch(problem: Problem, result: Tensor, out: Array) -> None:
    """Waits for the flat `result`, and copies it to `out`."""
    target = out.reshape(problem.shape).transpose(problem.order)
    if target.flags.c_contiguous and target.dtype.isnative:
        _as_bytes(target).copy_(result.view(torch.uint8))
    else:
        target[...] = to_host(result).reshape(target.shape)


def to_device(array: Array, where: Any) -> Tensor:
    """A flat copy, in C order."""
    # PyTorch warns of memory that is read-only, though it would only read it.
    plain = np.require(array, dtypes.in_native_order(array.dtype), ["C", "A", "W"])
    return _as_bytes(plain).to(where, copy=True).view(TORCH_DTYPES[dtypes.name_of(array.dtype)])


def to_host(tensor: Tensor) -> Array:
    array: Array = tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy()
    return array.view(numpy_dtype(tensor.dtype)).reshape(tuple(tensor.shape))


def numpy_dtype(dtype: Any) -> dtypes.DType:
    name = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(name)
    except TypeError:
        raise InputError(f"tensors of {name} are not supported") from None


def _as_bytes(array: Array) -> Tensor:
    """PyTorch takes no bf16 or fp8 from NumPy."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


def _copied(operand: Operand) -> Operand:
    shape = tuple(length if stride else 1 for length, stride in zip(operand.shape, operand.strides, strict=True))
    compact = Operand.compact(shape, dtypes.in_native_order(operand.dtype), memory_order(operand))
    return compact._replace(shape=operand.shape)


def _stored(array: Array, operand: Operand) -> Array:
    """Each stored value once, with the slowest axis first."""
    once = array.reshape(operand.shape)[tuple(slice(None if stride else 1) for stride in operand.strides)]
    return once.transpose(memory_order(operand))
