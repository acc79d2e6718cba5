"""Two faults at once: take the replays that mend the most, and explain what each leaves."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.causes import Table, fitting
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.diagnosis.explaining import Finding, cause_of, explain
from softmaxkit.verify.records import Cause

LEAST_GAIN = 0.2  # of one kind of misfit, that a first fault must mend
FEWEST_WRONG = 6  # entries
MOST_TRIED = 8  # first faults
RANKED_ENTRIES = 1 << 14  # of a sample on which every first fault is tried
READ_AGAIN = ("permuted-layout", "wrong-stride", "head-mapping", "axis-order")  # and so would undo a first fault
READ_WITH_OPTIONS = ("wrong-axis", "flattened-axes")
F16_RANGE, F32_RANGE = 10.0, 60.0  # of peaks, well within which exp needs no shift
UNRELATED = 16.0  # the misfit of a value that says nothing


class Misfit(NamedTuple):
    """Each is blind to the faults that the others show, so that one fault can be mended while another remains."""

    support: float  # entries that are a number on one side only
    proportions: float  # within rows
    values: float
    mass: float  # rows that don't sum to 1

    @classmethod
    def of(cls, sample: Sample) -> Misfit:
        if not sample.origin.shows_entries:
            errors = np.abs(fitting.misfit_of(sample)(sample.right))
            return cls(0.0, 0.0, float(np.log1p(np.maximum(errors - 1, 0)).mean()), 0.0)
        right, weight = sample.right, fitting.weights(sample)
        dropped = right == sample.nothing if sample.backward else sample.log_y == -np.inf
        visible = ~dropped & np.isfinite(right) & (np.abs(right) > 4 * sample.floor if sample.nothing == 0 else True)
        support = np.where(sample.telling, dropped | ~np.isfinite(right), visible & ~np.isnan(sample.seen))
        support = sample.or_excused(support, False)
        gaps = [fitting.departure(sample, expected) * weight for expected in (fitting.anchored(sample, right), right)]
        proportions, values = (
            float(np.log1p(np.maximum(np.abs(gap[weight > 0]) - 1, 0)).mean()) if weight.any() else UNRELATED
            for gap in gaps
        )
        unsummed = 0.0 if sample.backward else float((~(abs(np.exp(sample.log_seen).sum(1) - 1) < 0.02)).mean())
        return cls(float(support.mean()), proportions, values, unsummed)

    def gains(self, before: Misfit) -> list[float]:
        return [
            (old - new) / max(old, new, 1e-9) * (max(old, new) > least)
            for old, new, least in zip(before, self, NEGLIGIBLE, strict=True)
        ]


NEGLIGIBLE = Misfit(0.0, 0.02, 0.02, 0.0)


def explain_pair(sample: Sample, table: Table) -> list[Cause]:
    if sample.open_ended or np.count_nonzero(sample.shares > 1) < FEWEST_WRONG:
        return []  # two faults can be bent to fit so little
    best: tuple[tuple[int, float], list[Cause]] | None = None
    for first, rest in islice(_first_faults(sample, table), MOST_TRIED):
        barred = (first.cause.id, *READ_AGAIN, *READ_WITH_OPTIONS * (rest.inputs is not sample.inputs))
        for second in explain(rest.reassessed(), tuple(known for known in table if known.id not in barred))[:1]:
            rank = (first.proof + second.proof, second.error or 0.0)
            if rank[0] < 2 * Proof.PATTERN and (best is None or rank < best[0]):
                best = rank, together([first.cause], [second.cause])
        if best and best[0][0] <= Proof.FITTED:
            break
    return best[1] if best else []


def together(first: list[Cause], second: list[Cause]) -> list[Cause]:
    """Either list may hold alternatives. Only both leading causes' options make the check pass."""
    both = first[0].accept_with and second[0].accept_with and first[0].accept_with | second[0].accept_with
    return [first[0]._replace(accept_with=both), second[0]._replace(accept_with=both, also=True)]


def _first_faults(sample: Sample, among: Table) -> Iterator[tuple[Finding, Sample]]:
    """The likeliest first, each with the sample that is left to explain."""
    if sample.observed.size > RANKED_ENTRIES:
        likely = [finding.cause.id for finding in _nearer(sample.thinned(RANKED_ENTRIES // 4), among)[:2]]
        among = tuple(known for known in among if known.id in likely)
    for relaxed in _relaxed(sample):
        for finding in explain(relaxed, tuple(known for known in among if known.id not in READ_AGAIN))[:2]:
            if rest := _left_by(finding.replay, relaxed, sample):
                yield finding, rest
    for finding in _nearer(sample, among):
        yield finding, replace(finding.replay.sample, loose=False)


def _relaxed(sample: Sample) -> Iterator[Sample]:
    """Blind to what one kind of second fault does: spoiling some rows, or also entries, or changing the sums."""
    wrong, seen = sample.shares > 1, sample.seen
    rows = np.broadcast_to((_spoilt_rows(sample) & sample.failing)[:, None], wrong.shape)
    unwritten = (seen == seen[0]).all(0) & wrong.any(0) & (len(seen) > 2)
    entries = rows | unwritten | (wrong & ~sample.telling)
    for excused, open_ended in product([rows, entries][: 1 + bool((entries != rows).any())], (False, True)):
        if (wrong & ~excused).any() and (excused.any() or open_ended):
            relaxed = replace(sample, excused=excused if excused.any() else None).reassessed()
            yield replace(relaxed, open_ended=open_ended)


def _spoilt_rows(sample: Sample) -> Array:
    """Those that hold nothing of their input, and those whose input is out of the ordinary, if others' is not."""
    seen, right = sample.seen, sample.right
    junk = (np.abs(seen - right) > 4 * np.abs(right).max(initial=1.0, where=np.isfinite(right))).mean(1) > 0.5
    flat = (seen == seen[:, :1]).all(1) & (sample.length > 2)
    spoilt = junk | flat | sample.empty[:, 0] | ~sample.telling.any(1)
    extreme = ~(np.abs(sample.peak[:, 0]) < (F16_RANGE if sample.floor > 1e-9 else F32_RANGE))
    return np.asarray(spoilt if (spoilt | extreme).all() or not sample.takes_logits else spoilt | extreme)


def _left_by(replay: Replay, relaxed: Sample, sample: Sample) -> Sample | None:
    if replay.sample.indices is not relaxed.indices:  # it has read other rows
        return None
    rest = replace(replay.sample, excused=None, open_ended=False, origin=sample.origin)
    return rest if replay.expected is None else rest.less(np.broadcast_to(replay.expected, rest.observed.shape))


def _nearer(sample: Sample, among: Table) -> list[Finding]:
    """Of the faults that restate the problem, so that a second can be replayed on top: each one's best, best first."""
    if not sample.origin.effort.affords(sample, 1 + 2 * (len(among) > 2)):
        return []
    before, scored, loose = Misfit.of(sample), [], replace(sample, loose=True)
    for known in (known for known in among if known.serves(sample)):
        replays = [replay for replay in known.replays(loose) if replay.expected is None and replay.allowed is None]
        gains = [Misfit.of(replay.sample).gains(before) for replay in replays]
        scores = [
            sum(max(gain, gain / 4) for gain in own) - 0.02 * one.proof for own, one in zip(gains, replays, strict=True)
        ]
        if scores and max(gains[top := scores.index(max(scores))]) > LEAST_GAIN:
            scored.append((scores[top], Finding(cause_of(known, replays[top]), replays[top], None)))
    return [finding for _, finding in sorted(scored, key=lambda one: -one[0])]
