"""The quick way to the native kernels: planning is recorded for each kind of call, and replayed for new numbers.

Calls of one kind have the same options, ranks and dtypes. Their lengths, strides and numbers may differ.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from softmaxkit import backends, recycling, system
from softmaxkit.dtypes import Array
from softmaxkit.jit import pool, replay
from softmaxkit.problem import Problem, Strided
from softmaxkit.sources import Tensor
from softmaxkit.tracing import Code, Tape, UntraceableError, least, most

MOST_TAPES = 200  # of one kind
LEAST_SHARED = 1 << 14  # entries; fewer never get a second thread, so the cores needn't be counted

# From the call's tensors and its numbers.
Validate = Callable[[Mapping[str, Tensor], Mapping[str, Any]], Problem]


class Shortcut:
    """Made from one call of its kind, whose `problem` shows the result's type and axes."""

    def __init__(self, problem: Problem, rank: int, inputs: int, validate: Validate, threads: int | None) -> None:
        self.validate, self.threads, self.dtype = validate, threads, problem.out_dtype
        self.program, self._recording = replay.Program(inputs + 2), threading.Lock()
        # For each axis of a result with a value for each row: x's, or None for a reduced one that is kept.
        axes = [None if axis in problem.axes else axis for axis in range(rank)]
        self.row_axes = (
            [axis for axis in axes if problem.options.keepdims or axis is not None] if problem.per_row else None
        )

    def __call__(self, arrays: dict[str, Array], numbers: Mapping[str, Any]) -> Array | None:
        """The result, or None if this call must be planned in Python. Raises what validation would."""
        x = arrays["x"]
        if "out" not in arrays:
            arrays = {**arrays, "out": self._allocate(x)}
        threads = self.threads or (system.usable_cores() if x.size >= LEAST_SHARED else 1)
        if threads > 1:
            pool.notice_torch()
        _owner, scratch = pool.scratch.memory
        inputs = (threads, scratch, *map(id, arrays.values()), *numbers.values())
        while outcome := self.program.run(inputs):
            if outcome == replay.GAVE_UP or not self._record(outcome, arrays, numbers, inputs):
                return None
        return arrays["out"]

    def _allocate(self, x: Array) -> Array:
        if self.row_axes is not None:
            return np.empty([1 if axis is None else x.shape[axis] for axis in self.row_axes], self.dtype)
        if x.size * self.dtype.itemsize >= recycling.LEAST_BYTES and x.flags.c_contiguous:
            return recycling.allocate(x.shape, self.dtype)
        return np.empty_like(x, self.dtype)

    def _record(
        self, failed: int, arrays: Mapping[str, Array], numbers: Mapping[str, Any], inputs: tuple[Any, ...]
    ) -> bool:
        """Whether there is now a tape for this call."""
        if len(self.program.tapes) >= MOST_TAPES or any(value != value for value in inputs):
            return False
        tape = Tape()
        threads, scratch, *traced = (tape.number(value, Code.INPUT, place) for place, value in enumerate(inputs))
        found = {name: replay.traced_array(tape, one, arrays[name]) for name, one in zip(arrays, traced, strict=False)}
        tensors = {name: Strided(shape, arrays[name].dtype, strides) for name, (_, shape, strides) in found.items()}
        try:
            problem = self.validate(tensors, dict(zip(numbers, traced[len(arrays) :], strict=True)))
            places = {name: one[0] for name, one in found.items()}
            _require_apart(places, tensors)
            native: Any = backends.load("native")
            native.record(tape, problem, places, threads, scratch)
        except UntraceableError:
            tape.add(Code.GIVE_UP)
        with self._recording:
            self.program.extend(failed, tape)
        return True


def _require_apart(addresses: Mapping[str, int], tensors: Mapping[str, Strided]) -> None:
    """An input that `out` may overlap, other than entry for entry, needs a copy."""

    def bounds(name: str) -> tuple[int, int]:
        shape, dtype, strides = tensors[name]
        spans = [stride * (length - 1) for length, stride in zip(shape, strides, strict=True)]
        low, high = (addresses[name] + sum(pick(span, 0) for span in spans) for pick in (least, most))
        return low, high + dtype.itemsize

    start, end = bounds("out")
    for name in (name for name in tensors if name != "out"):
        low, high = bounds(name)
        if most(low - end, start - high) < 0 and (addresses[name], tensors[name]) != (addresses["out"], tensors["out"]):
            raise UntraceableError
