"""The kernel functions as PyTorch operators, which autograd and `torch.compile` can record.

An operator takes its operands as a list of tensors, and their names and the options as the text of a Python literal.
"""

import ast
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from softmaxkit import calls, dtypes
from softmaxkit.arrays import pytorch
from softmaxkit.arrays.memory import HOST
from softmaxkit.arrays.pytorch import Tensor
from softmaxkit.binding import Geometry
from softmaxkit.errors import InputError
from softmaxkit.operands import BROADCASTING, OPERANDS
from softmaxkit.operations import Op
from softmaxkit.options import NUMBERS, OPTIONS, Options, Unstated
from softmaxkit.values import python_value

Tensors = dict[str, Tensor]


def call(op: Op, x: Tensor, dy: Any, axis: Any, keywords: Mapping[str, Any]) -> Tensor:
    """Like `calls.call`. `torch.compile` traces this function, so it only sorts the arguments."""
    out, given = keywords.get("out"), {"x": x, "dy": dy, **keywords}
    if not torch.compiler.is_compiling():
        _refuse_transforms(given)
    if out is not None and not torch.compiler.is_compiling():
        raise InputError("autograd can't record a call with out=; leave it out, or use torch.no_grad()")
    if keywords.get("flatten") and isinstance(axis, Unstated):
        Options(axis=axis, flatten=True)  # refuses it; the text below would hide that the axis wasn't named
    if learnt := [name for name in NUMBERS if isinstance(given.get(name), torch.Tensor) and given[name].requires_grad]:
        raise InputError(f"autograd doesn't flow to {learnt[0]}; apply it to x yourself")
    passed = (
        ("x", "dy", *BROADCASTING, *sorted(NUMBERS)) if torch.compiler.is_compiling() else ("x", "dy", *BROADCASTING)
    )
    names = [name for name in passed if given.get(name) is not None]
    settings = {name: value for name, value in keywords.items() if name not in (*passed, "out", "accumulate")}
    settings |= {"op": op, "axis": -1 if isinstance(axis, Unstated) else axis, "names": names}
    text = "".join([f"'{name}': {_literal(name, value)}, " for name, value in settings.items()])
    result = _run([_as_tensor(name, given[name], x) for name in names], "{" + text + "}")
    return result if out is None else out.add_(result) if keywords.get("accumulate") else out.copy_(result)


def _refuse_transforms(given: Mapping[str, Any]) -> None:
    tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
    if torch._C._are_functorch_transforms_active():
        raise InputError("torch.func's transforms and vmap aren't supported; pass the whole batch, and use backward()")
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise InputError("forward-mode derivatives aren't supported; use backward()")


def _literal(name: str, value: Any) -> str:
    if name == "out_dtype" and value is not None and not isinstance(value, str):
        value = str(value)[len("torch.") :] if isinstance(value, torch.dtype) else dtypes.output_dtype(value).name
    return repr(value if isinstance(value, str | int | float) else python_value(value))


def _as_tensor(name: str, value: Any, x: Tensor) -> Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if name in NUMBERS:
        return torch.ones((), dtype=torch.int64 if isinstance(value, int) else torch.float64) * value  # so no new graph
    if torch.compiler.is_compiling():
        return torch.as_tensor(value)
    return pytorch.copied_to(x.device, HOST.accept(name, value))


@functools.lru_cache(256)
def _parsed(text: str) -> tuple[list[str], Options, dict[str, Any]]:
    """The operands' names, the options, and the keywords of the call."""
    try:
        keywords = ast.literal_eval(text)
    except ValueError, SyntaxError:
        raise InputError(f"options must be finite numbers, names or switches, not {text}") from None
    names, options = keywords.pop("names"), Options(**{name: keywords[name] for name in keywords if name in OPTIONS})
    return names, options, {name: value for name, value in keywords.items() if name not in ("op", "axis")}


def _unpacked(operands: list[Tensor], text: str) -> tuple[Tensors, Options, dict[str, Any]]:
    names, options, keywords = _parsed(text)
    tensors = dict(zip(names, operands, strict=True))
    numbers = {name: tensors.pop(name).item() for name in NUMBERS if name in tensors}
    return tensors, replace(options, **numbers) if numbers else options, keywords | numbers


def _compute(options: Options, tensors: Tensors, keywords: Mapping[str, Any]) -> Tensor:
    others = {name: tensor for name, tensor in tensors.items() if name in BROADCASTING}
    return calls.call(options.op, tensors["x"], tensors.get("dy"), options.axis, {**keywords, **others})


def _room_for_result(operands: list[Tensor], text: str) -> Tensor:
    """Also what `torch.compile` is told of the result."""
    (names, options, _), x = _parsed(text), operands[0]
    dtype = dtypes.output_dtype(options.out_dtype or dtypes.result_dtype(pytorch.numpy_dtype("x", x)))
    if options.operation.per_row and "dy" not in names:
        return x.new_empty(Geometry(options, tuple(x.shape)).result_shape, dtype=pytorch.TORCH_DTYPES[dtype])
    return torch.empty_like(x, dtype=pytorch.TORCH_DTYPES[dtype])


