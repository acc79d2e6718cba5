"""The Python side of a compiled kernel: fills in a frame and calls it."""

import math
import struct
from collections.abc import Callable

import numpy as np

from softmaxkit import system
from softmaxkit.dtypes import Array
from softmaxkit.jit import compiler, pool
from softmaxkit.jit.addresses import address_of
from softmaxkit.jit.formula import formula_of
from softmaxkit.jit.pool import CALL_FIELDS
from softmaxkit.native import formulas, fused, staged
from softmaxkit.native.arrangement import Arrangement
from softmaxkit.native.plan import Planner
from softmaxkit.native.variant import RECORD_BYTES
from softmaxkit.problem import Arrays, Problem, Strided
from softmaxkit.sources import Shape, allocate

RECORD = np.dtype(f"V{RECORD_BYTES}")
ENTRIES_PER_CALL = 1 << 27  # Python sees Ctrl-C only between calls


class Compiled:
    """`follows_affinity` holds the threads to the cores that the process has at the time of each call."""

    def __init__(self, planner: Planner, follows_affinity: bool) -> None:
        problem = planner.problem
        self.plan, self.threads, self.follows_affinity = planner.plan(), planner.threads, follows_affinity
        variant = self.plan.variant
        self.address = compiler.load(staged.generate if variant.staged else fused.generate, variant)
        self.entry = pool.Entry(self.address)
        self.names = [walker.name for walker in variant.walkers if walker.dtype]
        self.ramps = list(problem.ramps.values())
        self.starts = [ramp.start for ramp in self.ramps]
        self.pack = struct.Struct(f"{len(CALL_FIELDS) + len(variant.walkers)}q").pack
        claims = self.plan.units * (self.plan.blocks if variant.staged else 1)
        batch = max(8 * self.threads, claims * ENTRIES_PER_CALL // problem.size)
        self.batches = [(first, min(first + batch, claims)) for first in range(0, claims, batch)]

    def locate(self, arrays: Arrays, origin: Shape | None) -> list[int]:
        starts = self.starts if origin is None else [ramp.at(origin) for ramp in self.ramps]
        return [address_of(arrays[name]) for name in self.names] + starts

    def run(self, places: list[int], threads: int, stage: int = 0, stages: int = 1) -> None:
        if threads > 1 and self.follows_affinity:
            threads = min(threads, system.usable_cores())
        # Held here, since a daemon thread loses its thread-local values at exit, even in mid-kernel.
        (_owner, scratch), constants = pool.scratch.memory, self.plan.constants
        for first, last in self.batches:
            frame = self.pack(first, last, threads, stage, stages, scratch + fused.STASH_START, *places) + constants
            if threads == stages == 1:
                self.entry(frame, scratch, None, 0)
            else:
                pool.shared().run(self.address, frame, threads)


class Fused(Compiled):
    def __call__(self, arrays: Arrays, origin: Shape | None = None) -> None:
        self.run(self.locate(arrays, origin), self.threads)


class Staged(Compiled):
    """Its problem comes from `with_records`."""

    def __init__(self, planner: Planner, follows_affinity: bool) -> None:
        super().__init__(planner, follows_affinity)
        self.passes = len(formulas.passes(planner.formula, guessing=False))
        self.records = self.plan.blocks * math.prod(planner.problem.row_shape)

    def reduce(self, stage: int, arrays: Arrays, origin: Shape, totals: Array) -> Callable[[], None]:
        partials = np.empty(self.records, RECORD)
        self.run(self.locate({**arrays, "totals": totals, "partials": partials}, origin), self.threads, 2 * stage)

        def merge() -> None:
            # Merging reads no tensor, so it needn't keep the tile alive.
            places = self.locate(dict.fromkeys(self.names, partials) | {"totals": totals}, origin)
            self.run(places, 1, 2 * stage + 1)

        return merge

    def apply(self, arrays: Arrays, origin: Shape, totals: Array) -> None:
        places = self.locate({**arrays, "totals": totals, "partials": totals}, origin)
        self.run(places, self.threads, 2 * self.passes - 2)


class Split(Staged):
    """All stages in a row: a few long rows, shared between threads."""

    def __init__(
        self, problem: Problem, arrangement: Arrangement, lanes: int, threads: int, follows_affinity: bool
    ) -> None:
        self.fresh = fresh_totals(problem)
        super().__init__(Planner(with_records(problem, self.fresh), arrangement, lanes, threads), follows_affinity)

    def __call__(self, arrays: Arrays, origin: Shape | None = None) -> None:
        records = {"totals": self.fresh.copy("K"), "partials": np.empty(self.records, RECORD)}
        places = self.locate({**arrays, **records}, origin)
        stages = 2 * self.passes - 1
        if len(self.batches) == 1:
            self.run(places, self.threads, 0, stages)
            return
        for stage in range(stages):
            self.run(places, self.threads, stage)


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


def with_records(problem: Problem, totals: Array) -> Problem:
    partials = Strided.compact(problem.row_shape, RECORD, problem.order)
    return problem.with_operands(totals=Strided.of(totals), partials=partials)
