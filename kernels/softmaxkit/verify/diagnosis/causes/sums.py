"""Faults in a row's sum."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.causes import extremes, fitting, sampling
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays, match
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.wording import counted

WIDTHS = tuple(1 << power for power in range(2, 13))
MOST_TRIED = 1 << 20  # entries, over all the counts that are replayed
MOST_LANES = 1 << 12
HEADS, ROWS_PER_HEAD = 4, 4


def padding_in_sum(sample: Sample) -> Replays:
    if not _sum_is_suspect(sample):
        return
    for lanes, width in _by_count({width: -sample.length % width for width in (*WIDTHS, 48, 96, 192)}):
        spare, parameters = counted(lanes, "zero lane"), {"lanes": lanes, "width": width}
        yield Replay(sample.with_term(math.log(lanes)), f"{spare} in the sum: vector width {width}", parameters)
        summary = f"{spare} in the sum after the maximum is subtracted: vector width {width}"
        yield Replay(sample.with_term(math.log(lanes) + sample.peak), summary, parameters)
    for base, when in ((0.0, ""), (sample.peak, " after the maximum is subtracted")):
        lanes = round(min(_extra_mass(sample, base), MOST_LANES))
        # Any sink is some number of lanes, so being a whole number must matter.
        if 0 < lanes < MOST_LANES and not match(Replay(sample.with_term(math.log(lanes + 0.25) + base), "")):
            summary = f"{counted(lanes, 'zero lane')} in the sum{when}: rows are padded to {sample.length + lanes}"
            yield Replay(
                sample.with_term(math.log(lanes) + base), summary, {"lanes": lanes, "width": sample.length + lanes}
            )


def _extra_mass(sample: Sample, base: Array | float) -> float:
    """The one term, in units of exp(base), that best explains each row's sum. 0 if there is none."""
    totals = (sample.log_total - base)[sample.failing & ~sample.empty[:, 0]]
    typical = float(np.median(totals)) if len(totals) else math.nan
    if not math.isfinite(typical):
        return 0.0
    starts = [typical + offset for offset in (-8, -4, -2, 0, 3, 8)]
    if not sample.backward:  # each row's factor gives it away
        logits = sample.log_total - base + np.log(np.expm1(-fitting.row_shifts(sample)))
        logits = logits[sample.failing[:, None] & np.isfinite(logits)]
        starts = [float(np.median(logits))] if len(logits) else starts
    logit = fitting.fit(sample, lambda logit: sample.with_term(logit + base).right, starts)
    return 0.0 if logit is None else float(np.exp(logit))


