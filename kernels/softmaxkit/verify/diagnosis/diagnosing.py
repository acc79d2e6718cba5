"""Why a check failed: the simplest account that replays to the observed values, and the failure's pattern."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import numpy.ma  # np.median and np.unique would import it later, where a fork could catch them
import numpy.polynomial

from softmaxkit.dtypes import F32
from softmaxkit.verify.bound.judging import Judge
from softmaxkit.verify.diagnosis import looks, pairs
from softmaxkit.verify.diagnosis.causes import FIXES, KNOWN, Table, precision
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, match
from softmaxkit.verify.diagnosis.causes.sample import Origin, Sample
from softmaxkit.verify.diagnosis.causes.sampling import sample_of
from softmaxkit.verify.diagnosis.evidence import Diagnosis, Evidence
from softmaxkit.verify.diagnosis.explaining import explain
from softmaxkit.verify.precision import precision_of
from softmaxkit.verify.records import Cause

ROUGH = precision_of(F32)._replace(eps=1e-5)
GROSS = 4.0  # times a rough allowance
FEWEST_PARTIAL = 12  # values that a fault of only some rows must account for


def diagnose(evidence: Evidence) -> Diagnosis:
    with np.errstate(all="ignore"):
        sample = sample_of(Origin(evidence, judge_of(evidence)))
        causes = causes_of(sample, KNOWN)
        return Diagnosis(causes, *looks.pattern_of(sample, causes))


def judge_of(evidence: Evidence) -> Judge:
    return Judge(evidence.options, evidence.inputs, evidence.observed.dtype, evidence.tolerance)


def causes_of(sample: Sample, known: Table) -> list[Cause]:
    return _with_grid(sample.origin.evidence, next(filter(None, _accounts(sample, known)), []))


def _accounts(sample: Sample, known: Table) -> Iterator[list[Cause]]:
    """From the simplest on. Most are empty."""
    if np.isnan(sample.seen[sample.failing & sample.empty[:, 0]]).any():
        yield _in_different_rows(sample, known)
    yield _causes(sample, known)
    yield _in_failing_rows(sample, known)
    yield _in_different_rows(sample, known)
    coarse = _coarsely(sample)
    if coarse:
        yield _unaccepted(_causes(coarse, known, Proof.FITTED))
    yield pairs.explain_pair(sample, known)
    if coarse:
        yield _unaccepted(pairs.explain_pair(coarse, known))


def _coarsely(sample: Sample) -> Sample | None:
    """Beside a gross fault, a kernel may round its scores to 16 bits, or have a quick exp. Neither should hide it."""
    narrow, tolerance = sample.origin.evidence.narrow_input, sample.tolerance
    if sample.origin.shows_entries and sample.eps_out < ROUGH.eps and not sample.backward and _is_only_sums(sample):
        return None  # Within each row it is exact, so it does neither, and a wider bound would only admit wrong causes.
    if narrow and not sample.origin.evidence.tolerance.compute:
        tolerance = replace(tolerance, compute=narrow.name)  # type: ignore[arg-type]
    elif sample.eps_out < ROUGH.eps and tolerance.is_derived and not tolerance.found:
        tolerance = replace(tolerance, found=ROUGH, compute="f32")
    else:
        return None
    evidence = replace(sample.origin.evidence, tolerance=tolerance)
    origin = replace(sample.origin, evidence=evidence, judge=judge_of(evidence))
    coarse = replace(sample, origin=origin, tolerance=tolerance).reassessed()
    return coarse if coarse.shares.max() >= (GROSS if origin.shows_entries else GROSS / 3) else None


def _unaccepted(causes: list[Cause]) -> list[Cause]:
    return [cause._replace(accept_with={}) for cause in causes]


def _causes(sample: Sample, known: Table, weakest: Proof = Proof.PATTERN) -> list[Cause]:
    return [finding.cause for finding in explain(sample, known) if finding.proof <= weakest]


def _in_failing_rows(sample: Sample, known: Table) -> list[Cause]:
    failing = sample.part(sample.failing)
    if sample.failing.all() or np.count_nonzero(failing.telling & (failing.shares > 1)) < FEWEST_PARTIAL:
        return []
    # A fault of the sum has one value in each row to go by.
    causes = _causes(failing, known, Proof.FITTED) if len(failing.failing) > 2 or not _is_only_sums(failing) else []
    return [
        one._replace(summary=f"in the failing rows only, {one.summary}", accept_with={}, partial=True) for one in causes
    ]


def _is_only_sums(sample: Sample) -> bool:
    return match(Replay(replace(sample, open_ended=True), "")) is not None


def _in_different_rows(sample: Sample, known: Table) -> list[Cause]:
    """Rows that are empty, or hold no numbers, go wrong in a way of their own, which must not hide a second fault."""
    for apart in (sample.empty[:, 0], sample.spoilt | ~sample.telling.any(1)):
        apart = apart & sample.failing
        if apart.any() and (sample.failing & ~apart).any() and (first := _causes(sample.part(~apart), known)):
            second = _causes(sample.part(apart | ~sample.failing), known)
            if (
                second
                and first[0].id not in (second[0].id, "unwritten-rows")
                and second[0].id in ("empty-rows", "masked-block", "no-max-shift")
            ):
                return pairs.together(first, second)
    return []


def _with_grid(evidence: Evidence, causes: list[Cause]) -> list[Cause]:
    """A result on a coarse grid was either right at that precision, or has been diagnosed at it."""
    if evidence.coarse_grid is None:
        return causes
    own = precision.of_grid(evidence.coarse_grid)
    own = own._replace(fix=FIXES[own.id])
    if evidence.tolerance.found is None:
        return [own]
    if not causes or any(cause.id == own.id for cause in causes):
        return [
            cause._replace(accept_with=cause.accept_with and cause.accept_with | own.accept_with) for cause in causes
        ]
    restated = [
        cause._replace(accept_with=cause.accept_with and own.accept_with and cause.accept_with | own.accept_with)
        for cause in causes
    ]
    return [*restated, own._replace(accept_with={}, also=True)]
