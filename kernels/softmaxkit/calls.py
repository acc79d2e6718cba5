"""The one path from a Python call to a kernel. A call like an earlier one skips validation and planning."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from softmaxkit import arrays, backends
from softmaxkit.arrays.memory import HOST, Memory
from softmaxkit.backends.protocol import Kernel
from softmaxkit.binding import bind
from softmaxkit.dtypes import DType
from softmaxkit.errors import BackendError, InputError
from softmaxkit.layouts import Blocked, Blocking
from softmaxkit.operands import BROADCASTING
from softmaxkit.operations import Op
from softmaxkit.options import OPTIONS, Options
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape, Source, Tensor, reshaped
from softmaxkit.values import python_value, require_count

TENSORS = frozenset((*BROADCASTING, "out"))
RUNNING = frozenset(("accumulate", "backend", "threads"))  # keywords that say how to run, not what to compute
MOST_REMEMBERED = 1024


class Prepared(NamedTuple):
    kernel: Kernel
    result: tuple[Shape, DType, Shape]  # its shape, dtype and strides, if the call must allocate it
    blocked: dict[str, tuple[Shape, Blocking]]  # operands that come on the logical axes of a blocked layout


_prepared: dict[object, Prepared] = {}


def call(op: Op, x: Any, dy: Any, axis: Any, keywords: Mapping[str, Any]) -> Any:
    """The result is `out`, or else of x's kind."""
    framework = None if type(x) is np.ndarray else arrays.framework_of(x)
    memory = _memory_of(x, keywords) if framework else HOST
    tensors = {"x": memory.accept("x", x)}
    if dy is not None:
        tensors["dy"] = memory.accept("dy", dy)
    key: list[object] = [op, memory, *_key_of(axis)]
    for name, value in keywords.items():
        if name in TENSORS and value is not None:
            tensors[name] = memory.accept(name, value)
        else:
            key += name, *_key_of(value)
    if keywords.get("accumulate"):
        if "out" not in tensors:
            raise InputError("accumulate adds to what out holds", {"out": ...})
        tensors["add_to"] = tensors["out"]
    for name, tensor in tensors.items():
        described = memory.describe(tensor)
        key += name, described.shape, described.strides, described.dtype
    prepared = _remembered(tuple(key)) or _prepare(tuple(key), memory, op, axis, tensors, keywords)
    if "out" in tensors:
        tensors |= memory.apart_from(tensors["out"], tensors)
    else:
        tensors["out"] = memory.allocate(*prepared.result)
    for name, (shape, blocking) in prepared.blocked.items():
        tensors[name] = memory.blocked(tensors[name].reshape(shape), blocking)
    prepared.kernel(tensors)
    if (out := keywords.get("out")) is not None:
        return out
    return framework.from_numpy(tensors["out"], x) if framework and memory is HOST else tensors["out"]


def _memory_of(x: Any, keywords: Mapping[str, Any]) -> Memory:
    """A tensor's own device, if the cuda backend can use it there."""
    wanted = getattr(x, "is_cuda", False) or keywords.get("backend") == "cuda"
    return arrays.part("device").Device(x.device) if wanted and _cuda().holds(x) else HOST


def _cuda() -> Any:
    return backends.load("cuda")


def _key_of(value: Any) -> tuple[object, ...]:
    """With its type, since 1, 1.0 and True are equal but not equally valid."""
    if isinstance(value, tuple | list):
        return (tuple(map(_key_of, value)),)
    return type(value), value if isinstance(value, str | int | float | type) else python_value(value)


def _remembered(key: object) -> Prepared | None:
    try:
        return _prepared.get(key)
    except TypeError:  # validation will refuse a value that can't be hashed
        return None


def _prepare(
    key: object, memory: Memory, op: Op, axis: Any, tensors: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Prepared:
    problem, sources = validate(op, axis, {name: memory.describe(tensor) for name, tensor in tensors.items()}, keywords)
    result = reshaped(cast(Source, problem.operands["out"]), problem.result_shape)
    blocked = {name: (one.source.shape, one.blocking) for name, one in sources.items() if isinstance(one, Blocked)}
    prepared = Prepared(_kernel(memory, problem, keywords), (result.shape, result.dtype, result.strides), blocked)
    if len(_prepared) >= MOST_REMEMBERED:
        _prepared.clear()
    _prepared[key] = prepared
    return prepared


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
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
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
