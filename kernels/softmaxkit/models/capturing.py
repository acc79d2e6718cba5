"""Records the softmax and SDPA calls of PyTorch code, without changing it."""

import os
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch.nn import functional

from softmaxkit.errors import InputError
from softmaxkit.models.calls import ATTENTION
from softmaxkit.models.pairing import FORMAT, INPUTS

KINDS = {
    getattr(owner, name): name.replace("_", "-")
    for owner in (torch, torch.Tensor, torch.special, functional)
    for name in ("softmax", "log_softmax")
}
SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


class Capture(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`calls` holds each one's kind and tensors, in order. They are copies, on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, dict[str, Any]]] = []

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.multi_head_attention_forward:  # its own calls would otherwise go unseen
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        result = function(*args, **kwargs)
        if function in KINDS:
            given = dict(zip(("input", "dim"), args, strict=False)) | kwargs
            axis = given.get("dim", given.get("axis"))
            axis = int(result.ndim not in (0, 1, 3)) if axis is None else axis  # PyTorch's own choice
            self._add(KINDS[function], x=given["input"], observed=result, axis=axis)
        elif function is functional.scaled_dot_product_attention:
            given = dict(zip(SDPA_ARGUMENTS, args, strict=False)) | kwargs
            q, k, v, addend, _, causal, scale = map(given.get, SDPA_ARGUMENTS)
            self._add(ATTENTION, q=q, k=k, v=v, observed=result, addend=addend, causal=causal, scale=scale)
        return result

    def save(self, path: str | os.PathLike[str], **inputs: Any) -> None:
        """As safetensors, for `audit --against`. `inputs` are the model's, under the export's names for them."""
        if not self.calls:
            raise InputError("no softmax or SDPA was called inside the `with` block")
        tensors = {f"{INPUTS}.{name}": _copied(value) for name, value in inputs.items()}
        for number, (kind, own) in enumerate(self.calls):
            tensors |= {f"{number}.{kind}.{name}": tensor for name, tensor in own.items()}
        safetensors.torch.save_file(tensors, path, {"format": FORMAT})

    def _add(self, kind: str, **values: Any) -> None:
        self.calls.append((kind, {name: _copied(value) for name, value in values.items() if value is not None}))


def _copied(value: Any) -> Any:
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return tensor.detach().to("cpu", copy=True).contiguous()
