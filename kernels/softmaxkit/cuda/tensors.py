"""Python calls on PyTorch tensors that are on the device already. No data visits the host."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch

from softmaxkit import calls, dtypes, masks
from softmaxkit.cuda import device, transfer
from softmaxkit.cuda.device import Tensor
from softmaxkit.cuda.launch import Launcher
from softmaxkit.errors import BackendError, InputError
from softmaxkit.layouts import Blocking
from softmaxkit.options import Op
from softmaxkit.problem import Operand
from softmaxkit.sources import InMemory, Shape, Source, everything


class _Prepared(NamedTuple):
    launcher: Launcher | None  # a zero-size result is already whole
    out_strides: Shape
    out_dtype: Any
    blocked: dict[str, tuple[Shape, Blocking]]  # operands that come on the logical axes of a blocked layout


_prepared: dict[object, _Prepared] = {}


def call(op: Op, x: Tensor, dy: Any, axis: Any, keywords: Mapping[str, Any]) -> Tensor:
    """Like `calls.call`. Other operands may be host arrays, which are copied to x's device."""
    tensors = {"x": x}
    key: list[object] = [op, *calls.key_of(axis)]
    for name, value in (("dy", dy), *keywords.items()):
        if (name == "dy" or name in calls.TENSORS) and value is not None:
            tensors[name] = _as_operand(name, value, x.device)
        else:
            key += name, *calls.key_of(value)
    out = calls.take_out(tensors, keywords)
    for name, tensor in tensors.items():
        key += name, tensor.shape, tensor.stride(), tensor.dtype
    try:
        prepared = _prepared[tuple(key)]
    except (KeyError, TypeError):
        prepared = _prepare(op, axis, tensors, keywords)
        calls.remember(_prepared, tuple(key), prepared)
    if out is None:
        tensors["out"] = out = x.new_empty_strided(x.shape, prepared.out_strides, dtype=prepared.out_dtype)
    else:
        _detach_from(out, tensors)
        torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old values
    for name, (shape, blocking) in prepared.blocked.items():
        tensors[name] = _blocked(tensors[name].reshape(shape), blocking)
    if prepared.launcher:
        prepared.launcher(tensors)
    return out


def _prepare(op: Op, axis: Any, tensors: Mapping[str, Tensor], keywords: Mapping[str, Any]) -> _Prepared:
    if keywords.get("backend", "cuda") != "cuda":
        raise BackendError(f"backend {keywords['backend']} can't read a tensor on a GPU: pass backend='cuda'")
    device.current()
    if isinstance(wanted := keywords.get("out_dtype"), torch.dtype):
        keywords = {**keywords, "out_dtype": transfer.numpy_dtype(wanted)}
    described = {name: _describe(tensor) for name, tensor in tensors.items()}
    out = described.pop("out", None)
    # Binding reads no values, so descriptions serve as sources.
    problem, sources = calls.validate(op, axis, cast(dict[str, Source], described), out, keywords)
    placed: dict[str, Any] = sources
    blocked = {name: (one.source.shape, one.blocking) for name, one in placed.items() if hasattr(one, "blocking")}
    _, dtype, strides = problem.operands["out"]
    return _Prepared(
        Launcher(problem) if problem.size else None,
        tuple(stride // dtype.itemsize or 1 for stride in strides[: tensors["x"].ndim]),
        transfer.TORCH_DTYPES[dtypes.name_of(dtype)],
        blocked,
    )


def _describe(tensor: Tensor) -> Operand:
    dtype = transfer.numpy_dtype(tensor.dtype)
    return Operand(tuple(tensor.shape), dtype, tuple(stride * dtype.itemsize for stride in tensor.stride()))


def _as_operand(name: str, value: Any, where: Any) -> Tensor:
    is_tensor = isinstance(value, torch.Tensor)
    if name == "out" and not (is_tensor and value.device == where):
        raise InputError(f"out must be a tensor on the input's device, {where}")
    if not is_tensor:
        array = calls.as_operand(name, value)
        if dtypes.name_of(array.dtype) not in dtypes.BY_NAME:
            raise InputError(f"{name} holds {array.dtype}, which is not a number type", operand=name)
        return transfer.to_device(array, where).view(array.shape)
    tensor = value if value.device == where else value.to(where)
    return _as_keep(tensor) if name == "mask" and tensor.dtype != torch.bool else tensor


def _as_keep(mask: Tensor) -> Tensor:
    """Waits for the device, to fetch the few values that show the mask's kind or that it has none."""
    stored = mask.detach()[tuple(slice(None if stride else 1) for stride in mask.stride())]
    values = stored.reshape(-1).to(torch.float32 if stored.itemsize < 8 else torch.float64)
    nonzero = values != 0
    telling = torch.stack([nonzero, nonzero & (values != 1), nonzero & ~(values <= masks.HIGHEST_FILL)])
    firsts = telling.to(torch.uint8).argmax(1) if len(values) else slice(0)
    sample = InMemory(transfer.to_host(values[firsts]).astype(transfer.numpy_dtype(mask.dtype)))
    kind = masks.kind_of(sample)
    masks.as_keep(sample, kind).read(everything(sample.shape))
    return (nonzero if kind == "keep" else ~nonzero).view(stored.shape).expand(mask.shape)


def _blocked(logical: Tensor, blocking: Blocking) -> Tensor:
    batch, channels, *spatial = logical.shape
    padded = logical.new_zeros(batch, -(-channels // blocking.lanes) * blocking.lanes, *spatial)
    padded[:, :channels] = logical
    return padded.unflatten(1, (-1, blocking.lanes)).movedim((1, 2), (blocking.block_axis, -1)).contiguous()


def _detach_from(out: Tensor, tensors: dict[str, Tensor]) -> None:
    """Replace each input that `out` overlaps, other than entry for entry, by a copy with the same strides."""
    start, end = out.data_ptr(), out.data_ptr() + _reach(out) * out.itemsize
    for name, tensor in tensors.items():
        if tensor is out or not tensor.numel() or _layout(tensor) == _layout(out):
            continue
        if tensor.data_ptr() < end and start < tensor.data_ptr() + _reach(tensor) * tensor.itemsize:
            memory = tensor.detach().as_strided((_reach(tensor),), (1,)).clone()
            tensors[name] = memory.as_strided(tensor.shape, tensor.stride())


def _reach(tensor: Tensor) -> int:
    """Elements from its first to its last."""
    return 1 + sum(stride * (length - 1) for stride, length in zip(tensor.stride(), tensor.shape, strict=True))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize
