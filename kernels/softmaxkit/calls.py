"""Takes a Python call to a kernel. A call like an earlier one skips validation and planning."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from softmaxkit import backends, masks
from softmaxkit.backends.protocol import Kernel
from softmaxkit.binding import bind
from softmaxkit.dtypes import BOOL, Array
from softmaxkit.errors import InputError
from softmaxkit.options import Op, Options, require_count
from softmaxkit.problem import Operand, Problem
from softmaxkit.sources import InMemory, Source, everything

TENSORS = frozenset(("mask", "lengths", "bias", "sinks", "out"))
MOST_REMEMBERED = 1024

_prepared: dict[object, tuple[Problem, Kernel]] = {}


def call(op: Op, x: Any, dy: Any, axis: Any, keywords: Mapping[str, Any]) -> Array:
    x = np.asarray(x)
    arrays = {"x": x}
    key: list[object] = [op, axis, x.shape, x.strides, x.dtype]
    if dy is not None:
        arrays["dy"] = dy = np.asarray(dy)
        key += dy.shape, dy.strides, dy.dtype
    for name, value in keywords.items():
        if name in TENSORS and value is not None:
            arrays[name] = value = _as_operand(name, value)
            key += name, value.shape, value.strides, value.dtype
        else:
            key += name, value
    out = arrays.get("out")
    if keywords.get("accumulate"):
        if out is None:
            raise InputError("accumulate adds to what out holds", {"out": ...})
        arrays["add_to"] = out
    try:
        problem, kernel = _prepared[tuple(key)]
    except (KeyError, TypeError):
        problem, kernel = _prepare(op, axis, arrays, keywords, key)
    if out is None:
        arrays["out"] = out = problem.allocate().reshape(x.shape)
    else:
        _detach_from(out, arrays)
    kernel(arrays)
    return out


def _as_operand(name: str, value: Any) -> Array:
    if name == "out":
        if not (isinstance(value, np.ndarray) and value.flags.writeable):
            raise InputError("out must be a writable NumPy array")
        return value
    array = np.asarray(value)
    if name != "mask" or array.dtype == BOOL:
        return array
    # Converts each stored value once, even if the caller has broadcast the mask already.
    source = InMemory(array[*(slice(None if stride else 1) for stride in array.strides), ...])
    return np.broadcast_to(masks.as_keep(source, masks.kind_of(source)).read(everything(source.shape)), array.shape)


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


def _prepare(
    op: Op, axis: Any, arrays: Mapping[str, Array], keywords: Mapping[str, Any], key: list[object]
) -> tuple[Problem, Kernel]:
    settings = {name: value for name, value in keywords.items() if name not in TENSORS and name != "accumulate"}
    backend, threads = backends.load(settings.pop("backend", "native")), settings.pop("threads", None)
    require_count("threads", threads)
    options = Options(op=op, axis=tuple(axis) if isinstance(axis, list) else axis, **settings)
    out = arrays.get("out")
    if (
        out is not None
        and out.size
        and 0 in (stride for stride, length in zip(out.strides, out.shape, strict=True) if length > 1)
    ):
        raise InputError("out is broadcast: several of its entries share one place in memory")
    problem, _ = bind(options, _as_sources(arrays), out)
    if not problem.size:
        kernel: Kernel = _do_nothing
    elif options.layout:
        kernel = _reblocking(problem, backend.prepare(problem, threads))
    else:
        kernel = backend.prepare(problem, threads)
    if len(_prepared) >= MOST_REMEMBERED:
        _prepared.clear()
    if not isinstance(axis, list):
        _prepared[tuple(key)] = problem, kernel
    return problem, kernel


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
