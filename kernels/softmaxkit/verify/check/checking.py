"""`check`: the verdict on a result, at the precision that it shows and with the habits that are right."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from softmaxkit import dtypes, imports
from softmaxkit.binding import Geometry, bind
from softmaxkit.errors import InputError
from softmaxkit.options import Options
from softmaxkit.sources import Shape, Source
from softmaxkit.streaming import Limits, Progress, unwatched
from softmaxkit.verify import wording
from softmaxkit.verify.check.reproduction import Reproduction, reproduce
from softmaxkit.verify.check.walk import Accepted, Run, Walk, Walked
from softmaxkit.verify.comparing import glimpses, views
from softmaxkit.verify.comparing.tally import Tally
from softmaxkit.verify.diagnosis.evidence import AsStored, Diagnosis, Evidence, Failure
from softmaxkit.verify.precision import Precision, declared_by, precision_of
from softmaxkit.verify.records import EmptyRows, RowSums, Verdict
from softmaxkit.verify.tolerance import Tolerance

EXP_OVERFLOWS = {"f32": 88.8, "f64": 709.8}
COARSEST_PRINTED = 1.01e-3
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
        tolerance = as_declared(tolerance, observed, inputs)
        placed, self.blocked = _placed(geometry, observed, per_row), None
        if geometry.blocking:
            bind(options, inputs)
            self.blocked = AsStored(options, inputs, observed)
            inputs, placed = views.unblocked(geometry, inputs), views.logical(geometry, placed)
            options = replace(options, layout=None, channels=None)
        self.walk = Walk(options, inputs, placed, tolerance)
        self.problem = self.walk.judge.problem
        if rows:
            self.walk = replace(self.walk, rows=views.counted_rows(rows, self.problem.shape, self.problem.axes))

    def verdict(
        self, limits: Limits, progress: Progress = unwatched, *, with_maps: bool = False, independent: bool = False
    ) -> Verdict:
        """An `independent` check is of a result just computed: nothing is found out, and NumPy gives the right one."""

        def run(walk: Walk) -> Walked:
            return walk.run(limits, progress, with_maps, independent)

        shown = None if independent else self._found()
        found = shown and shown.precision
        is_own = shown is not None and shown.is_proven and self._holding(proven=True) == found
        walked = self._at_precision(run, found, is_own)
        is_own = is_own and walked.walk.tolerance.found is not None
        notes = []
        if found and walked.walk.tolerance.found:
            notes.append(wording.found_precision(found, self.walk.observed.dtype, is_own))
        if not walked.failing_rows:
            return self._record(walked, notes, Diagnosis([], None))
        base = walked.walk
        # On a grid that was only found, nothing may pass.
        has_habits = not independent and (is_own or base.tolerance.found == self.walk.tolerance.found)
        if has_habits and (habit := self._habit(walked, run)):
            walked, notes = habit.walked, [*notes, habit.note]
        if not walked.failing_rows:
            return self._record(walked, notes, Diagnosis([], None))
        diagnosis = self._diagnosis(base, walked, None if is_own else found)
        if has_habits and not diagnosis.causes:
            return self._with_wider_logits(base, walked, run, notes, diagnosis)
        return self._record(walked, notes, diagnosis)

    def reproduction(self, failing_rows: Sequence[Shape]) -> Reproduction:
        return reproduce(self.walk, failing_rows)

    def _habit(self, walked: Walked, run: Run) -> Accepted | None:
        with imports.guarded():  # a pass needs none of these
            from softmaxkit.verify.check import habits

        return habits.replayed(walked, run, self._narrow_input(proven=True))

    def _with_wider_logits(self, base: Walk, walked: Walked, run: Run, notes: list[str], found: Diagnosis) -> Verdict:
        """Judge a failure that has no cause: the runtime may have kept wider logits than the ones that were saved."""
        with imports.guarded():
            from softmaxkit.verify.check import wider_logits

        narrow = self._narrow_input(proven=True)
        if narrow and (habit := wider_logits.accepted(base, walked, run, narrow)):
            return self._record(habit.walked, [*notes, habit.note], Diagnosis([], None))
        if narrow and wider_logits.could_explain(base, walked, narrow):
            # A fit that is free to move every logit matches many faults too. Their errors have a pattern.
            if found.pattern and found.pattern.kind == "scattered":
                found = found._replace(causes=[wider_logits.cause(narrow)])
            else:
                notes = [*notes, wider_logits.doubt(narrow)]
        return self._record(walked, notes, found)

    def _diagnosis(self, base: Walk, walked: Walked, grid: Precision | None) -> Diagnosis:
        with imports.guarded():
            from softmaxkit.verify.diagnosis.diagnosing import diagnose

        return diagnose(self._evidence(base, walked, grid))

    def _holding(self, proven: bool) -> Precision:
        """Return the precision of the input's values. See `holding`."""
        return holding(self.walk.inputs["x"], proven)

    def _found(self) -> glimpses.Found | None:
        """Return the precision that the result's values show, if it is coarser than the one that is stated."""
        if self.walk.tolerance.found or not self.walk.tolerance.is_derived:
            return None
        found = glimpses.found_precision(self.walk.observed)
        return (
            found if found and (found.precision.eps > self.walk.judge.out.eps or found.precision.is_uniform) else None
        )

    def _narrow_input(self, proven: bool) -> Precision | None:
        held = self._holding(proven)
        return held if held.dtype is not None and held.dtype.itemsize == 2 else None

    def _at_precision(self, run: Run, found: Precision | None, is_own: bool) -> Walked:
        """Walk at the precision found, since a fault beyond it is the worse one. Without one, the grid is the fault.

        `is_own` says that input and result are of one narrow type, and were only saved in a wider one. Then the
        result may pass at that precision, provided that the walk finds every value to be of that type.
        """
        if found:
            observed = glimpses.OnGrid(self.walk.observed, found)
            tolerance = replace(self.walk.tolerance, found=found)
            walked = run(replace(self.walk, observed=observed, tolerance=tolerance))
            if observed.holds if is_own else walked.failing_rows:
                return walked
        return run(self.walk)

    def _evidence(self, base: Walk, walked: Walked, grid: Precision | None) -> Evidence:
        return Evidence(
            options=base.options,
            inputs=base.inputs,
            problem=bind(base.options, base.inputs)[0],
            observed=self.walk.observed,
            tolerance=base.tolerance,
            failure=Failure.of(walked.tally, walked.witnesses),
            highest_logit=walked.tally.largest.get("peak", 0.0),
            blocked=self.blocked,
            coarse_grid=grid,
            narrow_input=self._narrow_input(proven=False),
        )

    def _record(self, walked: Walked, notes: list[str], diagnosis: Diagnosis) -> Verdict:
        tally, judge, x = walked.tally, walked.walk.judge, self.walk.inputs["x"]
        errors, problem = tally.errors(), self.problem
        direction, pattern = " backward" * problem.backward, diagnosis.pattern or wording.nothing_compared(errors)
        is_inferred = walked.walk.tolerance.found != self.walk.tolerance.found or judge.out.dtype is None
        idle_rows = tally.counts["empty"] + tally.counts["nan_rows"]
        return Verdict(
            passed=not errors.failing_rows and errors.finite_entries > 0,
            summary=wording.verdict(errors, diagnosis.causes, pattern, idle_rows, judge.out if is_inferred else None),
            causes=diagnosis.causes,
            pattern=pattern,
            plots=(diagnosis.plot,) if diagnosis.plot else (),
            notes=(
                *wording.declared_precision(self.walk.tolerance, errors),
                *notes,
                *wording.short_digits(errors, self.walk.observed.dtype),
            ),
            errors=errors,
            row_sums=_row_sums(tally) if judge.has_mass else None,
            empty_rows=EmptyRows(tally.counts["empty"], tally.counts["uniform"]),
            nan_rows=tally.counts["nan_rows"],
            unexercised=tuple(self._unexercised(tally)),
            compute=dtypes.name_of(judge.compute_dtype),
            precision=judge.out.name,
            case=f"{problem.options.op}{direction} of {dtypes.name_of(x.dtype)} {list(x.shape)}",
            failing_rows=walked.witnesses.failing,
            maps=tally.canvas.maps if tally.canvas else None,
        )

    def _unexercised(self, tally: Tally) -> Iterator[str]:
        problem = self.problem
        if problem.takes_logits:
            limit = EXP_OVERFLOWS.get(dtypes.name_of(self.walk.judge.compute_dtype), EXP_OVERFLOWS["f32"])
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