def _summed_counts(sample: Sample, reverse: bool = False) -> list[int]:
    """How many entries from a row's start, or its end, come nearest to the sums that were used."""
    if sample.is_excerpt:
        return []
    if sample.backward and sample.takes_logits:  # both of its sums are short, so only trying shows which count
        return list(range(sample.length - 1, 0, -1))[: MOST_TRIED // sample.observed.size]
    terms, shift = np.exp(sample.log_y), fitting.row_shifts(sample)
    missing = -np.expm1(-shift)
    if sample.backward:
        terms, missing = np.where(sample.kept, sample.wide("dy"), 0.0) * (1.0 if sample.logarithmic else terms), shift
    left_out = np.cumsum(np.nan_to_num(terms[:, :: 1 if reverse else -1]), 1)[:, :-1]
    misfit = np.abs(left_out - missing)[(fitting.weights(sample) > 0).any(1)].sum(0)
    return [sample.length - 1 - int(misfit.argmin())] if len(misfit) else []


def tail_dropped(sample: Sample) -> Replays:
    yield from extremes.maximum_without_tail(sample)
    counts = {width: sample.length % width for width in WIDTHS if width < sample.length}
    suspect, fill = _sum_is_suspect(sample), sample.seen[0, -1]
    filled = ((sample.seen == fill) | (np.isnan(sample.seen) & np.isnan(fill))).all(0)
    fitted = [sample.length - count for count in _summed_counts(sample)] if suspect else []
    fitted += [sample.length - 1 - int(sample.columns[~filled][-1])] if filled[-1] and not filled.all() else []
    for entries, width in [*_by_count(counts), *((entries, sample.length - entries) for entries in fitted)]:
        proof = Proof.EXACT if width in counts else Proof.FITTED
        body, parameters = sample.columns < sample.length - entries, {"entries": entries, "width": width}
        tail = f"the last {entries} entries" if entries > 1 else "the last entry"
        # One value says nothing, and nor does a row that holds nothing else.
        unwritten = bool(filled[~body].all() and sample.seen[:, ~body].size > 1 and sample.telling[:, body].any())
        if not (suspect or unwritten) or np.count_nonzero(~body) < entries:
            continue
        short = _summed_over(sample, body)
        why = f"vector width {width}" if width in counts else f"it stops after {width}"
        summary = f"left {tail} of each row out of the sum: {why}"
        yield Replay(sample, summary, parameters, expected=short, limit=4.0 if sample.backward else 1.0, proof=proof)
        if unwritten:
            for what, values in (("never wrote", sample.right), ("neither summed nor wrote", short)):
                summary = f"{what} {tail} of each row: {why}"
                yield Replay(sample, summary, parameters, expected=np.where(body, values, fill), limit=4.0, proof=proof)


def partial_sum(sample: Sample) -> Replays:
    if not _sum_is_suspect(sample) or sample.is_excerpt:
        return
    for count in _summed_counts(sample, reverse=True):
        skipped = sample.length - count
        summary = f"left the first {counted(skipped, 'entry')} of each row out of the sum"
        expected, limit = _summed_over(sample, sample.columns >= skipped), 4.0 if sample.backward else 1.0
        yield Replay(sample, summary, {"skipped": skipped}, expected=expected, limit=limit, proof=Proof.FITTED)
    for lanes in (lanes for lanes in WIDTHS if lanes < sample.length and lanes <= 256):
        expected = _summed_over(sample, sample.columns % lanes == 0)
        yield Replay(sample, f"summed only the first of {lanes} lanes", {"lanes": lanes}, expected=expected)


def scaled_result(sample: Sample) -> Replays:
    telling = sample.failing & (fitting.weights(sample) > 0).any(1)
    if (
        sample.open_ended
        or np.count_nonzero(telling) < 2 + (sample.eps_out > 1e-4)
        or not fitting.only_sums_differ(sample)
    ):
        return
    for factor in fitting.roundings(float(np.exp(np.median(fitting.row_shifts(sample)[telling])))):
        if abs(factor - 1) < 1e-6:
            continue
        expected = sample.result_of(sample.log_y + np.log(factor))
        summary = f"every probability is {factor:.8g} times the right one, so rows sum to that"
        yield Replay(sample, summary, {"factor": factor}, expected=expected, proof=Proof.FITTED)


def _summed_over(sample: Sample, body: Array) -> Array:
    if sample.backward:
        return sample.evaluate(
            lambda combine, values: combine.reduce(values * body if combine is np.add else values, 1, keepdims=True)
        )
    return sample.result_of(sample.z - sample.given(mask=sample.kept & body).log_total)


def _by_count(counts: dict[int, int]) -> Iterator[tuple[int, int]]:
    """Each count above 0, with the narrowest width that gives it."""
    for count in dict.fromkeys(count for width, count in counts.items() if count):
        yield count, min(width for width, own in counts.items() if own == count)


def epsilon_added(sample: Sample) -> Replays:
    if _sum_is_suspect(sample):
        for epsilon, proof in _epsilons(sample, _extra_mass(sample, sample.peak)):
            added = sample.with_term(math.log(epsilon) + sample.peak)
            yield Replay(added, f"added {epsilon:g} to the sum", {"epsilon": epsilon}, proof=proof)
    raised = (sample.shares > 1) & sample.telling
    if sample.logarithmic and raised.any():
        lowest = np.where(raised, sample.log_y, np.inf).argmin()
        for epsilon, proof in _epsilons(
            sample, float(np.exp(sample.seen.flat[lowest]) - np.exp(sample.log_y.flat[lowest]))
        ):
            expected = np.logaddexp(sample.log_y, math.log(epsilon))
            yield Replay(sample, f"took log(p + {epsilon:g})", {"epsilon": epsilon}, expected=expected, proof=proof)


def _epsilons(sample: Sample, fitted: float) -> Iterator[tuple[float, Proof]]:
    """A power of ten could hardly fit by luck. Any other number fits a single row."""
    if 0 < fitted < 0.5:
        yield float(f"1e{math.log10(fitted):.0f}"), Proof.EXACT if fitted > 5e-13 else Proof.FITTED
        yield from ((value, Proof.FITTED) for value in fitting.roundings(fitted) if len(sample.failing) > 1)


def sink(sample: Sample) -> Replays:
    if not _sum_is_suspect(sample):
        return
    if "sinks" in sample.origin.sources and not sample.is_excerpt:
        yield Replay(sample.given(sinks=None), "left the sinks out of the sum", {"sinks": None})
        unshifted = sample.given(sinks=sample.sinks + sample.z.max(1, keepdims=True))
        yield Replay(unshifted, "added exp(sink) to the sum without subtracting the maximum", {"sinks": "unshifted"})
    if len(sample.failing) > 1 and (logit := _fitted_sink(sample)) is not None:
        for value in fitting.roundings(logit):
            summary = f"has an extra term in each row's sum: a sink with logit {value:.6g}"
            yield Replay(sample.with_term(value), summary, {"sink": value}, proof=Proof.FITTED)
    yield from _sink_per_head(sample)


def _sink_per_head(sample: Sample) -> Replays:
    """One row fits any sink, so this reads several rows of each head."""
    problem = sample.origin.evidence.problem
    others = [1 if axis == 1 else length for axis, length in enumerate(problem.row_shape)]
    if len(others) != 4 or 1 in problem.axes or math.prod(others) < 2 or sample.length > sampling.USUAL_ENTRIES:
        return
    firsts = sample.firsts[sample.failing]
    _, chosen = np.unique(firsts[:, 1], return_index=True)
    places = np.unique(np.linspace(0, math.prod(others) - 1, ROWS_PER_HEAD).astype(int))
    siblings = np.stack(np.unravel_index(places, others), 1)
    anchors = firsts[np.sort(chosen)[:HEADS]]
    through = np.vstack([row for anchor in anchors for row in (anchor, siblings + anchor * [0, 1, 0, 0])])
    rows = sampling.read_rows(sample.origin, problem.axes, through, np.ones(len(through), bool))
    rows = replace(rows, options=sample.options)
    rows, declared = rows.part(~rows.empty[:, 0]), "sinks" in rows.inputs
    heads, logits = rows.indices[1][:, 0], {}
    for head in np.unique(heads).tolist():
        own = rows.part(heads == head)
        failing = np.unique(np.stack(own.indices, 1)[(own.shares > 1).any(1), :, 0], axis=0)
        if len(failing) < 2 or (logit := _fitted_sink(own.given(sinks=None))) is None:
            return
        logits[head] = logit
    if logits:
        shown = ", ".join(f"{logit:.4g} in head {head}" for head, logit in logits.items())
        replayed = rows.given(sinks=np.array([[logits[head]] for head in heads.tolist()]))
        parameters = {"heads": list(logits), "sinks": list(logits.values())}
        yield Replay(
            replayed,
            f"has {'another' if declared else 'a'} sink in each head's sums: logit {shown}",
            parameters,
            proof=Proof.PATTERN,
        )


def _fitted_sink(sample: Sample) -> float | None:
    base = float(sample.peak.mean())
    return base + math.log(mass) if (mass := _extra_mass(sample, base)) else None


def _sum_is_suspect(sample: Sample) -> bool:
    if sample.open_ended or not sample.telling[sample.failing].any():
        return False
    return sample.backward or fitting.only_sums_differ(sample)
