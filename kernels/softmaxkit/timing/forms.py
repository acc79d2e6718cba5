"""The ways to run a workload on an engine, fastest first. The first whose result is right gets timed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import softmaxkit
from softmaxkit import backends, dtypes, reference
from softmaxkit.backends.recipe import Recipe, Run
from softmaxkit.dtypes import Array, DType
from softmaxkit.errors import BackendError
from softmaxkit.native import copying
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape, size_in_bytes
from softmaxkit.timing.workloads import Workload

COPY = "copy"  # not a backend: the memory limit
Form = tuple[str, Callable[[], Run]]  # a name, and what prepares a run
FUNCTIONS: dict[tuple[str, bool], Callable[..., Array]] = {
    ("softmax", False): softmaxkit.softmax,
    ("log-softmax", False): softmaxkit.log_softmax,
    ("softmax", True): softmaxkit.softmax_backward,
    ("log-softmax", True): softmaxkit.log_softmax_backward,
}


def bytes_moved(problem: Problem) -> int:
    """Each operand once, whether or not an engine skips part of it."""
    return sum(size_in_bytes(operand) for operand in problem.operands.values())


def aligned(shape: Shape, dtype: DType, values: Any = 0) -> Array:
    """On a cache line, as the engines' own allocators place tensors, and with its pages already there."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
    array[...] = values
    return array


def forms(engine: str, workload: Workload, threads: int) -> Iterator[Form]:
    backend = backends.load(engine)
    if hasattr(backend, "engine"):
        try:
            recipe, arrays = as_recipe(workload, tuple(getattr(backend, "LAYOUTS", ())))
        except BackendError:
            pass
        else:
            yield "direct", functools.partial(backend.engine, recipe, arrays, threads)
    run = _api_call(engine, workload, threads)
    yield "adapted" if hasattr(backend, "engine") else "api", lambda: run


def copies(problem: Problem, threads: int) -> list[Run]:
    """Copies that move as many bytes as the problem, with ordinary and with streaming stores."""
    size = -(-bytes_moved(problem) // (2 * copying.CHUNK_BYTES)) * copying.CHUNK_BYTES
    source, target = (aligned((size,), np.dtype(np.uint8), 1) for _ in range(2))
    return [copying.straight(source, target, threads, streams) for streams in (False, True)]


def _api_call(engine: str, workload: Workload, threads: int) -> Run:
    problem, _ = workload.bound()
    inputs = {
        name: aligned(array.shape, array.dtype, array) if array.flags.c_contiguous else array
        for name, array in workload.inputs.items()
    }
    x = inputs["x"]
    out = aligned(x.shape, problem.out_dtype) if x.flags.c_contiguous else np.zeros_like(x, problem.out_dtype)
    keywords = workload._replace(inputs=inputs).keywords() | {"out": out, "backend": engine, "threads": threads}
    if "add_to" in inputs:
        out[...], keywords["accumulate"] = inputs["add_to"], True
    tensors = [inputs[name] for name in ("x", "dy") if name in inputs]
    return functools.partial(
        FUNCTIONS[workload.options.op, problem.backward], *tensors, workload.options.axis, **keywords
    )


def as_recipe(workload: Workload, layouts: tuple[str, ...]) -> tuple[Recipe, dict[str, Array]]:
    """Masks and bias become one addend beforehand, which is not timed."""
    (problem, arrays), options = workload.bound(), workload.options
    dtype, axes, origin = problem.out_dtype, problem.axes, (0,) * len(problem.shape)
    tensors: dict[str, Array] = {name: arrays[name] for name in ("x", "dy", "add_to") if name in arrays}
    if any(dtypes.in_native_order(array.dtype) != dtype for array in tensors.values()):
        raise BackendError("engines take one dtype")
    factor, inner = options.scale / options.temperature, None
    if options.softcap:
        factor, inner = options.softcap / options.temperature, options.scale / options.softcap
    recipe = Recipe(options.logarithm, axes[0], problem.takes_logits, factor, inner)
    if options.layout:
        if (
            options.layout not in layouts
            or len(arrays) > len(tensors)
            or options.causal
            or axes != (1, len(origin) - 1)
        ):
            raise BackendError("this engine lacks the layout")
        return recipe._replace(layout=options.layout, channels=options.channels), _laid_out(tensors, dtype, ())
    if axes != tuple(range(axes[0], axes[-1] + 1)):
        raise BackendError("engines take one axis")
    kept = reference.kept_entries(problem, arrays, origin)
    if problem.takes_logits and (problem.drops or "bias" in arrays):
        tensors["addend"] = np.where(
            kept, np.asarray(arrays.get("bias", 0.0), np.float64) / options.temperature, -np.inf
        )
    if problem.backward and problem.drops and options.logarithm:
        tensors["keep"] = kept
    if problem.takes_logits and "sinks" in arrays:
        tensors["sinks"] = arrays["sinks"]
    return recipe, _laid_out(tensors, dtype, axes)


def _laid_out(tensors: dict[str, Array], dtype: DType, axes: Shape) -> dict[str, Array]:
    """In C order and `dtype`, with the adjacent `axes` joined, and with an `out`."""
    full, laid = tensors["x"].shape, {}
    for name, array in (tensors | {"out": np.broadcast_to(0, full)}).items():
        shape = joined = array.shape
        if len(axes) > 1:
            row = shape[axes[0] : axes[-1] + 1] if name == "sinks" else full[axes[0] : axes[-1] + 1]
            shape, joined = ((*shape[: axes[0]], *middle, *shape[axes[-1] + 1 :]) for middle in (row, (-1,)))
        laid[name] = aligned(shape, dtype, array).reshape(joined)
    return laid
