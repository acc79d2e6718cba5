"""The one route through a peer: NumPy lays the tensors out, the engine runs a recipe, and special rows are mended.

`--backend` does all three, and `bench` times the second.
"""

import math
from typing import Any, NoReturn

import numpy as np

from softmaxkit import dtypes, reference, system
from softmaxkit.backends.protocol import Kernel
from softmaxkit.backends.recipe import Engine, Recipe, Run
from softmaxkit.dtypes import Array, DType
from softmaxkit.errors import BackendError
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape, aligned

WORKING_BYTES = 96
MOST_AXES = 6  # that every engine takes


class Peer:
    """An engine as a backend. `layouts` are the blocked ones that it reads itself."""

    WORKING_BYTES = WORKING_BYTES

    def __init__(self, engine: Engine, version: Any, layouts: tuple[str, ...] = ()) -> None:
        self.engine, self.version, self.layouts = engine, version, layouts

    def grain(self, problem: Problem) -> Shape:
        return (1,) * len(problem.shape)

    def stages(self, problem: Problem) -> NoReturn:
        reason = "this backend needs whole rows, and one is larger than the memory budget"
        raise BackendError(f"{reason}; raise it, or use native")

    def prepare(self, problem: Problem, threads: int | None) -> Kernel:
        def kernel(arrays: Arrays, origin: Shape | None = None) -> None:
            laid, run = self.start(problem, arrays, threads or system.usable_cores(), origin)
            with np.errstate(all="ignore"):
                laid.arrays["out"][...] = laid.mended(run())

        return kernel

    def start(self, problem: Problem, arrays: Arrays, threads: int, origin: Shape | None = None) -> tuple[Laid, Run]:
        """The compute type stands in for a 16-bit one that the engine lacks."""
        dtype = working_dtype(problem)
        try:
            laid = Laid(problem, arrays, origin, dtype, self.layouts)
            return laid, self.engine(laid.recipe, laid.tensors, threads)
        except BackendError:
            if dtype == problem.compute_dtype:
                raise
        laid = Laid(problem, arrays, origin, problem.compute_dtype, self.layouts)
        return laid, self.engine(laid.recipe, laid.tensors, threads)


def working_dtype(problem: Problem) -> DType:
    """The data's own where nothing but the engine's kernel rounds, so that the bits are the engine's."""
    options, operands = problem.options, problem.operands
    used = {dtypes.in_native_order(operands[name].dtype) for name in ("x", "dy", "out") if name in operands}
    factor = options.scale / options.temperature
    exact = math.frexp(factor)[0] == 0.5 and factor <= 1 and not options.softcap
    alone = exact and not ({"bias", "sinks", "add_to"} & operands.keys() or (problem.backward and problem.takes_logits))
    return used.pop() if alone and len(used) == 1 and problem.compute_dtype != dtypes.F64 else problem.compute_dtype


