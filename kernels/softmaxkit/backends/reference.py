"""The float64 definition as a backend."""

import functools
from collections.abc import Callable

import numpy as np

from softmaxkit import reference
from softmaxkit.backends.protocol import Kernel
from softmaxkit.dtypes import Array
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape

WORKING_BYTES = 96


def version() -> str:
    return f"NumPy {np.__version__}"


def prepare(problem: Problem, threads: int | None) -> Kernel:
    def kernel(arrays: Arrays, origin: Shape | None = None) -> None:
        shaped = {name: array.reshape(problem.operands[name].shape) for name, array in arrays.items()}
        _store(problem, shaped, origin or (0,) * len(problem.shape), reference.over_whole_rows(problem))

    return kernel


def grain(problem: Problem) -> Shape:
    return (1,) * len(problem.shape)


def _store(problem: Problem, arrays: Arrays, origin: Shape, over_rows: reference.OverRows) -> None:
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        arrays["out"][...] = reference.evaluate(problem, arrays, origin, over_rows)


class _Reached(Exception):
    """Ends a replay of the definition at the reduction whose total is not known yet."""

    def __init__(self, partial: Array) -> None:
        self.partial = partial


def _reductions_of(problem: Problem) -> list[np.ufunc]:
    """Found by a trial on one entry."""
    arrays = {name: np.zeros((1,) * len(problem.shape), operand.dtype) for name, operand in problem.operands.items()}
    found: list[np.ufunc] = []

    def over_rows(combine: np.ufunc, values: Array) -> Array:
        found.append(combine)
        return values

    reference.evaluate(problem.tile(arrays), arrays, (0,) * len(problem.shape), over_rows)
    return found


class _Stages:
    """Replays the definition on each tile, with the totals of the reductions that are already known."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.combiners = _reductions_of(problem)
        self.count = len(self.combiners)

    def start(self) -> Array:
        identities = tuple(map(reference.identity_of, self.combiners))
        identity = np.array(identities, [(str(stage), np.float64) for stage in range(self.count)])
        return np.full(self.problem.row_shape, identity)

    def reduce(self, stage: int, tile: Problem, arrays: Arrays, origin: Shape, totals: Array) -> Callable[[], None]:
        known = [totals[str(earlier)] for earlier in range(stage)]

        def over_rows(combine: np.ufunc, values: Array) -> Array:
            if not known:
                raise _Reached(reference.over_whole_rows(tile)(combine, values))
            return known.pop(0)

        try:
            reference.evaluate(tile, arrays, origin, over_rows)
        except _Reached as reached:
            return functools.partial(self._merge, stage, totals, reached.partial)
        raise AssertionError("the definition has fewer reductions than stages")

    def _merge(self, stage: int, totals: Array, partial: Array) -> None:
        with np.errstate(all="ignore"):
            totals[str(stage)] = self.combiners[stage](totals[str(stage)], partial)

    def apply(self, tile: Problem, arrays: Arrays, origin: Shape, totals: Array) -> None:
        known = (totals[str(stage)] for stage in range(self.count))
        _store(tile, arrays, origin, lambda combine, values: next(known))


stages = _Stages
