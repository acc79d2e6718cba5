"""Why attention's output is wrong, or its log-sum-exp."""

from dataclasses import replace

import numpy as np

from softmaxkit.binding import bind
from softmaxkit.dtypes import Array
from softmaxkit.sources import InMemory, Region, Source
from softmaxkit.verify.attention import causes, habits
from softmaxkit.verify.attention.heads import Order, rows_of
from softmaxkit.verify.attention.origin import ReadingOrigin
from softmaxkit.verify.attention.sample import AttentionSample
from softmaxkit.verify.attention.walk import AttentionWalk, shares_within
from softmaxkit.verify.diagnosis import diagnosing, patterns
from softmaxkit.verify.diagnosis.causes import fitting, traits
from softmaxkit.verify.diagnosis.causes.sampling import sample_of
from softmaxkit.verify.diagnosis.evidence import Diagnosis, Evidence
from softmaxkit.verify.diagnosis.patterns import LOOK_AT, residuals
from softmaxkit.verify.diagnosis.patterns.residuals import Residuals
from softmaxkit.verify.records import Cause, Pattern, PatternKind, Plot

MOST_KEYS = 1 << 18  # of a row that is replayed
MOST_SEARCHED, NEIGHBOURS = 1 << 13, 32  # keys, and queries on either side, for a row that lies elsewhere
EXPLAINED = 0.5  # of the errors, by a slope
LSE_EPS = 1e-4  # that a replay of the log-sum-exp may be off by: the scores' own error is no part of its bound
OF_OUTPUTS: dict[PatternKind, str] = {
    "scattered": "the weights of those rows (the mask, the bias, a merge of blocks), the keys that are read, or a race",
    "by-position": "the channels: their tail, their stride, or their order",
}


def diagnose(evidence: Evidence, walk: AttentionWalk, other: tuple[AttentionWalk, Order] | None) -> Diagnosis:
    """`other` is the same check in the other order of axes, if the shapes allow that."""
    with np.errstate(all="ignore"):
        if other and _passes(other[0]):
            summary, order = f"is right if the axes of all tensors are {other[1]}", {"order": other[1]}
            pattern = Pattern("misplaced", f"it {summary}", LOOK_AT["misplaced"], evidence.failure.where)
            return Diagnosis([Cause("axis-order", summary, causes.FIXES["axis-order"], order, order)], pattern)
        if evidence.problem.row_length > MOST_KEYS:
            return Diagnosis([], *_pattern_of_outputs(walk, evidence, evidence.failure.failing_rows[:2], ""))
        unseen = InMemory(np.broadcast_to(np.zeros((), walk.observed.dtype), walk.heads.shape))
        evidence = replace(evidence, observed=unseen)
        sample = sample_of(ReadingOrigin(evidence, diagnosing.judge_of(evidence), walk=walk))
        assert isinstance(sample, AttentionSample)
        found = diagnosing.causes_of(sample, causes.KNOWN)
        return Diagnosis(found, *_pattern_of(sample, found))


def of_lse(evidence: Evidence, lse: Source) -> Diagnosis:
    options = replace(evidence.options, op="logsumexp", out_dtype=None)
    tolerance = replace(evidence.tolerance, found=diagnosing.ROUGH._replace(eps=LSE_EPS), rtol=None, atol=None)
    problem = bind(options, evidence.inputs)[0]
    found = diagnosing.diagnose(replace(evidence, options=options, problem=problem, observed=lse, tolerance=tolerance))
    # Any other option would fail the output, which is right.
    accepting = [
        one._replace(accept_with={"lse_base": "2"} if one.parameters.get("base") == 2 else {}) for one in found.causes
    ]
    return found._replace(causes=accepting)


def _passes(walk: AttentionWalk) -> bool:
    """On a few queries at either end."""
    last = tuple(length - 1 for length in walk.heads.shape)
    return all(walk.shares_of(region).max() <= 1 for region in habits.around(walk, (last, (0, 0, 0, 0))))


