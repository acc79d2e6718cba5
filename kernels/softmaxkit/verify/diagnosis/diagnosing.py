"""Why a check failed: the known faults whose replay reproduces the observed values."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.ma  # np.median and np.unique would import it later, where a fork could catch them

from softmaxkit.verify.diagnosis.causes import KNOWN, Known
from softmaxkit.verify.diagnosis.causes.replay import Match, Proof, Replay, match, mean_error
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.diagnosis.causes.sampling import sample_of
from softmaxkit.verify.diagnosis.evidence import Evidence
from softmaxkit.verify.records import Cause

EQUAL, COMPARABLE = 1.1, 2.0  # ratios between the errors of two matches
NEARLY = 4.0  # a share of the allowance that is too small to diagnose while the sums are unknown
NEGLIGIBLE = 0.02  # an error that is this small a share of the allowance tells no two matches apart


class Finding(NamedTuple):
    """A cause whose replay matched."""

    cause: Cause
    proof: Proof
    error: float | None  # None where the replay has an allowance of its own, which puts it on another scale


def diagnose(evidence: Evidence) -> list[Cause]:
    """The causes that fit, best first."""
    with np.errstate(all="ignore"):
        sample = sample_of(evidence)
        if np.isnan(sample.seen[sample.failing & sample.empty[:, 0]]).any():
            return _explain_apart(sample) or _explain(sample)
        return _explain(sample) or _explain_apart(sample)


def _explain(sample: Sample) -> list[Cause]:
    if sample.is_excerpt and not match(Replay(replace(sample, open_ended=True), "", limit=NEARLY)):
        # More than the sums is wrong, and a fault that changes the entries also changes the unread rest.
        sample = replace(sample, open_ended=True)
    if match(Replay(sample, "", limit=NEARLY if sample.open_ended else 1.0)):
        return []  # the failure is in the sums or outside the excerpt, and every harmless guess would match
    findings = [finding for known in KNOWN if known.serves(sample) for finding in _best(_findings(known, sample))[:1]]
    return [finding.cause for finding in _best(findings)]


def _explain_apart(sample: Sample) -> list[Cause]:
    """Empty rows go wrong in a way of their own, which must not hide a second fault."""
    empty = sample.failing & sample.empty[:, 0]
    if not empty.any() or not (sample.failing & ~empty).any():
        return []
    first, second = _explain(sample.part(~empty)), _explain(sample.part(empty | ~sample.failing))
    second = [cause for cause in second if cause.id == "empty-rows"]
    if not (first and second):
        return []
    both = first[0].accept_with and first[0].accept_with | second[0].accept_with
    return [cause._replace(accept_with=both if cause in (first[0], second[0]) else {}) for cause in first + second]


def _findings(known: Known, sample: Sample) -> list[Finding]:
    findings = []
    for found in map(match, known.replays(sample)):
        if found and _is_decisive(found, sample):
            replay = found.replay
            cause = Cause(known.id, replay.summary, known.fix, dict(replay.parameters), dict(replay.accept_with))
            findings.append(Finding(cause, replay.proof, found.error if replay.allowed is None else None))
    return findings


def _is_decisive(found: Match, sample: Sample) -> bool:
    """A free parameter or a raised limit can turn a slight failure into a match without being its cause."""
    if found.worst > max(1.0, float(sample.shares.max()) / COMPARABLE):
        return False
    return found.replay.proof != Proof.FITTED or COMPARABLE * found.error < mean_error(sample.shares)


def _best(findings: list[Finding]) -> list[Finding]:
    """Of those that fit about as well as any, the ones that had the least freedom: closest first, then as given."""
    findings = [found for found in findings if found.proof != Proof.PATTERN] or findings
    least = min((found.error for found in findings if found.error is not None), default=0.0)
    close = [found for found in findings if (found.error or 0.0) <= COMPARABLE * least + NEGLIGIBLE]
    simplest = [found for found in close if found.proof == min(other.proof for other in close)]
    return sorted(simplest, key=lambda found: (found.error or 0.0) > EQUAL * least + NEGLIGIBLE / 10)
