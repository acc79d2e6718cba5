"""Generated vector kernels as a backend."""

from collections.abc import Callable

import llvmlite.binding as llvm

from softmaxkit import dtypes, system
from softmaxkit.backends.protocol import Kernel
from softmaxkit.dtypes import Array
from softmaxkit.jit import copying, target
from softmaxkit.jit.axes import coalesce
from softmaxkit.jit.formula import formula_of
from softmaxkit.native import formulas, kernels
from softmaxkit.native.arrangement import Arrangement, arrange
from softmaxkit.native.context import vector_lanes
from softmaxkit.native.plan import Planner, useful_threads
from softmaxkit.problem import Arrays, Problem, Strided
from softmaxkit.sources import Shape, memory_order

WORKING_BYTES = 0


def version() -> str:
    cpu = target.current()
    return f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}, {cpu.level} ({cpu.cpu})"


def prepare(problem: Problem, threads: int | None) -> Kernel:
    lanes = _lanes(problem)
    arrangement = arrange(problem.parent or problem, lanes)
    if not _writes_directly(problem, arrangement):
        return _through_copy(problem, threads)
    count = useful_threads(problem, threads or system.usable_cores())
    planner = Planner(problem, arrangement, lanes, count)
    if planner.shares_rows:
        return kernels.Split(problem, arrangement, lanes, count, follows_affinity=threads is None)
    return kernels.Fused(planner, follows_affinity=threads is None)


def grain(problem: Problem) -> Shape:
    return arrange(problem, _lanes(problem)).grain


def _lanes(problem: Problem) -> int:
    return vector_lanes(dtypes.name_of(problem.compute_dtype), target.current())


def _writes_directly(problem: Problem, arrangement: Arrangement) -> bool:
    """Whether `out` can be walked in step with x."""
    out = problem.operands["out"]
    groups = (arrangement.run_axes, arrangement.thin_axes)
    joined = all(len(coalesce(axes, problem.shape, [out.strides])) <= 1 for axes in groups)
    moving = [axis for axis in problem.order if problem.shape[axis] > 1]
    return joined and (problem.per_row or not moving or memory_order(out)[-1] == moving[-1])


def _through_copy(problem: Problem, threads: int | None) -> Kernel:
    inner = problem.with_operands(out=Strided.compact(problem.operands["out"].shape, problem.out_dtype, problem.order))
    kernel = prepare(inner, threads)

    def run(arrays: Arrays, origin: Shape | None = None) -> None:
        result = inner.allocate()
        kernel({**arrays, "out": result}, origin)
        copying.copy(result, arrays["out"].reshape(result.shape))

    return run


class _Stages:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.lanes = problem, _lanes(problem)
        self.count = len(formulas.passes(formula_of(problem), guessing=False)) - 1
        self.kernels: dict[object, kernels.Staged] = {}

    def start(self) -> Array:
        return kernels.fresh_totals(self.problem)

    def reduce(self, stage: int, tile: Problem, arrays: Arrays, origin: Shape, totals: Array) -> Callable[[], None]:
        return self._kernel(tile, totals, self.problem).reduce(stage, arrays, origin, totals)

    def apply(self, tile: Problem, arrays: Arrays, origin: Shape, totals: Array) -> None:
        # The last pass sums nothing, so its tiles may have any shape and pattern.
        self._kernel(tile, totals, tile).apply(arrays, origin, totals)

    def _kernel(self, tile: Problem, totals: Array, arranged_as: Problem) -> kernels.Staged:
        key = (*tile.operands.values(), arranged_as is tile)
        if key not in self.kernels:
            arrangement = arrange(arranged_as, self.lanes)
            planner = Planner(kernels.with_records(tile, totals), arrangement, self.lanes, 1, whole=False)
            self.kernels[key] = kernels.Staged(planner, follows_affinity=False)
        return self.kernels[key]


stages = _Stages
