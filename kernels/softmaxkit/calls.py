"""Takes a Python call to a kernel. A call like an earlier one skips validation and planning."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np

from softmaxkit import backends, masks
from softmaxkit.backends.protocol import Kernel
from softmaxkit.binding import bind
from softmaxkit.dtypes import BOOL, Array
from softmaxkit.errors import InputError
from softmaxkit.options import Op, Options, python_value, require_count
from softmaxkit.problem import Operand, Problem
from softmaxkit.sources import InMemory, Source, Tensor, everything

Held = TypeVar("Held")

TENSORS = frozenset(("mask", "lengths", "bias", "sinks", "out"))
MOST_REMEMBERED = 1024

_prepared: dict[object, tuple[Problem, Kernel]] = {}


def call(op: Op, x: Any, dy: Any, axis: Any, keywords: Mapping[str, Any]) -> Array:
    if type(x) is not np.ndarray:
        if _is_on_device(x, keywords):
            from softmaxkit.cuda import tensors

            return cast(Array, tensors.call(op, x, dy, axis, keywords))
        x = as_operand("x", x)
    arrays = {"x": x}
    key: list[object] = [op, *key_of(axis), x.shape, x.strides, x.dtype]
    if dy is not None:
        arrays["dy"] = dy = as_operand("dy", dy)
        key += dy.shape, dy.strides, dy.dtype
    for name, value in keywords.items():
        if name in TENSORS and value is not None:
            arrays[name] = value = as_operand(name, value)
            key += name, value.shape, value.strides, value.dtype
        else:
            key += name, *key_of(value)
    out = take_out(arrays, keywords)
    try:
        problem, kernel = _prepared[tuple(key)]
    except (KeyError, TypeError):
        problem, kernel = _prepare(op, axis, arrays, keywords)
        remember(_prepared, tuple(key), (problem, kernel))
    if out is None:
        arrays["out"] = out = problem.allocate().reshape(x.shape)
    else:
        _detach_from(out, arrays)
    kernel(arrays)
    return out


def key_of(value: Any) -> tuple[object, ...]:
    """With its type, since 1, 1.0 and True are equal but not equally valid."""
    if isinstance(value, tuple | list):
        return (tuple(map(key_of, value)),)
    return type(value), value if isinstance(value, str | int | float | type) else python_value(value)


def _is_on_device(x: object, keywords: Mapping[str, Any]) -> bool:
    """Whether `x` is a PyTorch tensor for the cuda backend to use in place. Never imports PyTorch to find out."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor) or not (x.is_cuda or keywords.get("backend") == "cuda"):
        return False
    backends.load("cuda")
    from softmaxkit.cuda import device

    return device.holds(x)


def take_out(operands: dict[str, Held], keywords: Mapping[str, Any]) -> Held | None:
    """`out`, which also becomes the operand `add_to` if the call accumulates."""
    out = operands.get("out")
    if keywords.get("accumulate"):
        if out is None:
            raise InputError("accumulate adds to what out holds", {"out": ...})
        operands["add_to"] = out
    return out


def remember(memory: dict[object, Held], key: object, prepared: Held) -> None:
    if len(memory) >= MOST_REMEMBERED:
        memory.clear()
    memory[key] = prepared


def as_operand(name: str, value: Any) -> Array:
    if name == "out":
        if not (isinstance(value, np.ndarray) and value.flags.writeable):
            raise InputError("out must be a writable NumPy array")
        return value if type(value) is np.ndarray else _without_mask(name, value)
    try:
        array = np.asarray(value if type(value) is np.ndarray else _without_mask(name, value))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{name} is no array: {error}", operand=name) from error
    return masks.kept_array(array) if name == "mask" and array.dtype != BOOL else array


def _without_mask(name: str, value: Held) -> Held:
    """NumPy would drop a masked array's mask, and compute with the values under it."""
    masked = sys.modules.get("numpy.ma")
    parts = value if isinstance(value, list | tuple) else (value,)
    if masked and any(isinstance(part, masked.MaskedArray) and masked.is_masked(part) for part in parts):
        advice = "pass its .data, and mask=~its .mask" if name == "x" else "fill its masked entries with .filled(value)"
        raise InputError(f"{name} is a masked array, whose mask would be ignored; {advice}", operand=name)
    return value


def _detach_from(out: Array, arrays: dict[str, Array]) -> None:
    """Replace each input that `out` overlaps, other than entry for entry, by a copy with the same strides."""
    for name, array in arrays.items():
        if array is not out and np.may_share_memory(array, out) and not _coincide(array, out):
            low, high = np.lib.array_utils.byte_bounds(array)
            memory = np.empty(high - low, np.uint8)
            arrays[name] = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)
            arrays[name][...] = array


def _coincide(first: Array, second: Array) -> bool:
    layouts = [(array.ctypes.data, array.shape, array.strides, array.itemsize) for array in (first, second)]
    return layouts[0] == layouts[1]


def validate(
    op: Op, axis: Any, inputs: Mapping[str, Source], out: Tensor | None, keywords: Mapping[str, Any]
) -> tuple[Problem, dict[str, Source]]:
    """`bind`, from a call's arguments."""
    require_count("threads", keywords.get("threads"))
    others = TENSORS | {"accumulate", "backend", "threads"}
    settings = {name: value for name, value in keywords.items() if name not in others}
    options = Options(op=op, axis=axis, **settings)
    if out is not None and all(out.shape) and _may_overlap_itself(out):
        raise InputError("out is broadcast or overlaps itself: several of its entries share one place in memory")
    return bind(options, inputs, out)


def _may_overlap_itself(tensor: Tensor) -> bool:
    """Unless each axis steps past all that the faster ones cover."""
    covered = tensor.dtype.itemsize
    for stride, length in sorted(zip(map(abs, tensor.strides), tensor.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


def _prepare(op: Op, axis: Any, arrays: Mapping[str, Array], keywords: Mapping[str, Any]) -> tuple[Problem, Kernel]:
    backend = backends.load(keywords.get("backend", "native"))
    problem, _ = validate(op, axis, _as_sources(arrays), arrays.get("out"), keywords)
    if not problem.size:
        return problem, _do_nothing
    kernel = backend.prepare(problem, keywords.get("threads"))
    return problem, _reblocking(problem, kernel) if problem.options.layout else kernel


def _as_sources(arrays: Mapping[str, Array]) -> dict[str, Source]:
    return {name: InMemory(array) for name, array in arrays.items() if name != "out"}


def _do_nothing(arrays: Mapping[str, Array], origin: object = None) -> None:
    """A zero-size result is already whole."""


def _reblocking(problem: Problem, kernel: Kernel) -> Kernel:
    """Operands that come on the logical axes must be rearranged for each call."""
    if not TENSORS & problem.operands.keys() - {"out"}:
        return kernel

    def run(arrays: Mapping[str, Array], origin: object = None) -> None:
        _, sources = bind(problem.options, _as_sources(arrays), arrays["out"])
        placed = {name: source.read(everything(source.shape)) for name, source in sources.items()}
        assert all(Operand.of(array) == problem.operands[name] for name, array in placed.items())
        kernel({**placed, "out": arrays["out"]})

    return run