class Laid:
    """A problem's tensors as a recipe takes them. Masks and bias are one addend, and a sink is one more entry."""

    def __init__(
        self, problem: Problem, arrays: Arrays, origin: Shape | None, dtype: DType, layouts: tuple[str, ...] = ()
    ) -> None:
        self.problem, self.origin, self.dtype = problem, origin or (0,) * len(problem.shape), dtype
        self.arrays = {name: array.reshape(problem.operands[name].shape) for name, array in arrays.items()}
        self.kept = reference.kept_entries(problem, self.arrays, self.origin)
        self.in_layout = self._is_plain_in(layouts)
        self.joins = not self.in_layout and (len(problem.axes) > 1 or len(problem.shape) > MOST_AXES)
        self.recipe = self._recipe()
        with np.errstate(all="ignore"):
            tensors = self._with_sinks({name: self._as_rows(array, name) for name, array in self._tensors().items()})
            self.tensors = {name: aligned(array.shape, dtype, array) for name, array in tensors.items()}
        shape = list(self.tensors["x"].shape)
        shape[self.recipe.axis] = 1 if problem.per_row else shape[self.recipe.axis]
        self.tensors["out"] = aligned(tuple(shape), dtype)

    def mended(self, result: Any) -> Array:
        """The engine's result on the problem's axes, with what the definition says of entries and rows it can't do."""
        problem = self.problem
        result = self._from_rows(np.asarray(result))
        with np.errstate(all="ignore"):
            if problem.drops and not problem.per_row:
                dropped = self.arrays.get("add_to", 0.0) if problem.backward else problem.operation.nothing
                result = np.where(self.kept, result, np.asarray(dropped).astype(self.dtype))
            if (special := self._special_rows()).any():
                exact = reference.evaluate(problem, self.arrays, self.origin, reference.over_whole_rows(problem))
                result = np.where(special, exact.astype(self.dtype), result)
        return reference.without_padding(problem, result, self.origin) if "padding" in problem.ramps else result

    def _is_plain_in(self, layouts: tuple[str, ...]) -> bool:
        problem = self.problem
        whole = (problem.parent or problem).shape[1] == problem.shape[1] if problem.options.layout else False
        alone = problem.operands.keys() <= {"x", "dy", "out"} and problem.ramps.keys() <= {"padding"}
        fits = len(problem.shape) == 5 and problem.axes == (1, 4) and not problem.operation.per_row
        return problem.options.layout in layouts and whole and alone and fits

    def _recipe(self) -> Recipe:
        problem, options = self.problem, self.problem.options
        factor, inner = options.scale / options.temperature, None
        if options.softcap:
            factor, inner = options.softcap / options.temperature, options.scale / options.softcap
        recipe = Recipe(options.op, 1 if self.joins else problem.axes[0], problem.takes_logits, factor, inner)
        return recipe._replace(layout=options.layout, channels=options.channels) if self.in_layout else recipe

    def _tensors(self) -> dict[str, Array]:
        """What dropped entries hold is cleared, since NaN would survive the addend."""
        problem, arrays = self.problem, self.arrays
        tensors: dict[str, Array] = {name: arrays[name] for name in ("x", "dy", "add_to") if name in arrays}
        if problem.drops:
            cleared = {"x": 0.0 if problem.takes_logits else problem.operation.nothing}
            cleared |= {"dy": 0.0} if problem.backward and not problem.operation.per_row else {}
            tensors |= {name: np.where(self.kept, arrays[name].astype(self.dtype), cleared[name]) for name in cleared}
        if problem.takes_logits and not self.in_layout and (problem.drops or arrays.keys() & {"bias", "sinks"}):
            bias = np.asarray(arrays.get("bias", 0.0)).astype(np.float64) / problem.options.temperature
            tensors["addend"] = np.where(self.kept, bias, -np.inf)
        return tensors

    def _with_sinks(self, tensors: dict[str, Array]) -> dict[str, Array]:
        if "sinks" not in self.arrays or not self.problem.takes_logits:
            return tensors
        axis, sinks = self.recipe.axis, self._as_rows(self.arrays["sinks"].astype(self.dtype), "sinks")
        length = tensors["x"].shape[axis]
        for name, tensor in tensors.items():
            if not self._is_per_row(name):
                last = sinks if name == "addend" else np.zeros((1,) * tensor.ndim, self.dtype)
                shape = list(np.broadcast_shapes(tensor.shape, last.shape))
                parts = [(tensor.astype(self.dtype), length), (last, 1)]
                wide = [np.broadcast_to(part, (*shape[:axis], size, *shape[axis + 1 :])) for part, size in parts]
                tensors[name] = np.concatenate(wide, axis)
        return tensors

    def _is_per_row(self, name: str) -> bool:
        return name == "sinks" or (name == "dy" and self.problem.operation.per_row)

    def _together(self) -> Shape:
        """Where the reduced axes go so that they are adjacent."""
        axes = self.problem.axes
        return tuple(range(axes[-1] - len(axes) + 1, axes[-1] + 1))

    def _as_rows(self, values: Array, name: str) -> Array:
        """[outer, row] or [outer, row, inner], if the axes must be joined."""
        if not self.joins:
            return values
        shape, place = self.problem.row_shape if self._is_per_row(name) else self.problem.shape, self._together()
        moved = np.moveaxis(np.broadcast_to(values, shape), self.problem.axes, place)
        inner = math.prod(moved.shape[place[-1] + 1 :])
        return moved.reshape(math.prod(moved.shape[: place[0]]), -1, *[inner] * (inner > 1))

    def _from_rows(self, result: Array) -> Array:
        problem, shape = self.problem, self.problem.operands["out"].shape
        if not self.in_layout:
            result = result[
                (slice(None),) * self.recipe.axis + (slice(math.prod(shape[axis] for axis in problem.axes)),)
            ]
        if not self.joins:
            return result
        moved = np.moveaxis(np.broadcast_to(0, shape), problem.axes, self._together())
        return np.moveaxis(result.reshape(moved.shape), self._together(), problem.axes)

    def _special_rows(self) -> Array:
        """Those that are empty or hold what isn't finite, on which engines differ."""
        problem, options = self.problem, self.problem.options
        x = self.arrays["x"].astype(problem.compute_dtype, copy=False)
        if not problem.takes_logits:
            return np.asarray(~(self.kept & (x != problem.operation.nothing)).any(problem.axes, keepdims=True))
        z, largest = x, np.finfo(x.dtype).max
        if "bias" in self.arrays or (options.scale, options.temperature, options.softcap) != (1, 1, None):
            z = reference.logits(problem, x, np.asarray(self.arrays.get("bias", 0.0)).astype(x.dtype))
            lost = (abs(z) == largest) | (np.isinf(x) & bool(options.softcap or options.scale <= 0))
            z = np.where(lost, np.nan, z)  # the recipe neither saturates nor keeps these infinities
        peak = (np.where(self.kept, z, -np.inf) if problem.drops else z).max(problem.axes, keepdims=True)
        return np.asarray(~np.isfinite(np.maximum(peak, self.arrays.get("sinks", np.array(-np.inf)).astype(x.dtype))))
