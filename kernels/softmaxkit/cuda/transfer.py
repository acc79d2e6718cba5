"""Copies NumPy arrays to the device and back."""

import math
from dataclasses import replace
from typing import Any

import torch

from softmaxkit import dtypes
from softmaxkit.arrays import pytorch
from softmaxkit.cuda.device import Tensor
from softmaxkit.dtypes import Array
from softmaxkit.problem import Arrays, Problem, Strided
from softmaxkit.sources import memory_order


def on_device(problem: Problem) -> Problem:
    """The problem as its copies lie: without gaps, in native byte order, and still broadcast."""
    operands = {name: _copied(operand) for name, operand in problem.operands.items()}
    operands["out"] = Strided.compact(
        problem.operands["out"].shape, dtypes.in_native_order(problem.out_dtype), problem.order
    )
    return replace(problem, operands=operands, parent=problem.parent or problem)


def send(problem: Problem, arrays: Arrays, where: Any) -> dict[str, Tensor]:
    """Copies of a host problem's inputs, and room for its result, as `on_device` describes them."""
    inputs = {name: operand for name, operand in problem.operands.items() if name != "out"}
    tensors = {name: pytorch.copied_to(where, _stored(arrays[name], operand)) for name, operand in inputs.items()}
    dtype = pytorch.TORCH_DTYPES[dtypes.in_native_order(problem.out_dtype)]
    return tensors | {"out": torch.empty(math.prod(problem.operands["out"].shape), dtype=dtype, device=where)}


def fetch(problem: Problem, result: Tensor, out: Array) -> None:
    """Waits for the flat `result`, and copies it to `out`."""
    target = out.reshape(problem.operands["out"].shape).transpose(problem.order)
    if target.flags.c_contiguous and target.flags.aligned and target.dtype.isnative:
        pytorch.from_numpy(target.reshape(-1)).copy_(result)
    else:
        target[...] = pytorch.to_numpy("out", result).reshape(target.shape)


def _copied(operand: Strided) -> Strided:
    shape = tuple(length if stride else 1 for length, stride in zip(operand.shape, operand.strides, strict=True))
    compact = Strided.compact(shape, dtypes.in_native_order(operand.dtype), memory_order(operand))
    return compact._replace(shape=operand.shape)


def _stored(array: Array, operand: Strided) -> Array:
    """Each stored value once, with the slowest axis first."""
    once = array.reshape(operand.shape)[tuple(slice(None if stride else 1) for stride in operand.strides)]
    return once.transpose(memory_order(operand))
