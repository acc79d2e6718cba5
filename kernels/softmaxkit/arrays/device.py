"""PyTorch tensors that stay on their GPU. No data visits the host."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from softmaxkit import dtypes, masks
from softmaxkit.arrays import pytorch
from softmaxkit.arrays.memory import HOST
from softmaxkit.arrays.pytorch import Tensor
from softmaxkit.dtypes import DType
from softmaxkit.errors import InputError
from softmaxkit.layouts import Blocking
from softmaxkit.operands import OPERANDS
from softmaxkit.problem import Strided
from softmaxkit.sources import InMemory, Shape, everything


class Device(NamedTuple):
    """A `Memory`. Operands that lie elsewhere are copied here."""

    where: Any

    def accept(self, name: str, value: Any) -> Tensor:
        is_tensor = isinstance(value, torch.Tensor)
        if name == "out":
            if not (is_tensor and value.device == self.where):
                raise InputError(f"out must be a tensor on the input's device, {self.where}")
            pytorch.require_writable(value)
            return value
        if not is_tensor:
            array = HOST.accept(name, value)
            if dtypes.name_of(array.dtype) not in dtypes.BY_NAME:
                raise InputError(f"{name} holds {array.dtype}, which is not a number type", operand=name)
            return pytorch.copied_to(self.where, array)
        tensor = value.to(self.where).resolve_neg()  # kernels read the memory, which lacks a sign that was put off
        return _as_keep(tensor) if tensor.dtype != torch.bool and OPERANDS[name].holds == "mask" else tensor

    def describe(self, tensor: Tensor) -> Strided:
        dtype = pytorch.numpy_dtype("a tensor", tensor)
        return Strided(tuple(tensor.shape), dtype, tuple(stride * dtype.itemsize for stride in tensor.stride()))

    def allocate(self, shape: Shape, dtype: DType, strides: Shape) -> Tensor:
        steps = [stride // dtype.itemsize or 1 for stride in strides]
        return torch.empty_strided(shape, steps, dtype=pytorch.TORCH_DTYPES[dtype], device=self.where)

    def blocked(self, tensor: Tensor, blocking: Blocking) -> Tensor:
        batch, channels, *spatial = tensor.shape
        padded = tensor.new_zeros(batch, -(-channels // blocking.lanes) * blocking.lanes, *spatial)
        padded[:, :channels] = tensor
        return padded.unflatten(1, (-1, blocking.lanes)).movedim((1, 2), (blocking.block_axis, -1)).contiguous()

    def apart_from(self, out: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        start, end, copies = out.data_ptr(), out.data_ptr() + _reach(out) * out.itemsize, {}
        for name, tensor in tensors.items():
            if tensor is out or not tensor.numel() or _layout(tensor) == _layout(out):
                continue
            if tensor.data_ptr() < end and start < tensor.data_ptr() + _reach(tensor) * tensor.itemsize:
                memory = tensor.detach().as_strided((_reach(tensor),), (1,)).clone()
                copies[name] = memory.as_strided(tensor.shape, tensor.stride())
        return copies


def _as_keep(mask: Tensor) -> Tensor:
    """Waits for the device, to fetch the few values that show the mask's kind or that it has none."""
    stored = mask.detach()[tuple(slice(None if stride else 1) for stride in mask.stride())]
    values = stored.reshape(-1).to(torch.float32 if stored.itemsize < 8 else torch.float64)
    nonzero = values != 0
    telling = torch.stack([nonzero, nonzero & (values != 1), nonzero & ~(values <= masks.HIGHEST_FILL)])
    firsts = telling.to(torch.uint8).argmax(1) if len(values) else slice(0)
    sample = InMemory(pytorch.to_numpy("mask", values[firsts]).astype(pytorch.numpy_dtype("mask", mask)))
    kind = masks.kind_of(sample)
    masks.as_keep(sample, kind).read(everything(sample.shape))
    return (nonzero if kind == "keep" else ~nonzero).view(stored.shape).expand(mask.shape)


def _reach(tensor: Tensor) -> int:
    """Elements from its first to its last."""
    return 1 + sum(stride * (length - 1) for stride, length in zip(tensor.stride(), tensor.shape, strict=True))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize
