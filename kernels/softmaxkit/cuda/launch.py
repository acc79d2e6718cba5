"""Compiles a plan's jobs and starts them on device tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from softmaxkit import system
from softmaxkit.arrays.pytorch import TORCH_DTYPES
from softmaxkit.cuda import device
from softmaxkit.cuda.configuration import RAMPS, Job, Operands, Totals
from softmaxkit.cuda.device import Tensor
from softmaxkit.cuda.kernels import Numbers, softmax_kernel
from softmaxkit.cuda.plan import VECTOR_BYTES, Plan, plan
from softmaxkit.jit.formula import float_fields
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape

Tensors = Mapping[str, Tensor]  # by operand. Only their addresses count: the problem has their strides


class Launcher:
    """A problem's kernel for device tensors. Calls return at once, with the work queued on the current stream."""

    def __init__(self, problem: Problem, chosen: Plan | None = None) -> None:
        self.problem, self.plan = problem, chosen or plan(problem)
        floats, layout = float_fields(problem), self.plan
        self._fixed = (*(float(floats[name]) for name in Numbers._fields), layout.rows, layout.steps)
        self._starts = self._starts_at((0,) * len(problem.shape))
        self._bytewise = [name for name, fp8 in zip(Operands._fields, layout.fixed.bytewise, strict=True) if fp8]
        self._runners: dict[object, Any] = {}

    def __call__(self, tensors: Tensors, origin: Shape | None = None) -> None:
        records = (self.records(self.plan.parts, tensors["x"].device),) if len(self.plan.jobs) > 1 else ()
        for job in self.plan.jobs:
            self.start(job, tensors, records, origin)

    def records(self, parts: int, where: Any) -> Tensor:
        """Room for the totals of `parts` parts of every row. Each call has its own, so streams may overlap."""
        shape = (parts, len(Totals._fields), self.plan.programs * self.plan.fixed.rows)
        return torch.empty(shape, dtype=TORCH_DTYPES[self.problem.compute_dtype], device=where)

    def start(
        self, job: Job, tensors: Tensors, records: tuple[Tensor, ...], origin: Shape | None, parts: int | None = None
    ) -> None:
        """`parts` is how many the first of `records` holds, if not the plan's."""
        arguments = self._arguments(job, tensors, records, origin, parts)
        if device.INTERPRETED:
            with device.interpreting():
                softmax_kernel[self._grid(job)](*arguments)
            return
        # Triton's own dispatch would inspect every argument again. Only these differ from call to call.
        index = tensors["x"].get_device()
        key = (job, index, *(tensor is None or tensor.data_ptr() % VECTOR_BYTES == 0 for tensor in arguments[0]))
        with torch.cuda.device(index):
            if key not in self._runners:
                self._runners[key] = self._compile(job, arguments)[self._grid(job)]
            self._runners[key](*arguments)

    def compile(self, job: Job) -> Any:
        """The job's machine code for aligned tensors, which Triton then has in its cache. Runs nothing."""
        kinds = {name: TORCH_DTYPES[operand.dtype] for name, operand in self.problem.operands.items()}
        tensors = {name: torch.empty(0, dtype=dtype) for name, dtype in kinds.items()}
        records = (self.records(0, "cpu"),) * {"reduce": 1, "apply": 1, "merge": 2}.get(job, 0)
        return self._compile(job, self._arguments(job, tensors, records, None, None))

    def _compile(self, job: Job, arguments: tuple[Any, ...]) -> Any:
        # Unfused, every product rounds where the source says, as it does in the interpreter.
        settings = {"num_warps": self.plan.warps, "enable_fp_fusion": False}
        with system.no_fork:  # a lock too: other threads then find the kernel in Triton's cache
            return softmax_kernel.warmup(*arguments, grid=self._grid(job), **settings)

    def _grid(self, job: Job) -> tuple[int, int, int]:
        return self.plan.programs, 1 if job == "merge" else self.plan.parts, 1

    def _starts_at(self, origin: Shape) -> tuple[int, ...]:
        return tuple(self.problem.ramps[name].at(origin) if name in self.problem.ramps else 0 for name in RAMPS)

    def _arguments(
        self, job: Job, tensors: Tensors, records: tuple[Tensor, ...], origin: Shape | None, parts: int | None
    ) -> tuple[Any, ...]:
        if self._bytewise:
            tensors = {**tensors, **{name: tensors[name].view(torch.uint8) for name in self._bytewise}}
        starts, layout = self._starts_at(origin) if origin else self._starts, self.plan
        counts = (parts or layout.parts, layout.part_patches, layout.patches)
        return (Operands(**tensors), records, *starts, *self._fixed, *counts, job, layout.fixed)
