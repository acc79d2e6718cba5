"""The pattern of a failed check's sample."""

from dataclasses import replace

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis import patterns
from softmaxkit.verify.diagnosis.causes import fitting, sampling, traits
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.diagnosis.patterns import LOOK_AT, moves, residuals
from softmaxkit.verify.diagnosis.patterns.residuals import Residuals
from softmaxkit.verify.records import Cause, Pattern, PatternKind, Plot

MOVING_CAUSES = ("permuted-layout", "wrong-stride")
IMPLIED: dict[str, PatternKind] = {"inexact-exp": "by-logit", "softcap": "by-logit", "wrong-bias": "by-position"}
MOST_SORTED = 1 << 17  # entries of a tensor whose values are all looked for elsewhere in it


def pattern_of(sample: Sample, causes: list[Cause]) -> tuple[Pattern, Plot]:
    failing = sample.part(sample.failing)
    rows, shared = _residuals(failing), traits.shared_by_failing(sample)
    moved = next((f"it {cause.summary}" for cause in causes[:1] if cause.id in MOVING_CAUSES), None)
    if not (moved or sample.options.operation.per_row):
        moved = _moved(failing, rows)
    pattern, plot = patterns.read(rows, sample.origin.evidence.failure.where, moved, shared and f"; {shared}")
    if pattern.kind == "scattered" and causes and (kind := IMPLIED.get(causes[0].id)):
        pattern = Pattern(
            kind, "too few entries to show a curve, but the cause's has this kind", LOOK_AT[kind], pattern.where
        )
    return pattern, plot


def _residuals(sample: Sample) -> Residuals:
    right, seen = sample.right, sample.seen
    measures = [fitting.residual_of(sample)]
    rounding = sample.rounding_of(np.fmax(np.abs(right), np.abs(seen)))
    if sample.backward:
        measures.append(residuals.ratio(right, seen, 1 / fitting.weights(sample)))
    measures.append(residuals.difference(right, seen, rounding))
    logit, name = (sample.z, "logit") if sample.takes_logits else (sample.log_y, "log-probability")
    by_position = [sample.wide("bias")] * ("bias" in sample.inputs)
    if len(sample.indices) > 1:
        by_position.append((sample.indices[-1] - sample.indices[-2]).astype(float))
    return Residuals(
        right, seen, sample.shares > 1, measures, logit, name, sample.columns, sample.nothing, tuple(by_position)
    )


def _moved(sample: Sample, rows: Residuals) -> str | None:
    origin, problem = sample.origin, sample.origin.evidence.problem

    def recognise(number: int, entries: Array, candidates: Array) -> Array:
        """By proportions alone, which need neither the candidates' sums nor their masks."""
        columns = sample.columns[entries]
        indices = sampling.indices_of(problem.shape, problem.axes, candidates, columns)
        others = sampling.read_entries(origin, indices, np.ones(len(candidates), bool), columns, sample.length)
        seen = np.broadcast_to(sample.observed[number, entries], others.observed.shape)
        others = replace(others, observed=seen, open_ended=True, keeps={}).given(mask=None, sinks=None)
        weight = fitting.weights(others)
        left = fitting.departure(others, fitting.anchored(others, others.right, fewest=1)) * weight
        return np.asarray((np.abs(left) < fitting.leeway(others)).all(1) & (weight > 0).all(1))

    found = moves.within_rows(rows) or moves.between_rows(rows, sample.firsts, problem.row_shape, recognise)
    if found or problem.size > MOST_SORTED or sample.is_excerpt:
        return found
    firsts = np.argwhere(np.ones(problem.row_shape, bool))
    whole = sampling.read_rows(origin, problem.axes, firsts, np.ones(len(firsts), bool))
    is_moved = moves.holds_the_same(whole.right.ravel(), whole.seen.ravel(), float(sample.rounding_of(np.ones(()))))
    return "the tensor holds the right values in other places" if is_moved else None
