"""Holds a peer engine to the contract. The engine normalises; NumPy supplies masks, sinks and empty rows."""

import math
from typing import NoReturn

import numpy as np

from softmaxkit import dtypes, reference, system
from softmaxkit.backends.protocol import Kernel
from softmaxkit.backends.recipe import Engine, Recipe
from softmaxkit.dtypes import Array, DType
from softmaxkit.errors import BackendError
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape

WORKING_BYTES = 48


def grain(problem: Problem) -> Shape:
    return (1,) * len(problem.shape)


def stages(problem: Problem) -> NoReturn:
    raise BackendError(
        "this backend needs whole rows, and one is larger than the memory budget; raise it, or use native"
    )


def prepare(engine: Engine, problem: Problem, threads: int | None) -> Kernel:
    adapter = _Adapter(engine, problem, threads or system.usable_cores())

    def kernel(arrays: Arrays, origin: Shape | None = None) -> None:
        shaped = {name: array.reshape(problem.operands[name].shape) for name, array in arrays.items()}
        with np.errstate(all="ignore"):
            shaped["out"][...] = adapter.evaluate(shaped, origin or (0,) * len(problem.shape))

    return kernel


class _Adapter:
    def __init__(self, engine: Engine, problem: Problem, threads: int) -> None:
        self.engine, self.problem, self.threads, self.axes = engine, problem, threads, problem.axes
        self.options, self.logarithm = problem.options, problem.options.logarithm
        self.dropped = -np.inf if self.logarithm else 0.0
        options = problem.options
        self.transforms = "bias" in problem.operands or (options.scale, options.temperature, options.softcap) != (
            1,
            1,
            None,
        )
        self.dtype = self._working_dtype()

    def _working_dtype(self) -> DType:
        """The data's own where the engine has it and nothing else rounds, so that the bits are the engine's."""
        problem = self.problem
        used = {
            dtypes.in_native_order(operand.dtype)
            for name, operand in problem.operands.items()
            if name in ("x", "dy", "out")
        }
        alone = not (self.transforms or self.options.from_logits or {"sinks", "add_to"} & problem.operands.keys())
        if alone and len(used) == 1 and (own := used.pop()) != problem.compute_dtype:
            try:
                self._call(x=np.zeros((2, 2, 1), own), **({"dy": np.zeros((2, 2, 1), own)} if problem.backward else {}))
            except BackendError:
                return problem.compute_dtype
            return own
        return problem.compute_dtype

    def evaluate(self, arrays: Arrays, origin: Shape) -> Array:
        problem, x = self.problem, arrays["x"].astype(self.dtype, copy=False)
        kept = reference.kept_entries(problem, arrays, origin) if problem.drops else None
        if problem.takes_logits:
            y, empty = self._forward(x, arrays, kept)
        else:
            y = _where(kept, x, self.dropped)
            empty = (y == self.dropped).all(self.axes, keepdims=True)
        if problem.backward:
            result = _where(~empty, _where(kept, self._backward(x, y, arrays["dy"], kept), 0.0), 0.0)
        else:
            result = _where(~empty, y, problem.empty_fill)
        if "add_to" in arrays:
            result = result + arrays["add_to"].astype(self.dtype)
        if "padding" in problem.ramps:
            return _where(reference.ramp_values(problem, "padding", origin) < 0, result, 0.0)
        return result

    def _forward(self, x: Array, arrays: Arrays, kept: Array | None) -> tuple[Array, Array]:
        """The result but for empty rows, and which those are. Engines differ on rows with no finite peak."""
        if self.transforms:
            x = reference.logits(self.problem, x, arrays["bias"].astype(self.dtype) if "bias" in arrays else 0.0)
        z = _where(kept, x.astype(self.dtype, copy=False), -np.inf)
        peak = z.astype(self.problem.compute_dtype, copy=False).max(self.axes, keepdims=True)
        rows = {"x": self._as_rows(z)}
        if "sinks" in arrays:
            sinks = np.broadcast_to(arrays["sinks"].astype(self.dtype), peak.shape)
            peak, rows["x"] = np.maximum(peak, sinks), np.concatenate([rows["x"], self._as_rows(sinks)], 1)
        y = self._from_rows(self._call(**rows)[:, : math.prod(z.shape[axis] for axis in self.axes)])
        return _where(kept, _where(peak < np.inf, y, np.nan), self.dropped), peak == -np.inf

    def _backward(self, x: Array, y: Array, dy: Array, kept: Array | None) -> Array:
        dy = _where(kept, dy.astype(self.dtype, copy=False), 0.0)
        dz = self._from_rows(self._call(x=self._as_rows(y), dy=self._as_rows(dy)))
        return dz * reference.slope(self.problem, x) if self.transforms else dz

    def _call(self, **arrays: Array) -> Array:
        shape = arrays["x"].shape[: 2 if arrays["x"].shape[2] == 1 else 3]  # engines are fastest on a last axis
        tensors = {name: np.require(array.reshape(shape), requirements=["C", "A"]) for name, array in arrays.items()}
        recipe = Recipe(self.logarithm, 1, takes_logits="dy" not in arrays)
        run = self.engine(recipe, tensors | {"out": np.empty_like(tensors["x"])}, self.threads)
        return np.asarray(run()).reshape(arrays["x"].shape)

    def _together(self) -> Shape:
        """Where the reduced axes go so that they are adjacent."""
        return tuple(range(self.axes[-1] - len(self.axes) + 1, self.axes[-1] + 1))

    def _as_rows(self, values: Array) -> Array:
        """[outer, row, inner]"""
        place = self._together()
        moved = np.moveaxis(values, self.axes, place)
        return moved.reshape(math.prod(moved.shape[: place[0]]), -1, math.prod(moved.shape[place[-1] + 1 :]))

    def _from_rows(self, rows: Array) -> Array:
        moved = np.moveaxis(np.broadcast_to(0, self.problem.shape), self.axes, self._together())
        return np.moveaxis(rows.reshape(moved.shape), self._together(), self.axes)


def _where(condition: Array | None, values: Array, otherwise: float) -> Array:
    if condition is None or condition.all():
        return values
    return np.where(condition, values, np.array(otherwise, values.dtype))
