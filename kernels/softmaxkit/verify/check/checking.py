"""`check`: walks a result beside the right one, and gives the verdict."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from softmaxkit import backends, dtypes, system
from softmaxkit.backends.protocol import Backend, Kernel, Stages
from softmaxkit.binding import Geometry, bind
from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError
from softmaxkit.options import Options
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape, Source
from softmaxkit.streaming import Limits, Progress, Result, part_of, unwatched
from softmaxkit.verify import wording
from softmaxkit.verify.bound.judging import Judge, Ruling
from softmaxkit.verify.check.witnesses import Witnesses
from softmaxkit.verify.comparing import views
from softmaxkit.verify.comparing.slabs import MOST_INTERPRETED, Grid, Slab, working_bytes
from softmaxkit.verify.comparing.tally import Tally
from softmaxkit.verify.diagnosis.evidence import AsStored, Evidence
from softmaxkit.verify.records import Cause, EmptyRows, Errors, RowSums, Verdict
from softmaxkit.verify.tolerance import Tolerance

EXP_OVERFLOWS = {"f32": 88.8, "f64": 709.8}
WIDEST_TILE = 64  # a row length that this divides has no tail in any usual kernel


class Check:
    """One comparison, validated. `inputs` are as `bind` takes them, and `rows` marks the rows that take part."""

    def __init__(
        self,
        options: Options,
        inputs: Mapping[str, Source],
        observed: Source,
        tolerance: Tolerance,
        rows: Source | None = None,
    ) -> None:
        geometry, per_row = Geometry(options, inputs["x"].shape), options.operation.per_row and "dy" not in inputs
        placed, self.blocked = _placed(geometry, observed, per_row), None
        if geometry.blocking:
            bind(options, inputs)
            self.blocked = AsStored(options, inputs, observed)
            inputs, placed = views.unblocked(geometry, inputs), views.logical(geometry, placed)
            options = replace(options, layout=None, channels=None)
        self.options, self.inputs, self.tolerance = options, inputs, tolerance
        self.judge = Judge(options, inputs, observed.dtype, tolerance)
        self.problem = self.judge.problem
        self.observed = placed
        self.rows = rows and views.counted_rows(rows, self.problem.shape, self.problem.axes)

    def verdict(
        self,
        limits: Limits,
        progress: Progress = unwatched,
        *,
        with_maps: bool = False,
        independent: bool = False,
    ) -> Verdict:
        """`independent` takes the right result from the NumPy definition at any size, not from the native kernels."""
        tally, witnesses = self._walk(limits, progress, with_maps, independent)
        errors = tally.errors()
        causes = self._diagnose(errors, witnesses) if errors.failing_rows else []
        return Verdict(
            passed=not errors.failing_rows and errors.finite_entries > 0,
            summary=_summary(errors, causes, tally.counts["empty"] + tally.counts["nan_rows"]),
            causes=causes,
            errors=errors,
            row_sums=_row_sums(tally) if self.judge.has_mass else None,
            empty_rows=EmptyRows(tally.counts["empty"], tally.counts["uniform"]),
            nan_rows=tally.counts["nan_rows"],
            unexercised=tuple(self._unexercised(tally)),
            compute=dtypes.name_of(self.judge.compute_dtype),
            failing_rows=witnesses.failing,
            maps=tally.canvas.maps if tally.canvas else None,
        )

    def _walk(self, limits: Limits, progress: Progress, with_maps: bool, independent: bool) -> tuple[Tally, Witnesses]:
        problem, judge = self.problem, self.judge
        compiled = problem.size > MOST_INTERPRETED
        backend = backends.load("native" if compiled and not independent else "reference")
        sources = {name: views.Remembering(source) for name, source in judge.sources.items()}
        result = Result(
            problem, sources, _AnyOrder(backend), limits, [self.observed], working_bytes(problem.row_length)
        )
        grid = Grid(problem.shape, problem.axes, problem.order, result.tile, result.threads, compiled)
        tally, witnesses = Tally(grid.collapsed() if problem.per_row else grid, judge.numbers, with_maps), Witnesses()

        def work(slab: Slab) -> None:
            form = judge.survey(slab)
            counted, slab = self._counted(slab), judge.results_of(slab)
            ruling, _ = judge.rule(slab, form, lambda tile, terms: tally.add_tile(slab, counted, tile, terms))
            tally.add_rows(slab, counted, ruling.share)
            _add_row_facts(tally, slab, counted, ruling)
            if result.tile_count > 1 or tally.counts["failing_rows"]:
                witnesses.add(slab, counted, ruling.share)

        result.reduce(progress)
        readers = judge.readers(result.read, self.observed, sources)
        for _ in grid.walk(readers, judge.numbers, work, part_of(progress, result.passes - 1, result.passes)):
            pass
        return tally, witnesses

    def _counted(self, slab: Slab) -> Array | None:
        counted = slab.per_row(self.rows) if self.rows else None
        if self.tolerance.empty_rows != "ignore":
            return counted
        filled: Array = slab.rows["peak"] > -np.inf
        return filled if counted is None else filled & counted

    def _diagnose(self, errors: Errors, witnesses: Witnesses) -> list[Cause]:
        with system.no_fork:
            from softmaxkit.verify.diagnosis.diagnosing import diagnose  # a pass needs none of the causes

        assert witnesses.first_failing is not None
        evidence = Evidence(
            options=self.options,
            inputs=self.inputs,
            problem=bind(self.options, self.inputs)[0],
            observed=self.observed,
            tolerance=self.tolerance,
            failing_rows=witnesses.failing,
            passing_rows=witnesses.passing,
            row_count=errors.rows,
            failing_row_count=errors.failing_rows,
            first_failing_row=witnesses.first_failing,
            last_passing_row=witnesses.last_passing,
            blocked=self.blocked,
        )
        return diagnose(evidence)

    def _unexercised(self, tally: Tally) -> Iterator[str]:
        problem = self.problem
        if problem.takes_logits:
            limit = EXP_OVERFLOWS.get(dtypes.name_of(self.judge.compute_dtype), EXP_OVERFLOWS["f32"])
            if tally.largest["peak"] < limit:
                yield f"logits above {limit:.0f} (a missing shift)"
            if tally.largest["negated_peak"] < limit:
                yield f"rows below -{limit:.0f} (a maximum seeded with 0)"
        if problem.row_length % WIDEST_TILE == 0:
            yield f"a length that {WIDEST_TILE} doesn't divide (tail faults)"
        if problem.options.causal and problem.shape[-2] == problem.shape[-1]:
            yield "unequal queries and keys (causal alignment)"
        if not problem.drops:
            yield "masking"
        elif not tally.counts["empty"]:
            yield "empty rows"


class _AnyOrder:
    """A backend whose rows may be cut anywhere. That moves only f64's last bits, and makes for longer reads."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.WORKING_BYTES = backend, backend.WORKING_BYTES

    def version(self) -> str:
        return self.backend.version()

    def prepare(self, problem: Problem, threads: int | None) -> Kernel:
        return self.backend.prepare(problem, threads)

    def stages(self, problem: Problem) -> Stages:
        return self.backend.stages(problem)

    def grain(self, problem: Problem) -> Shape:
        return tuple(1 if axis in problem.axes else step for axis, step in enumerate(self.backend.grain(problem)))


