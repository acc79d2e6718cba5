"""Generated vector kernels as a backend."""

from collections.abc import Callable, Mapping

import llvmlite.binding as llvm

from softmaxkit import dtypes, system
from softmaxkit.backends.protocol import Kernel
from softmaxkit.dtypes import Array
from softmaxkit.jit import copying, target
from softmaxkit.jit.axes import coalesce
from softmaxkit.native import kernels
from softmaxkit.native.arrangement import Arrangement, arrange
from softmaxkit.native.context import vector_lanes
from softmaxkit.native.plan import Planner, useful_threads
from softmaxkit.problem import Arrays, Problem, Strided
from softmaxkit.sources import Shape, memory_order
from softmaxkit.tracing import Tape, UntraceableError

WORKING_BYTES = 0


def version() -> str:
    cpu = target.current()
    return f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}, {cpu.level} ({cpu.cpu})"


def prepare(problem: Problem, threads: int | None) -> Kernel:
    return _compiled(problem, threads or system.usable_cores(), threads is None) or _through_copy(problem, threads)


def record(tape: Tape, problem: Problem, addresses: Mapping[str, int], threads: int, scratch: int) -> None:
    """End a tape with the call of a problem whose lengths, strides and numbers are traced on it."""
    if not (problem.size and (kernel := _compiled(problem, threads, False))):
        raise UntraceableError
    kernel.record(tape, addresses, scratch)


def _compiled(problem: Problem, threads: int, follows_affinity: bool) -> kernels.Compiled | None:
    """None if the result must go through a copy."""
    lanes = _lanes(problem)
    arrangement = arrange(problem.parent or problem, lanes)
    if not _writes_directly(problem, arrangement):
        return None
    planner = Planner(problem, arrangement, lanes, useful_threads(problem, threads))
    return (kernels.Split if planner.splits_rows else kernels.Compiled)(planner, follows_affinity)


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
        self.count = kernels.stages_of(problem) // 2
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
