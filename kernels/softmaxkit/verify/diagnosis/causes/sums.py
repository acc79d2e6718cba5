"""Faults in a row's sum."""

import math
from collections.abc import Iterator

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import BF16, F16, F32, F64, Array, DType
from softmaxkit.verify.diagnosis.causes import fitting, sampling
from softmaxkit.verify.diagnosis.causes.reading import gather
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample

WIDTHS = tuple(1 << power for power in range(2, 13))
LANES = (1, 8, 16, 4, 32, 64, 2)
MOST_SUMMED = 1 << 24  # entries, over all the orders of summation that are tried for one type
EPSILONS = tuple(float(f"1e-{digits}") for digits in (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 20))
HEADS, ROWS_PER_HEAD = 4, 4


def padding_in_sum(sample: Sample) -> Replays:
    if not _sum_is_suspect(sample):
        return
    for lanes, width in _by_count({width: -sample.length % width for width in WIDTHS}):
        counted, parameters = f"{lanes} zero lane{'s' * (lanes > 1)}", {"lanes": lanes, "width": width}
        yield Replay(sample.with_term(math.log(lanes)), f"{counted} in the sum: vector width {width}", parameters)
        summary = f"{counted} in the sum after the maximum is subtracted: vector width {width}"
        yield Replay(sample.with_term(math.log(lanes) + sample.peak), summary, parameters)


def tail_dropped(sample: Sample) -> Replays:
    counts = {width: sample.length % width for width in WIDTHS if width < sample.length}
    suspect, fill = _sum_is_suspect(sample), sample.seen[0, -1]
    filled = ((sample.seen == fill) | (np.isnan(sample.seen) & np.isnan(fill))).all(0)
    for entries, width in _by_count(counts):
        body, parameters = sample.columns < sample.length - entries, {"entries": entries, "width": width}
        tail = f"the last {entries} entries" if entries > 1 else "the last entry"
        unwritten = bool(filled[~body].all())
        if not (suspect or unwritten) or np.count_nonzero(~body) < entries:
            continue
        short = _summed_over(sample, body)
        summary = f"left {tail} of each row out of the sum: vector width {width}"
        yield Replay(sample, summary, parameters, expected=short, limit=4.0 if sample.backward else 1.0)
        if unwritten:
            for what, values in (("never wrote", sample.right), ("neither summed nor wrote", short)):
                summary = f"{what} {tail} of each row: vector width {width}"
                yield Replay(sample, summary, parameters, expected=np.where(body, values, fill), limit=4.0)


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


def narrow_accumulator(sample: Sample) -> Replays:
    z = sample.whole_logits if sample.is_excerpt else sample.z
    if z is None or not fitting.only_sums_differ(sample):
        return
    peak = sample.peak
    terms = np.exp(z - peak).astype(F32)
    exact = terms.sum(1, keepdims=True, dtype=F64)
    declared, firsts = sample.origin.sources.get("sinks"), tuple(index[:, :1] for index in sample.indices)
    sinks = np.exp(gather(declared, firsts).astype(F64) - peak) if declared else 0.0

    def replay(total: Array, summary: str, proof: Proof = Proof.EXACT, **parameters: object) -> Replay:
        expected = sample.result_of(sample.z - peak - np.log(total.astype(F64) + sinks))
        return Replay(sample, summary, parameters, expected=expected, proof=proof)

    shift = fitting.row_factors(fitting.departure(sample, sample.right), 1.0, fitting.weights(sample))
    for dtype in (F16, BF16, F32):
        name = dtypes.name_of(dtype)
        yield replay(exact.astype(dtype), f"held the sum in {name}", dtype=name)
        for lanes in LANES[: max(1, MOST_SUMMED // 2 // terms.size)]:
            how = f"in {lanes} lanes of {name}" if lanes > 1 else f"one entry after another in {name}"
            yield replay(_serial_sum(terms, dtype, lanes), f"summed {how}", dtype=name, lanes=lanes)
        # In any order of summation the total is a number of the type, which finer results can show.
        by_chance = min(1.0, 4 * float(sample.rounding_of(np.ones(()))) / float(dtypes.limits(dtype).eps))
        if by_chance ** len(np.unique(exact)) < 1e-3 and np.abs(shift).max() < 0.5:
            total = (np.exp(sample.log_total - peak - shift) - sinks).astype(dtype)
            yield replay(total, f"summed in {name}: every row's total is a {name} number", Proof.PATTERN, dtype=name)


def _serial_sum(terms: Array, dtype: DType, lanes: int) -> Array:
    padded = np.zeros((len(terms), -(-terms.shape[1] // lanes) * lanes), dtype)
    padded[:, : terms.shape[1]] = terms
    by_lane = np.cumsum(padded.reshape(len(terms), -1, lanes), 1, dtype)[:, -1]
    return np.cumsum(by_lane, 1, dtype)[:, -1:]


def epsilon_added(sample: Sample) -> Replays:
    suspect = _sum_is_suspect(sample)
    for epsilon in EPSILONS:
        parameters = {"epsilon": epsilon}
        if suspect:
            yield Replay(sample.with_term(math.log(epsilon) + sample.peak), f"added {epsilon:g} to the sum", parameters)
        if sample.logarithmic:
            expected = np.logaddexp(sample.log_y, math.log(epsilon))
            yield Replay(sample, f"took log(p + {epsilon:g})", parameters, expected=expected)


def sink(sample: Sample) -> Replays:
    if not _sum_is_suspect(sample):
        return
    if "sinks" in sample.origin.sources and not sample.is_excerpt:
        yield Replay(sample.given(sinks=None), "left the sinks out of the sum", {"sinks": None})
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
    firsts = np.stack([index[:, 0] for index in sample.indices], 1)[sample.failing]
    _, chosen = np.unique(firsts[:, 1], return_index=True)
    places = np.unique(np.linspace(0, math.prod(others) - 1, ROWS_PER_HEAD).astype(int))
    siblings = np.stack(np.unravel_index(places, others), 1)
    anchors = firsts[np.sort(chosen)[:HEADS]]
    through = np.vstack([row for anchor in anchors for row in (anchor, siblings + anchor * [0, 1, 0, 0])])
    rows = sampling.read_rows(sample.origin, problem.axes, through, np.ones(len(through), bool))
    rows = rows.part(~rows.empty[:, 0])
    heads, logits = rows.indices[1][:, 0], {}
    for head in np.unique(heads).tolist():
        own = rows.part(heads == head)
        failing = np.unique(np.stack(own.indices, 1)[(own.shares > 1).any(1), :, 0], axis=0)
        if len(failing) < 2 or (logit := _fitted_sink(own)) is None:
            return
        logits[head] = logit
    if logits:
        shown = ", ".join(f"{logit:.4g} in head {head}" for head, logit in logits.items())
        replayed = rows.with_term(np.array([[logits[head]] for head in heads.tolist()]))
        parameters = {"heads": list(logits), "sinks": list(logits.values())}
        yield Replay(replayed, f"has a sink in each head's sums: logit {shown}", parameters, proof=Proof.PATTERN)


def _fitted_sink(sample: Sample) -> float | None:
    typical = float(np.median(sample.log_total[sample.failing]))
    if not math.isfinite(typical):
        return None
    starts = [typical + offset for offset in (-8, -4, -2, 0, 3, 8)]
    return fitting.fit(sample, lambda logit: sample.with_term(logit).right, starts)


def _sum_is_suspect(sample: Sample) -> bool:
    return not sample.open_ended and (sample.backward or fitting.only_sums_differ(sample))
