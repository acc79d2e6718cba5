"""The one path from a Python call to a kernel. A call like an earlier one skips validation and planning."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from softmaxkit import arrays, backends, imports, system
from softmaxkit.arrays.memory import HOST, Memory
from softmaxkit.backends.protocol import Kernel
from softmaxkit.binding import bind
from softmaxkit.dtypes import DType
from softmaxkit.errors import BackendError, InputError
from softmaxkit.layouts import Blocked, Blocking
from softmaxkit.operands import BROADCASTING
from softmaxkit.operations import Op
from softmaxkit.options import NUMBERS, OPTIONS, Options
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape, Source, Tensor, reshaped
from softmaxkit.tracing import UntraceableError
from softmaxkit.values import python_value, require_count

TENSORS = frozenset((*BROADCASTING, "out"))
ELSEWHERE = {"dim": "axis", "keepdim": "keepdims", "dtype": "out_dtype", "where": "mask", "align": "causal"}
RUNNING = frozenset(("accumulate", "backend", "threads"))  # keywords that say how to run, not what to compute
LARGEST_NUMBER = 1 << 53
MOST_REMEMBERED = 1024


class Prepared(NamedTuple):
    kernel: Kernel
    result: tuple[Shape, DType, Shape]  # its shape, dtype and strides, if the call must allocate it
    blocked: dict[str, tuple[Shape, Blocking]]  # operands that come on the logical axes of a blocked layout


_prepared: dict[object, Prepared] = {}  # by kind, numbers, shapes and strides
_shortcuts: dict[object, Any] = {}  # by kind: its `Shortcut` or, after only one call, the problem of that


def forget() -> None:
    _prepared.clear()
    _shortcuts.clear()


system.after_fork(forget)  # they know of threads that a child lacks


def call(op: Op, x: Any, dy: Any, axis: Any, keywords: Mapping[str, Any]) -> Any:
    """The result is `out`, or else of x's kind."""
    memory: Memory = HOST
    framework, tensors, numbers = None, {"x": x}, {}
    if type(x) is not np.ndarray:
        framework = arrays.framework_of(type(x))
        if getattr(x, "is_cuda", False) or keywords.get("backend") == "cuda":
            memory = _memory_of(x)
        tensors["x"] = framework.to_numpy("x", x) if framework and memory is HOST else memory.accept("x", x)
    if dy is not None:
        tensors["dy"] = memory.accept("dy", dy)
    kind: list[object] = [op, memory, type(axis), axis if isinstance(axis, int) else _key_of(axis)]
    for name, value in keywords.items():
        if name in TENSORS and value is not None:
            tensors[name] = memory.accept(name, value)
        elif name in NUMBERS and type(number := python_value(value)) in (float, int) and abs(number) < LARGEST_NUMBER:
            numbers[name] = number
            kind += name, type(number)
        else:
            kind += name, _key_of(value)
    if keywords.get("accumulate"):
        if "out" not in tensors:
            raise InputError("accumulate adds to what out holds", {"out": ...})
        tensors["add_to"] = tensors["out"]
    for name, tensor in tensors.items():
        kind += name, tensor.ndim, tensor.dtype
    shortcut = _shortcuts.get(key := tuple(kind))
    if type(shortcut) is Problem:
        shortcut = _shortcuts[key] = _shortcut(shortcut, op, axis, tensors, keywords, len(numbers))
    if shortcut is None or (result := shortcut(tensors, numbers)) is None:
        result = _planned(key, numbers, memory, op, axis, tensors, keywords)
    if (out := keywords.get("out")) is not None:
        return out
    return framework.from_numpy(result, x) if framework and memory is HOST else result