def _placed(geometry: Geometry, observed: Source, per_row: bool) -> Source:
    """The result on x's stored axes, if it can be compared."""
    if not per_row and observed.shape != geometry.given:
        order = views.transposing(observed.shape, geometry.given)
        hint = f"; it would fit with its axes in the order {list(order)}" if order else ""
        reason = f"observed has shape {list(observed.shape)}, but must have the input's, {list(geometry.given)}{hint}"
        raise InputError(reason, operand="observed")
    if not dtypes.holds_numbers(observed.dtype):
        raise InputError(f"observed holds {dtypes.name_of(observed.dtype)}, but must hold floats", operand="observed")
    if not math.prod(geometry.given):
        raise InputError(f"shape {list(geometry.given)} has no entries, so there is nothing to compare", operand="x")
    return geometry.place_whole("observed", observed, per_row)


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


def _row_sums(tally: Tally) -> RowSums:
    least, most, dropped = (tally.largest.get(name, -math.inf) for name in ("negated_mass", "mass", "dropped_mass"))
    found = max(least, most) > -math.inf
    return RowSums(
        -least if found else None,
        most if found else None,
        tally.counts["failing_sums"],
        dropped if dropped >= 0 else None,
    )


def _summary(errors: Errors, causes: list[Cause], idle_rows: int) -> str:
    nans = wording.shared_nans(errors.both_nan)
    if not errors.failing_rows:
        idle = ", but every row is empty or NaN" * (idle_rows >= errors.rows and errors.finite_entries > 0)
        return f"{wording.agreement(errors)}{idle}{nans}."
    cause = " or ".join(cause.id for cause in causes) or "no known cause"
    return f"{wording.disagreement(errors, 'sum')}: {cause}{nans}."