def _pattern_of(sample: AttentionSample, found: list[Cause]) -> tuple[Pattern, Plot]:
    walk, evidence, shared = sample.origin.walk, sample.origin.evidence, traits.shared_by_failing(sample)
    rows = tuple(map(tuple, sample.firsts[sample.failing].tolist()))
    pattern, plot = _pattern_of_outputs(walk, evidence, rows, shared and f"; {shared}")
    if pattern.kind in ("non-finite", "row-factor", "support"):
        return pattern, plot
    moved = next((f"it {one.summary}" for one in found[:1] if one.id in ("axis-order", "head-mapping")), None)
    moved = moved or (None if found else _moved(walk, rows[0]))
    kind, summary = ("misplaced", moved) if moved else _of_weights(sample.part(sample.failing)) or (None, "")
    return Pattern(kind, summary, LOOK_AT[kind], pattern.where) if kind else pattern, plot  # type: ignore[index,arg-type]


def _pattern_of_outputs(
    walk: AttentionWalk, evidence: Evidence, rows: tuple[tuple[int, ...], ...], shared: str
) -> tuple[Pattern, Plot]:
    regions = [tuple(slice(at, at + 1) for at in row[:3]) for row in rows]
    outputs = [rows_of(walk.observed, *region) for region in regions]
    rights = [walk.right(region, output) for region, output in zip(regions, outputs, strict=True)]
    observed, expected, allowed = (
        np.vstack([one[0, 0] for one in side])
        for side in (outputs, [right.output for right in rights], [right.allowed for right in rights])
    )
    measures = [residuals.ratio(expected, observed, allowed), residuals.difference(expected, observed, allowed)]
    wrong, channels = shares_within(observed, expected, allowed) > 1, np.arange(observed.shape[1])
    read = Residuals(expected, observed, wrong, measures, expected, "right output", channels, 0.0)
    pattern, plot = patterns.read(read, evidence.failure.where, None, shared)
    return pattern._replace(look_at=OF_OUTPUTS.get(pattern.kind, pattern.look_at)), plot


def _of_weights(rows: AttentionSample) -> tuple[PatternKind, str] | None:
    """The pattern of the probabilities, where the output shows one."""
    if ((rows.seen == 0) != (rows.right == 0))[rows.weight.any(1)].any():
        return "support", "the rows start or end at other keys"
    misfit = fitting.misfit_of(rows)
    logits = np.where(np.isfinite(rows.z), rows.z, 0.0)
    bases: dict[PatternKind, tuple[Array, str]] = {
        "by-logit": (logits, "logit"),
        "by-position": (
            rows.wide("bias") + 0 * logits if "bias" in rows.inputs else rows.columns / rows.length,
            "key's position",
        ),
    }
    left = {}
    for kind, (basis, _) in bases.items():
        if (slopes := fitting.row_slopes(rows, basis)) is not None:
            left[kind] = float(np.abs(misfit(rows.with_logits(rows.z + slopes * basis).right)).sum())
    best = min(left, key=left.__getitem__, default=None)
    if best is None or not left[best] < EXPLAINED * np.abs(misfit(rows.right)).sum():
        return None
    return best, f"most of the error is that of weights which are off by a function of the {bases[best][1]}"


def _moved(walk: AttentionWalk, row: tuple[int, ...]) -> str | None:
    """Looks for a failing row's output among those of other batches, heads and nearby queries."""
    (batches, heads, queries, keys), own = walk.heads.shape, tuple(slice(at, at + 1) for at in row[:3])
    seen, near = rows_of(walk.observed, *own), slice(max(0, row[2] - NEIGHBOURS), min(queries, row[2] + NEIGHBOURS))
    regions: list[Region] = [
        (*own[:2], near),
        (own[0], slice(0, heads), own[2]),
        (slice(0, min(batches, 16)), *own[1:]),
    ]
    for region in regions if keys <= MOST_SEARCHED and seen.size > 2 else ():
        right = walk.right(region, seen)
        for place in np.argwhere(shares_within(seen, right.output, right.allowed).max(3) <= 1)[:1].tolist():
            other = [part.start + at for part, at in zip(region, place, strict=True)]
            return f"the right results lie in other rows: row {list(row[:3])} holds that of {other}"
    return None