def _planned(
    kind: object,
    numbers: Mapping[str, Any],
    memory: Memory,
    op: Op,
    axis: Any,
    tensors: dict[str, Any],
    keywords: Mapping[str, Any],
) -> Any:
    """The way that every call can take."""
    described = {name: memory.describe(tensor) for name, tensor in tensors.items()}
    key = (kind, *numbers.values(), *((one.shape, one.strides) for one in described.values()))
    if (prepared := _prepared.get(key)) is None:
        for remembered in (_prepared, _shortcuts):
            if len(remembered) >= MOST_REMEMBERED:
                remembered.clear()
        problem, sources = validate(op, axis, described, keywords)
        result = reshaped(cast(Source, problem.operands["out"]), problem.result_shape)
        blocked = {name: (one.source.shape, one.blocking) for name, one in sources.items() if isinstance(one, Blocked)}
        kernel = _kernel(memory, problem, keywords)
        prepared = _prepared[key] = Prepared(kernel, (result.shape, result.dtype, result.strides), blocked)
        if memory is HOST and keywords.get("backend", "native") == "native":
            _shortcuts.setdefault(kind, problem)
    if "out" in tensors:
        tensors |= memory.apart_from(tensors["out"], tensors)
    else:
        tensors["out"] = memory.allocate(*prepared.result)
    for name, (shape, blocking) in prepared.blocked.items():
        tensors[name] = memory.blocked(tensors[name].reshape(shape), blocking)
    prepared.kernel(tensors)
    return tensors["out"]


def _shortcut(
    first: Problem, op: Op, axis: Any, tensors: Mapping[str, Any], keywords: Mapping[str, Any], numbers: int
) -> Any:
    """On a kind's second call: a program that makes only one needn't record it."""
    with imports.guarded():
        from softmaxkit.shortcuts import Shortcut  # it needs LLVM
    settings = {name: python_value(value) for name, value in keywords.items() if name not in TENSORS}
    fixed_axis = python_value(axis)

    def traced(described: Mapping[str, Tensor], numbers: Mapping[str, Any]) -> Problem:
        problem, sources = validate(op, fixed_axis, described, settings | dict(numbers))
        if any(isinstance(source, Blocked) for source in sources.values()):
            raise UntraceableError
        return problem

    return Shortcut(first, tensors["x"].ndim, len({*tensors, "out"}) + numbers, traced, settings.get("threads"))


def _memory_of(x: Any) -> Memory:
    """A tensor's own device, if the cuda backend can use it there."""
    return arrays.part("device").Device(x.device) if _cuda().holds(x) else HOST


def _cuda() -> Any:
    return backends.load("cuda")


def _key_of(value: Any) -> object:
    """With its type, since 1, 1.0 and True are equal but not equally valid. Validation refuses what has no hash."""
    if isinstance(value, str | int | type):
        return type(value), value
    if isinstance(value, tuple | list):
        return tuple(map(_key_of, value))
    return type(value), value if isinstance(value := python_value(value), Hashable) else id(value)


def _kernel(memory: Memory, problem: Problem, keywords: Mapping[str, Any]) -> Kernel:
    if memory is HOST:
        backend = backends.load(keywords.get("backend", "native"))
        return backends.for_size(backend, problem).prepare(problem, keywords.get("threads"))
    if keywords.get("backend", "cuda") != "cuda":
        raise BackendError(f"backend {keywords['backend']} can't read a tensor on a GPU: pass backend='cuda'")
    return cast(Kernel, _cuda().prepare_on_device(problem))


def validate(
    op: Op, axis: Any, tensors: Mapping[str, Tensor], keywords: Mapping[str, Any]
) -> tuple[Problem, dict[str, Source]]:
    """`bind`, from a call's arguments. It reads no values, so descriptions serve as its sources."""
    require_count("threads", keywords.get("threads"))
    settings = {name: value for name, value in keywords.items() if name not in TENSORS and name not in RUNNING}
    if unknown := [name for name in settings if name not in OPTIONS or name == "op"]:
        hint = f"; it is called {ELSEWHERE[unknown[0]]} here" if unknown[0] in ELSEWHERE else ""
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}{hint}")
    inputs, out = {name: tensor for name, tensor in tensors.items() if name != "out"}, tensors.get("out")
    if out is not None and all(out.shape) and _may_overlap_itself(out):
        raise InputError("out is broadcast or overlaps itself: several of its entries lie in one place in memory")
    return bind(Options(op=op, axis=axis, **settings), cast(dict[str, Source], inputs), out)


def _may_overlap_itself(tensor: Tensor) -> bool:
    """Unless each axis steps past all that the faster ones cover."""
    covered = tensor.dtype.itemsize
    for stride, length in sorted(zip(map(abs, tensor.strides), tensor.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False
