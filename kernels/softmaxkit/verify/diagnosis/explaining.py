"""The single faults whose replay reproduces a sample's observed values."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from softmaxkit.verify.diagnosis.causes import FORETOLD, Known, Table, fitting
from softmaxkit.verify.diagnosis.causes.replay import Match, Proof, Replay, match, mean_error
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.records import Cause

EQUAL, COMPARABLE = 1.1, 2.0  # ratios between the errors of two matches
SCREENED, SCREENED_ENTRIES = ("inexact-exp", "low-precision"), 1 << 13  # slow causes, first tried on so few
NEARER = 0.7
NEARLY = 4.0  # a share of the allowance that is too small to diagnose while the sums are unknown
NEGLIGIBLE = 0.02  # an error that is this small a share of the allowance tells no two matches apart


class Finding(NamedTuple):
    """A cause whose replay matched."""

    cause: Cause
    replay: Replay
    error: float | None  # None where the replay has an allowance of its own, which puts it on another scale

    @property
    def proof(self) -> Proof:
        return self.replay.proof


def explain(sample: Sample, among: Table) -> list[Finding]:
    """Those that fit equally well, best first."""
    if not sample.origin.effort.affords(sample):
        return []
    if sample.is_excerpt and not match(Replay(replace(sample, open_ended=True), "", limit=NEARLY)):
        # More than the sums is wrong, and a fault that changes the entries also changes the unread rest.
        sample = replace(sample, open_ended=True)
    if not sample.failing.any() or match(Replay(sample, "", limit=NEARLY if sample.open_ended else 1.0)):
        return []  # the failure is in the sums or outside the excerpt, and every harmless guess would match
    suspects = [known for known in among if known.serves(sample)]
    if sample.observed.size > 4 * SCREENED_ENTRIES and not sample.backward:
        few = sample.thinned(SCREENED_ENTRIES)
        suspects = [known for known in suspects if known.id not in SCREENED or any(map(match, known.replays(few)))]
    return _best([finding for known in suspects for finding in _best(_findings(known, sample))[:1]])


def cause_of(known: Known, replay: Replay) -> Cause:
    return Cause(known.id, replay.summary, known.fix, dict(replay.parameters), dict(replay.accept_with))


def _findings(known: Known, sample: Sample) -> list[Finding]:
    if not sample.telling.any() and known.id not in FORETOLD:
        return []  # zeros and NaN are what many faults leave
    matches = (found for found in map(match, known.replays(sample)) if found and _is_decisive(found, sample))
    return [
        Finding(cause_of(known, replay), replay, error if replay.allowed is None and not replay.is_recognised else None)
        for replay, error, _ in matches
    ]


def _is_decisive(found: Match, sample: Sample) -> bool:
    """A free parameter, a raised limit or a wider bound can make a slight failure match without being its cause."""
    replay = found.replay
    if replay.is_recognised:
        return True
    if found.worst > max(1.0, float(sample.shares.max()) / COMPARABLE):
        return False
    if not (sample.origin.shows_entries or sample.spoilt.any()):
        return _comes_nearer(replay, sample)
    same_rows = replay.sample.observed is sample.observed and replay.sample.options.op == sample.options.op
    if same_rows and replay.allowed is None and replay.sample.options.out_dtype == sample.options.out_dtype:
        unchanged = replay.sample.judged(sample.right)
        if unchanged.max() <= 1 or (replay.proof != Proof.EXACT and COMPARABLE * found.error > mean_error(unchanged)):
            return False
    return replay.proof != Proof.FITTED or COMPARABLE * found.error < mean_error(sample.shares)


def _comes_nearer(replay: Replay, sample: Sample) -> bool:
    """In the failing rows, and by one measure: a replay through values has a wider allowance than the right result."""
    if len(replay.sample.failing) != len(sample.failing):
        return True
    expected = np.broadcast_to(replay.sample.right if replay.expected is None else replay.expected, sample.seen.shape)
    sides = (replay.sample.part(sample.failing), expected), (sample.part(sample.failing), sample.right)
    after, before = (mean_error(np.abs(fitting.misfit_of(rows)(result[sample.failing]))) for rows, result in sides)
    return sample.open_ended or after <= NEARER * before / (1 + (replay.proof != Proof.EXACT) / 2)


def _best(findings: list[Finding]) -> list[Finding]:
    """Of those that fit about as well as any, the ones that had the least freedom: closest first, then as given."""
    findings = [found for found in findings if found.proof != Proof.PATTERN] or findings
    least = min((found.error for found in findings if found.error is not None), default=0.0)
    close = [found for found in findings if (found.error or 0.0) <= COMPARABLE * least + NEGLIGIBLE]
    simplest = [found for found in close if found.proof == min(other.proof for other in close)]
    return sorted(simplest, key=lambda found: (found.error or 0.0) > EQUAL * least + NEGLIGIBLE / 10)
