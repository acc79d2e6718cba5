"""The Python side of a compiled kernel: fills in a frame and calls it."""

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from softmaxkit import system
from softmaxkit.addresses import address_of
from softmaxkit.dtypes import Array
from softmaxkit.jit import compiler, pool, replay
from softmaxkit.jit.formula import FLOAT_FIELDS, formula_of
from softmaxkit.jit.pool import CALL_FIELDS
from softmaxkit.native import formulas, fused, staged
from softmaxkit.native.plan import RECORDS_BYTES, Planner
from softmaxkit.native.variant import RECORD_BYTES
from softmaxkit.problem import Arrays, Problem, Strided
from softmaxkit.sources import Shape, Tensor, allocate, size_in_bytes
from softmaxkit.tracing import Tape, UntraceableError

RECORD = np.dtype(f"V{RECORD_BYTES}")
ENTRIES_PER_CALL = 1 << 27  # Python sees Ctrl-C only between calls


class Compiled:
    """A plan and its machine code. `follows_affinity` holds the threads to the cores that each call finds."""

    stages = 1  # that a whole call runs

    def __init__(self, planner: Planner, follows_affinity: bool) -> None:
        self.problem, self.plan, self.threads = planner.problem, planner.plan(), planner.threads
        self.follows_affinity, variant = follows_affinity, self.plan.variant
        self.address = compiler.load(staged.generate if variant.staged else fused.generate, variant)
        self.names = [walker.name for walker in variant.walkers if walker.dtype]
        self.layout = "q" * (len(CALL_FIELDS) + len(variant.walkers)) + "d" * len(FLOAT_FIELDS)
        self.layout += "q" * (len(self.plan.constants) - len(FLOAT_FIELDS))
        self.claims = self.plan.units * (self.plan.blocks if variant.staged else 1)

    def __call__(self, arrays: Arrays, origin: Shape | None = None) -> None:
        self.run({name: address_of(array) for name, array in arrays.items()}, origin, 0, self.stages)

    def run(self, addresses: Mapping[str, int], origin: Shape | None, stage: int, stages: int = 1) -> None:
        """Odd stages merge, on one thread."""
        threads = (
            1 if stage % 2 else min(self.threads, system.usable_cores()) if self.follows_affinity else self.threads
        )
        batch = max(8 * self.threads, self.claims * ENTRIES_PER_CALL // self.problem.size)
        if stages > 1 and (batch < self.claims or threads == 1):
            for one in range(stage, stage + stages):
                self.run(addresses, origin, one)
            return
        for first in range(0, self.claims, batch):
            call = (first, min(first + batch, self.claims), threads, stage, stages)
            frame = self._frame(call, addresses, origin, pool.scratch.memory[1])
            pool.launch(self.address, struct.pack(self.layout, *frame), threads)

    def record(self, tape: Tape, addresses: Mapping[str, int], scratch: int) -> None:
        """End a tape with the whole call."""
        if self.problem.size > ENTRIES_PER_CALL:
            raise UntraceableError
        frame = self._frame((0, self.claims, self.threads, 0, self.stages), addresses, None, scratch)
        replay.record_launch(tape, self.address, self.layout, frame, self.threads, scratch)

    def _frame(self, call: Shape, addresses: Mapping[str, int], origin: Shape | None, scratch: int) -> list[Any]:
        starts = [ramp.at(origin) if origin else ramp.start for ramp in self.problem.ramps.values()]
        places = [addresses[name] for name in self.names]
        return [*call, scratch + fused.STASH_START, self.stages > 1, *places, *starts, *self.plan.constants]


class Staged(Compiled):
    """A tile of longer rows, a stage at a time. Its problem comes from `with_records`."""

    def reduce(self, stage: int, arrays: Arrays, origin: Shape, totals: Array) -> Callable[[], None]:
        partials = np.empty(self.plan.blocks * math.prod(self.problem.row_shape), RECORD)
        addresses = {
            name: address_of(array) for name, array in {**arrays, "totals": totals, "partials": partials}.items()
        }
        self.run(addresses, origin, 2 * stage)

        def merge(held: Array = partials) -> None:
            """It reads no tensor, so it needn't keep the tile alive."""
            self.run(addresses, origin, 2 * stage + 1)

        return merge

    def apply(self, arrays: Arrays, origin: Shape, totals: Array) -> None:
        addresses = {
            name: address_of(array) for name, array in {**arrays, "totals": totals, "partials": totals}.items()
        }
        self.run(addresses, origin, stages_of(self.problem) - 1)


class Split(Compiled):
    """All stages in a row: a few long rows, shared between threads."""

    def __init__(self, planner: Planner, follows_affinity: bool) -> None:
        totals = Strided.compact(planner.problem.row_shape, RECORD, planner.problem.order)
        problem = with_records(planner.problem, totals)
        super().__init__(Planner(problem, planner.arrangement, planner.lanes, planner.threads), follows_affinity)
        self.stages, self.totals_bytes = stages_of(problem), size_in_bytes(totals)
        self.records_bytes = (1 + self.plan.blocks) * self.totals_bytes

    def __call__(self, arrays: Arrays, origin: Shape | None = None) -> None:
        records = np.empty(self.records_bytes, np.uint8)
        super().__call__({**arrays, "totals": records, "partials": records[self.totals_bytes :]}, origin)

    def record(self, tape: Tape, addresses: Mapping[str, int], scratch: int) -> None:
        """A replay allocates nothing, so the records lie at the end of the caller's scratch memory."""
        if self.records_bytes > RECORDS_BYTES:
            raise UntraceableError
        records = scratch + (pool.SCRATCH_BYTES - RECORDS_BYTES)
        super().record(tape, {**addresses, "totals": records, "partials": records + self.totals_bytes}, scratch)


def stages_of(problem: Problem) -> int:
    """Each pass is one, and all but the last have another that merges."""
    return 2 * len(formulas.passes(formula_of(problem), guessing=False)) - 1


def fresh_totals(problem: Problem) -> Array:
    """Each row's record before any block is merged."""
    record, start = (
        np.zeros(RECORD_BYTES, np.uint8).view(problem.compute_dtype),
        staged.record_start(formula_of(problem)),
    )
    record[: len(start)] = list(start.values())
    totals = allocate(problem.row_shape, RECORD, problem.order)
    totals[...] = record.view(RECORD)[0]
    return totals


def with_records(problem: Problem, totals: Tensor) -> Problem:
    partials = Strided.compact(problem.row_shape, RECORD, problem.order)
    return problem.with_operands(totals=Strided.of(totals), partials=partials)
