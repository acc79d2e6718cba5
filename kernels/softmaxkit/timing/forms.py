"""How each engine is given a workload, to run again and again."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from softmaxkit import api, backends
from softmaxkit.backends import own
from softmaxkit.backends.adapter import Peer, working_dtype
from softmaxkit.backends.recipe import Run
from softmaxkit.dtypes import Array
from softmaxkit.jit import copying
from softmaxkit.problem import Problem
from softmaxkit.sources import aligned, size_in_bytes
from softmaxkit.timing.workloads import Workload

COPY = "copy"  # not a backend: the memory limit


class Contender(NamedTuple):
    form: str  # "api"; or a peer's "direct", or "adapted" if the time includes the adapter's
    run: Run
    result_of: Callable[[Array], Array] = np.asarray  # from what `run` returns


def bytes_moved(problem: Problem) -> int:
    """Each operand once, whether or not an engine skips part of it."""
    return sum(size_in_bytes(operand) for operand in problem.operands.values())


def contender(engine: str, workload: Workload, threads: int) -> Contender:
    """A peer is timed without the adapter, unless that has to convert a type which the engine lacks."""
    backend = backends.load(engine)
    if isinstance(backend, own.Own):
        problem, arrays = workload.bound()
        return Contender("direct", backend.direct(problem, arrays), functools.partial(own.from_rows, problem))
    if not isinstance(backend, Peer):
        return Contender("api", _api_call(engine, workload, threads))
    problem, arrays = workload.bound()
    laid, run = backend.start(problem, arrays, threads)
    if laid.dtype == working_dtype(problem):
        return Contender("direct", run, laid.mended)
    return Contender("adapted", _api_call(engine, workload, threads))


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
    shape = problem.result_shape
    out = aligned(shape, problem.out_dtype) if inputs["x"].flags.c_contiguous else problem.allocate().reshape(shape)
    keywords = workload._replace(inputs=inputs).keywords() | {"out": out, "backend": engine, "threads": threads}
    if "add_to" in inputs:
        out[...], keywords["accumulate"] = inputs["add_to"], True
    tensors = [inputs[name] for name in ("x", "dy") if name in inputs]
    function = api.FUNCTIONS[workload.options.op, problem.backward]
    return functools.partial(function, *tensors, workload.options.axis, **keywords)
