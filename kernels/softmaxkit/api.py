"""The kernel functions: a forward and a backward one for each row of the table of operations."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from softmaxkit import calls, signatures
from softmaxkit.errors import InputError
from softmaxkit.operations import OPERATIONS, Op, Operation
from softmaxkit.options import LAST_AXIS, Axes

LOGITS = "z = (softcap * tanh(scale * x / softcap) + bias) / temperature"
KINDS = "`axis` is one axis, or several to reduce together.\n"
KINDS += "A NumPy array, PyTorch tensor or JAX array gives one of its kind, and fp8 gives f32."


def _forward(operation: Operation) -> Callable[..., Any]:
    op = operation.name

    def function(x: Any, axis: Axes = LAST_AXIS, **keywords: Any) -> Any:
        return (calls.call if type(x) is np.ndarray else _call_on_any)(op, x, None, axis, keywords)

    function.__doc__ = f"{operation.meaning}.\n\n{LOGITS}.\n{KINDS}\nPyTorch's autograd flows to x, bias and sinks."
    return _published(function, operation.function, signatures.problem_keywords(*["per row"] * operation.per_row))


def _backward(operation: Operation) -> Callable[..., Any]:
    op = operation.name

    def from_logits(x: Any, dy: Any, axis: Axes = LAST_AXIS, **keywords: Any) -> Any:
        return (calls.call if type(x) is np.ndarray else _call_on_any)(op, x, _required(dy), axis, keywords)

    def from_output(y: Any, dy: Any, axis: Axes = LAST_AXIS, **keywords: Any) -> Any:
        return (calls.call if type(y) is np.ndarray else _call_on_any)(op, y, _required(dy), axis, keywords)

    function: Callable[..., Any] = from_output if operation.from_output else from_logits
    start = "saved output `y`" if operation.from_output else "input `x`"
    function.__doc__ = f"The gradient at x, from `{operation.function}`'s {start} and the gradient `dy` at its output."
    keywords = signatures.problem_keywords(*["backward"] * operation.from_output, *["per row"] * operation.per_row)
    return _published(function, f"{operation.function}_backward", [*keywords, signatures.ACCUMULATE])


def _published(function: Callable[..., Any], name: str, keywords: list[signatures.Keyword]) -> Callable[..., Any]:
    function.__module__, function.__name__, function.__qualname__ = "softmaxkit", name, name
    return signatures.taking([*keywords, *signatures.RUNNING])(function)


def _required(dy: Any) -> Any:
    if dy is None:
        raise InputError("dy is None, but the backward pass needs the gradient at the output", operand="dy")
    return dy


def _call_on_any(op: Op, x: Any, dy: Any, axis: Any, keywords: Mapping[str, Any]) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        learns = x.requires_grad
        for value in (dy, *keywords.values()):
            learns = learns or getattr(value, "requires_grad", False)
        if (learns and torch.is_grad_enabled()) or torch.compiler.is_compiling() or _is_watched(torch):
            from softmaxkit import autograd  # it imports PyTorch

            return autograd.call(op, x, dy, axis, keywords)
    return calls.call(op, x, dy, axis, keywords)


def _is_watched(torch: Any) -> bool:
    """By a tracer or a transform, which would take a result computed behind PyTorch's back for a constant."""
    transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return bool(transformed or torch.utils._python_dispatch.is_in_torch_dispatch_mode())  # Such as make_fx.


# By the operation, and whether it is the backward pass.
FUNCTIONS = {
    (op, backward): (_backward if backward else _forward)(operation)
    for op, operation in OPERATIONS.items()
    for backward in (False, True)
}
