"""One pass over a result, beside the right one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from softmaxkit import backends
from softmaxkit.backends.protocol import Backend, Kernel, Stages
from softmaxkit.dtypes import Array
from softmaxkit.errors import BackendError
from softmaxkit.options import Options
from softmaxkit.problem import Problem
from softmaxkit.sources import Region, Shape, Source
from softmaxkit.streaming import Limits, Progress, Result, part_of, unwatched
from softmaxkit.verify.bound.judging import Judge, Ruling
from softmaxkit.verify.comparing import views
from softmaxkit.verify.comparing.slabs import MOST_INTERPRETED, Grid, Readers, Slab, working_bytes
from softmaxkit.verify.comparing.tally import Tally
from softmaxkit.verify.comparing.witnesses import Witnesses
from softmaxkit.verify.tolerance import Tolerance

# What another implementation gives, from the problem and the readers of a region of whole rows.
Adjust = Callable[[Problem, Readers, Region], Array]
ADJUSTING_BYTES = 40  # for each entry


@dataclass(frozen=True)
class Walked:
    walk: Walk
    tally: Tally
    witnesses: Witnesses

    @property
    def failing_rows(self) -> int:
        return self.tally.counts["failing_rows"]


@dataclass(frozen=True)
class Walk:
    """Everything is on logical axes. `inputs` are as `bind` takes them, and `rows` marks those that take part."""

    options: Options
    inputs: Mapping[str, Source]
    observed: Source
    tolerance: Tolerance
    rows: Source | None = None
    adjust: Adjust | None = None

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.options, self.inputs, self.observed.dtype, self.tolerance)

    def run(
        self, limits: Limits, progress: Progress = unwatched, with_maps: bool = False, independent: bool = False
    ) -> Walked:
        """`independent` takes the right result from the NumPy definition at any size, not from the native kernels."""
        problem, judge = self.judge.problem, self.judge
        compiled = problem.size > MOST_INTERPRETED
        backend = _AnyOrder(backends.load("native" if compiled and not independent else "reference"), bool(self.adjust))
        sources = {name: views.Remembering(source) for name, source in judge.sources.items()}
        extra_bytes = working_bytes(problem.row_length) + ADJUSTING_BYTES * bool(self.adjust)
        result = Result(problem, sources, backend, limits, [self.observed], extra_bytes)
        grid = Grid(problem.shape, problem.axes, problem.order, result.tile, result.threads, compiled)
        tally, witnesses = Tally(grid.collapsed() if problem.per_row else grid, judge.numbers, with_maps), Witnesses()

        def work(slab: Slab) -> None:
            form = judge.survey(slab)
            counted, slab = self._counted(slab), judge.results_of(slab)
            ruling, _ = judge.rule(slab, form, partial(tally.add_tile, slab, counted))
            if (coarse := judge.coarse_rows(slab.rows)) is not None:
                tally.count({"coarse_rows": np.count_nonzero(coarse if counted is None else coarse & counted)})
                if not self.tolerance.compute:  # A compute type that the user stated may be as coarse as they like.
                    slab.rows["finite"] = np.where(coarse, 0, slab.rows["finite"])
            tally.add_rows(slab, counted, ruling.share)
            _add_row_facts(tally, slab, counted, ruling)
            if result.tile_count > 1 or tally.counts["failing_rows"]:
                witnesses.add(slab, counted, ruling.share)

        result.reduce(progress)
        readers = judge.readers(result.read, views.Remembering(self.observed), sources)
        if self.adjust:
            readers = {**readers, "expected": partial(self.adjust, problem, readers)}
        for _ in grid.walk(readers, judge.numbers, work, part_of(progress, result.passes - 1, result.passes)):
            pass
        return Walked(self, tally, witnesses)

    def _counted(self, slab: Slab) -> Array | None:
        counted = slab.per_row(self.rows) if self.rows else None
        if self.tolerance.empty_rows != "ignore":
            return counted
        filled: Array = slab.rows["peak"] > -np.inf
        return filled if counted is None else filled & counted


Run = Callable[[Walk], Walked]


class Accepted(NamedTuple):
    """A habit that is right, and the walk with it."""

    note: str
    walked: Walked


class _AnyOrder:
    """A backend whose rows may be cut anywhere. That moves only f64's last bits, and makes for longer reads."""

    def __init__(self, backend: Backend, whole_rows: bool) -> None:
        self.backend, self.WORKING_BYTES, self.whole_rows = backend, backend.WORKING_BYTES, whole_rows

    def version(self) -> str:
        return self.backend.version()

    def prepare(self, problem: Problem, threads: int | None) -> Kernel:
        return self.backend.prepare(problem, threads)

    def stages(self, problem: Problem) -> Stages:
        if self.whole_rows:
            raise BackendError("a tile must hold whole rows")
        return self.backend.stages(problem)

    def grain(self, problem: Problem) -> Shape:
        return tuple(1 if axis in problem.axes else step for axis, step in enumerate(self.backend.grain(problem)))


def _add_row_facts(tally: Tally, slab: Slab, counted: Array | None, ruling: Ruling) -> None:
    rows, ordinary = slab.rows, counted
    if ruling.form.unusual:
        among = True if counted is None else counted
        empty, ordinary = (rows["peak"] == -np.inf) & among, np.isfinite(rows["peak"]) & among
        uniform = empty & (rows["departs"] > 0) & (ruling.share <= 1) if ruling.form.takes_uniform else False
        tally.count({"nan_rows": np.count_nonzero((rows["peak"] == np.inf) & among)})
        tally.count({"empty": np.count_nonzero(empty), "uniform": np.count_nonzero(uniform)})
    facts = {"peak": rows["peak"], "negated_peak": -rows["peak"]}
    if "mass" in rows:
        facts |= {"mass": rows["mass"], "negated_mass": -rows["mass"]}
    if "dropped_mass" in rows:
        facts["dropped_mass"] = rows["dropped_mass"]
    tally.raise_to(ordinary, facts)
    if ruling.mass_share is not None:
        wrong = ruling.mass_share > 1
        tally.count({"failing_sums": np.count_nonzero(wrong if counted is None else wrong & counted)})