def as_declared(tolerance: Tolerance, observed: Source, inputs: Mapping[str, Source]) -> Tolerance:
    """With the precision of codes and printed digits. Inputs with only a few digits count as exact."""
    declared = filter(None, (declared_by(inputs[name]) for name in ("x", "dy") if name in inputs))
    rounded = [one for one in declared if not one.coding and max(one.eps, one.floor) <= COARSEST_PRINTED]
    return replace(
        tolerance, found=declared_by(observed), printed=reduce(Precision.coarser, rounded) if rounded else None
    )


def holding(source: Source, proven: bool) -> Precision:
    """Return the precision of a tensor's values. A pass may rest only on a `proven` one, a diagnosis on any."""
    found = glimpses.found_precision(source)
    return found.precision if found and (found.is_proven or not proven) else precision_of(source.dtype)


def _placed(geometry: Geometry, observed: Source, per_row: bool) -> Source:
    """The result on x's stored axes, if it can be compared."""
    if not per_row and observed.shape != geometry.given:
        order = views.transposing(observed.shape, geometry.given)
        hint = f"; it would fit with its axes in the order {list(order)}" if order else ""
        if observed.shape in (geometry.row_shape, tuple(np.delete(geometry.stored, geometry.stored_reduced))):
            hint = "; it would fit a logsumexp"
        reason = f"observed has shape {list(observed.shape)}, but must have the input's, {list(geometry.given)}{hint}"
        raise InputError(reason, operand="observed")
    if not dtypes.holds_numbers(observed.dtype):
        advice = "; if they are codes, pass Quantised(codes, scale, zero_point)" * (observed.dtype.kind in "iu")
        reason = f"observed holds {dtypes.name_of(observed.dtype)}, but must hold floats{advice}"
        raise InputError(reason, operand="observed")
    if not math.prod(geometry.given):
        raise InputError(f"shape {list(geometry.given)} has no entries, so there is nothing to compare", operand="x")
    return geometry.place_whole("observed", observed, per_row)


def _row_sums(tally: Tally) -> RowSums:
    least, most, dropped = (tally.largest.get(name, -math.inf) for name in ("negated_mass", "mass", "dropped_mass"))
    found = max(least, most) > -math.inf
    return RowSums(
        -least if found else None,
        most if found else None,
        tally.counts["failing_sums"],
        dropped if dropped >= 0 else None,
    )
