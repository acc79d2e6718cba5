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
UNSCALED = {"scale": 1.0, "softcap": None}


def call(op: Op, x: Tensor, dy: Any, axis: Any, keywords: Mapping[str, Any]) -> Tensor:
    """Like `calls.call`. `torch.compile` traces this function, so it only sorts the arguments."""
    out, given = keywords.get("out"), {"x": x, "dy": dy, **keywords}
    if not torch.compiler.is_compiling():
        _refuse_transforms(given)
    learning = [name for name, value in given.items() if isinstance(value, torch.Tensor) and value.requires_grad]
    learning = learning if torch.is_grad_enabled() else []
    if out is not None and learning and not torch.compiler.is_compiling():
        raise InputError("autograd can't record a call with out=; leave it out, or use torch.no_grad()")
    if "mask" in learning:
        raise InputError("a mask only keeps or drops, so it has no gradient; pass a learned one as bias=")
    if out is not None:
        keywords = {**keywords, "out_dtype": _dtype_of_out(out, keywords.get("out_dtype"))}
    elif keywords.get("accumulate"):
        raise InputError("accumulate adds to what out holds", {"out": ...})
    if keywords.get("flatten") and isinstance(axis, Unstated):
        Options(axis=axis, flatten=True)  # refuses it; the text below would hide that the axis wasn't named
    if learnt := [name for name in NUMBERS if name in learning]:
        raise InputError(f"autograd doesn't flow to {learnt[0]}; apply it to x yourself")
    passed = (
        ("x", "dy", *BROADCASTING, *sorted(NUMBERS)) if torch.compiler.is_compiling() else ("x", "dy", *BROADCASTING)
    )
    names = [name for name in passed if given.get(name) is not None]
    settings = {name: value for name, value in keywords.items() if name not in (*passed, "out", "accumulate")}
    settings |= {"op": op, "axis": -1 if isinstance(axis, Unstated) else axis, "names": names}
    text = "".join([f"'{name}': {_literal(name, value)}, " for name, value in settings.items()])
    result = _run([_as_tensor(name, given[name], x) for name in names], "{" + text + "}")
    if out is None:
        return result
    if out.shape != result.shape:  # Copying would broadcast.
        raise InputError(f"out has shape {list(out.shape)}, but must have the shape {list(result.shape)}")
    return out.add_(result) if keywords.get("accumulate") else out.copy_(result)


def _dtype_of_out(out: Any, stated: Any) -> Any:
    """Return the result's type, with the checks of an eager call. Copying into `out` would convert to anything."""
    if not isinstance(out, torch.Tensor):
        raise InputError("while PyTorch traces a call, out must be a tensor")
    if out.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise InputError(f"out holds {out.dtype}, but results are {', '.join(dtypes.OUTPUTS)}")
    named = dtypes.LONG_NAMES.get(stated, stated) if isinstance(stated, str) else stated
    if stated is not None and _literal("out_dtype", named) != _literal("out_dtype", out.dtype):
        raise InputError(f"out holds {out.dtype}, but out_dtype is {stated}")
    return out.dtype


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
        for name in gradients.keys() - {"x"}:
            found = (_sinks_gradient if name == "sinks" else _bias_gradient)(
                options, _scored(options, tensors), keywords
            )
            gradients[name].copy_(_summed_to(options, name, tensors, found))
    return list(gradients.values())


def _scored(options: Options, tensors: Tensors) -> Tensors:
    """Apply the scale and the cap, whose slope must not enter an operand's gradient. It is summed in f32 or wider."""
    x = tensors["x"].to(torch.float64 if tensors["x"].itemsize == 8 else torch.float32)
    scores = x * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    return tensors | {"x": torch.where(x.isinf(), x, scores)}


def _bias_gradient(options: Options, scored: Tensors, keywords: Mapping[str, Any]) -> Tensor:
    """Return the gradient at each score, which is also that at the bias added to it."""
    return _compute(options, scored, {**keywords, **UNSCALED})


def _sinks_gradient(options: Options, scored: Tensors, keywords: Mapping[str, Any]) -> Tensor:
    """Return the gradient at each row's sink, from the sink's share s of that row's sum.

    For logsumexp it is s dy. For the others it is minus the sum of the logits' gradients, but that sum cancels to
    rounding noise if s is small. So it is taken with a sink whose share is one half, and then scaled: it is
    proportional to s for log-softmax, and to s (1 - s) for softmax.
    """
    geometry, sinks = Geometry(options, tuple(scored["x"].shape)), scored["sinks"]
    forward = {name: tensor for name, tensor in scored.items() if name not in ("sinks", "dy")}
    totalling = {**keywords, **UNSCALED, "from_logits": False, "empty_rows": "zero", "keepdims": True}
    total = _compute(replace(options, op="logsumexp"), forward, totalling).reshape(geometry.row_shape)
    total = _on_logical_axes(geometry, total)
    gap = sinks.reshape(geometry.laid_shape(OPERANDS["sinks"], tuple(sinks.shape))).to(total.dtype) - total
    gap = torch.where((total == -torch.inf) & gap.isnan(), total, gap)  # A sink of -inf has no share of an empty row.
    if options.operation.per_row:
        return gap.sigmoid() * _on_logical_axes(geometry, scored["dy"].reshape(geometry.row_shape))
    halved = _bias_gradient(options, scored | {"sinks": total}, keywords).reshape(geometry.stored)
    sums = _on_logical_axes(geometry, halved.sum(geometry.stored_reduced, keepdim=True)) * options.temperature
    return -2 * sums * gap.sigmoid() * (1 if options.operation.logarithmic else 2 * (-gap).sigmoid())


def _on_logical_axes(geometry: Geometry, stored: Tensor) -> Tensor:
    if not (blocking := geometry.blocking):
        return stored
    return stored.movedim((blocking.block_axis, -1), (1, 2)).flatten(1, 2)[:, : blocking.channels]


def _summed_to(options: Options, name: str, tensors: Tensors, gradient: Tensor) -> Tensor:
    """Sum the gradient for each score or row over the axes along which the operand was broadcast."""
    geometry, shape = Geometry(options, tuple(tensors["x"].shape)), tuple(tensors[name].shape)
    laid = geometry.laid_shape(OPERANDS[name], shape)
    if name == "bias":
        gradient = gradient.reshape(geometry.stored)
        gradient = _on_logical_axes(geometry, gradient) if len(laid) < gradient.ndim else gradient
    return gradient.sum_to_size(laid).reshape(shape)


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