def _evaluate(operands: list[Tensor], text: str) -> Tensor:
    tensors, options, keywords = _unpacked(operands, text)
    with torch.no_grad():
        return _compute(options, tensors, keywords | {"out": _room_for_result(operands, text)})


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: Tensor) -> None:
    """The output takes x's place where that is enough, since the backward pass then needs no exponentials."""
    operands, ctx.text = inputs
    names, options, _ = _parsed(ctx.text)
    ctx.wanted = [tensor.requires_grad for tensor in operands]
    capped = options.softcap is not None or "softcap" in names
    plain = not capped and options.empty_rows == "zero" and output.dtype == operands[0].dtype
    ctx.from_output = options.operation.from_output and plain and not any(ctx.wanted[1:])
    ctx.save_for_backward(output if ctx.from_output else operands[0], *operands[1:])


def _no_second_derivative(*_: Any) -> NoReturn:
    raise InputError("autograd can't differentiate a backward pass: softmaxkit has first derivatives only")


def _backward(ctx: Any, dy: Tensor) -> tuple[list[Tensor | None], None]:
    if "dy" in _parsed(ctx.text)[0]:
        _no_second_derivative()
    found = iter(_gradients(list(ctx.saved_tensors), dy, ctx.text, ctx.wanted, ctx.from_output))
    return [next(found) if wanted else None for wanted in ctx.wanted], None


def _room_for_gradients(saved: list[Tensor], dy: Tensor, text: str, wanted: list[bool], from_output: bool) -> Any:
    return [torch.empty_like(tensor) for tensor, needed in zip(saved, wanted, strict=True) if needed]


def _differentiate(saved: list[Tensor], dy: Tensor, text: str, wanted: list[bool], from_output: bool) -> Any:
    names, (tensors, options, keywords) = _parsed(text)[0], _unpacked(saved, text)
    tensors["dy"] = dy
    keywords = keywords | {"from_logits": not from_output, "out_dtype": None}
    needed = [name for name, flag in zip(names, wanted, strict=True) if flag]
    gradients = dict(zip(needed, _room_for_gradients(saved, dy, text, wanted, from_output), strict=True))
    with torch.no_grad():
        if (dx := gradients.get("x")) is not None:
            direct = {"out": dx} if dx.itemsize > 1 else {}  # no kernel writes fp8
            dx.copy_(_compute(options, tensors, keywords | direct))
        dz = _gradient_at_logits(options, tensors, keywords) if needed != ["x"] else None
        for name in gradients.keys() - {"x"}:
            gradients[name].copy_(_gathered(options, name, tensors, dz))
    return list(gradients.values())


def _gradient_at_logits(options: Options, tensors: Tensors, keywords: Mapping[str, Any]) -> Tensor:
    """In f32 or wider, since it will be summed. The kernel starts after the scale and the cap, to leave them out."""
    x = tensors["x"].to(torch.float64 if tensors["x"].itemsize == 8 else torch.float32)
    scores = x * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    tensors = tensors | {"x": torch.where(x.isinf(), x, scores)}
    return _compute(options, tensors, {**keywords, "scale": 1.0, "softcap": None}) * options.temperature


def _gathered(options: Options, name: str, tensors: Tensors, dz: Tensor) -> Tensor:
    """The gradient of an operand that broadcasts, from that of each logit."""
    geometry, shape = Geometry(options, tuple(tensors["x"].shape)), tuple(tensors[name].shape)
    laid, dz = geometry.laid_shape(OPERANDS[name], shape), dz.reshape(geometry.stored)
    if name == "sinks":
        # Adding one number to a row's logits and its sink adds it to a logsumexp, and changes nothing else.
        total = tensors["dy"].reshape(geometry.row_shape) if options.operation.per_row else 0.0
        dz = total - dz.sum(geometry.stored_reduced, keepdim=True)
    else:
        dz = dz / options.temperature if name == "bias" else torch.zeros_like(dz)
    if geometry.blocking and len(laid) < dz.ndim:
        dz = dz.movedim((geometry.blocking.block_axis, -1), (1, 2)).flatten(1, 2)[:, : geometry.blocking.channels]
    return dz.sum_to_size(laid).reshape(shape)


_run = torch.library.custom_op(
    "softmaxkit::run", _evaluate, mutates_args=(), schema="(Tensor[] operands, str text) -> Tensor"
)
_run.register_fake(_room_for_result)
_run.register_autograd(_backward, setup_context=_save)
_gradients = torch.library.custom_op(
    "softmaxkit::gradients",
    _differentiate,
    mutates_args=(),
    schema="(Tensor[] saved, Tensor dy, str text, bool[] wanted, bool from_output) -> Tensor[]",
)
_gradients.register_fake(_room_for_gradients)
_gradients.register_autograd(_no_second_derivative)
