"""PyTorch's tensors as NumPy arrays and back, in the same memory."""

import warnings
from typing import Any, cast

import numpy as np
import torch

from softmaxkit import dtypes
from softmaxkit.dtypes import Array, DType
from softmaxkit.errors import InputError

Tensor = Any  # a torch.Tensor

# ml_dtypes and NumPy name their types as PyTorch does.
TORCH_DTYPES: dict[DType, Any] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.BY_NAME.values()}
NUMPY_DTYPES: dict[Any, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
# PyTorch exchanges bf16 and fp8 with NumPy only as integers of their size.
_CARRIERS: dict[DType, DType] = {
    dtype: np.dtype(f"i{dtype.itemsize}") for name, dtype in dtypes.FLOATS.items() if name not in ("f16", "f32", "f64")
}
_DIRECT = {theirs for ours, theirs in TORCH_DTYPES.items() if ours not in _CARRIERS}


def numpy_dtype(name: str, tensor: Tensor) -> DType:
    if tensor.dtype not in NUMPY_DTYPES:
        raise InputError(f"{name} holds {tensor.dtype}, which is not supported", operand=name)
    return NUMPY_DTYPES[tensor.dtype]


def to_numpy(name: str, tensor: Tensor) -> Array:
    """A tensor on another device is copied, and so is one whose negation PyTorch has put off."""
    try:
        if tensor.dtype in _DIRECT:
            array: Array = tensor.numpy(force=True)
            return array
        dtype = numpy_dtype(name, tensor)
        plain = tensor.resolve_neg() if tensor.is_neg() else tensor
        array = plain.view(TORCH_DTYPES[_CARRIERS[dtype]]).numpy(force=True)
    except (RuntimeError, TypeError) as error:  # sparse, nested, meta and traced tensors
        raise InputError(f"{name} is no dense tensor with values: {error}", operand=name) from error
    return cast(Array, array.view(dtype))


def from_numpy(array: Array, like: Tensor = None) -> Tensor:
    """On the device of `like`. Without that, the array may be read-only."""
    if like is None and not array.flags.writeable:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return _shared(array)
    return _shared(array) if like is None or like.is_cpu else _shared(array).to(like.device)


def _shared(array: Array) -> Tensor:
    if array.dtype not in _CARRIERS:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_CARRIERS[array.dtype])).view(TORCH_DTYPES[array.dtype])


def copied_to(where: Any, array: Array) -> Tensor:
    """In C order, from any byte order, strides and alignment."""
    plain = np.require(array, dtypes.in_native_order(array.dtype), ["C", "A"])
    return from_numpy(plain.reshape(-1)).to(where, copy=True).view(array.shape)


def require_writable(tensor: Tensor) -> None:
    """Also tells autograd that the values change, in case it has saved them."""
    if tensor.is_neg() or (tensor.requires_grad and torch.is_grad_enabled()):
        raise InputError("out must be a plain tensor that doesn't require a gradient", operand="out")
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
