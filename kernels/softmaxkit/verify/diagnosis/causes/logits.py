"""Faults in what is done to the logits, or in which operation is applied."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.wording import contrasted

HEAD_SIZES = (2, 4, 8, 16, 32, 40, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512)
FACTORS = (1.0, 0.01, 0.04, 0.12, 0.3, 0.6, 1.5, 2.5, 4.0, 8.0, -1.0)
CAPS = (3.0, 10.0, 30.0, 100.0, 1000.0)
SMALLEST_FACTOR = 1e-3  # below it the result no longer depends on the input


def wrong_op(sample: Sample) -> Replays:
    other = sample.sibling
    yield Replay(sample.changed(op=other), f"computed {other}, not {sample.options.op}", {"op": other}, {"op": other})


def applied_twice(sample: Sample) -> Replays:
    y, summary = np.exp(sample.log_y), "applied the operation to probabilities: softmax ran twice"
    if sample.open_ended and sample.is_excerpt:
        return
    yield Replay(sample.given(x=y), summary)
    if sample.keeps or sample.inputs.keys() & {"bias"} or not np.array_equal(sample.logits, sample.wide("x")):
        yield Replay(sample.with_logits(np.where(sample.kept, y, -np.inf)), summary)
        yield Replay(sample.with_logits(y), summary)


def not_applied(sample: Sample) -> Replays:
    x, rounding = sample.wide("x"), np.abs(sample.wide("bias")) / sample.options.temperature
    stages: dict[str, tuple[Array, Array]] = {
        "the input as it was": (x, x),
        "the scaled logits": (sample.logits, np.abs(sample.logits) + rounding),
        "the masked logits": (sample.z, np.abs(sample.logits) + rounding),
        "x - max": (sample.z - sample.peak, np.abs(sample.logits) + np.abs(sample.peak) + rounding),
        "exp(x - max), never divided by the sum": (np.exp(sample.z - sample.peak),) * 2,
    }
    for stage, (values, size) in stages.items():
        allowed = sample.rounding_of(np.nan_to_num(size, posinf=0.0, neginf=0.0))
        yield Replay(sample, f"returned {stage}", {"returned": stage}, expected=values, allowed=allowed)


def swapped_arguments(sample: Sample) -> Replays:
    if not sample.is_excerpt:
        swapped = replace(sample.given(x=sample.observed), observed=sample.inputs["x"])
        yield Replay(swapped, "the first tensor is the right result for the second")


def wrong_bias(sample: Sample) -> Replays:
    if "bias" not in sample.inputs:
        return
    bias, scale = sample.wide("bias"), sample.options.scale

    def times(factor: Array | float) -> Sample:
        return sample.given(bias=np.where(bias > HIGHEST_FILL, bias * factor, bias))

    yield Replay(sample.given(bias=None), "left the bias out", {"factor": 0.0})
    yield Replay(sample.given(bias=bias * scale), "added the bias before scaling", {"factor": scale})
    known = {0.0: "left out all of the bias but its fills", -1.0: "subtracted the bias", 2.0: "added the bias twice"}
    yield from (Replay(times(factor), summary, {"factor": factor}) for factor, summary in known.items())
    fitted = fitting.fit(sample, lambda factor: times(factor).right, [1.0])
    for factor in fitting.roundings(fitted) if fitted else ():
        yield Replay(times(factor), f"multiplied the bias by {factor:.8g}", {"factor": factor}, proof=Proof.FITTED)
    yield from _by_row(sample, bias / sample.options.temperature, times, "multiplied the bias by")


def _by_row(sample: Sample, basis: Array, times: Callable[[Array], Sample], action: str) -> Replays:
    """A factor of its own in each row, as when heads take each other's."""
    slopes = None if sample.backward else fitting.row_slopes(sample, basis)
    if slopes is not None and np.abs(slopes + 1).max() > SMALLEST_FACTOR:
        low, high = (float(end(1 + slopes[sample.failing])) for end in (np.min, np.max))
        summary = f"{action} a factor that differs between rows, from {low:.4g} to {high:.4g}"
        if f"{low:.4g}" != f"{high:.4g}":
            yield Replay(
                times(1 + slopes * sample.failing[:, None]), summary, {"factors": [low, high]}, proof=Proof.PATTERN
            )


def dropout(sample: Sample) -> Replays:
    zero, wrong = sample.seen == 0, sample.shares > 1
    if sample.logarithmic or not ((wrong & zero).any() and (wrong & ~zero).any()):
        return
    weight, visible = fitting.weights(sample), sample.right > 4 * sample.floor
    gain = fitting.row_factors(fitting.departure(sample, sample.right).reshape(1, -1), 1.0, weight.reshape(1, -1))
    fitted, count = float(-np.expm1(-gain[0, 0])), np.count_nonzero(visible)
    # The share of zeros is the second sign. The worst rows have more than theirs.
    if 0 < fitted < 1 and np.count_nonzero(zero & visible) > max(0, fitted * count - 4 * math.sqrt(fitted * count)):
        for rate in fitting.roundings(fitted):
            summary = f"zeroed some entries and divided the rest by {1 - rate:g}: dropout of {rate:g}"
            yield Replay(sample, summary, {"rate": rate}, expected=np.where(zero, 0.0, sample.right / (1 - rate)))


def wrong_scale(sample: Sample) -> Replays:
    scale, temperature = sample.options.scale or 1.0, sample.options.temperature
    what = "logits" if sample.takes_logits else "gradient"
    for factor, name, proof in _factors(sample, lambda factor: sample.changed(scale=scale * factor).right, scale):
        used = next(
            short for short in fitting.roundings(scale * factor) if math.isclose(short, scale * factor, rel_tol=3e-16)
        )
        summary = f"scaled the {what} by {', not '.join(contrasted(used, sample.options.scale))}: {name}"
        parameters = {"scale": used, "factor": factor}
        yield Replay(sample.changed(scale=used), summary, parameters, {"scale": used}, proof=proof)
    if sample.takes_logits and ("bias" in sample.inputs or sample.options.softcap):

        def cooled(factor: float) -> Sample:
            return sample.changed(temperature=temperature / max(abs(factor), SMALLEST_FACTOR))

        for factor, name, proof in _factors(sample, lambda factor: cooled(factor).right, 1 / temperature):
            settings = {"temperature": cooled(factor).options.temperature}
            summary = f"used temperature {', not '.join(contrasted(settings['temperature'], temperature))}: {name}"
            yield Replay(cooled(factor), summary, settings | {"factor": factor}, settings, proof=proof)
    if not sample.options.softcap:
        scores = sample.wide("x")
        yield from _by_row(
            sample,
            scores * scale / temperature,
            lambda factors: sample.given(x=scores * factors),
            "scaled the logits by",
        )
    if sample.backward and sample.takes_logits:

        def amplified(factor: float) -> Sample:
            return sample.given(dy=sample.wide("dy") * factor)

        for factor, name, proof in _factors(sample, lambda factor: amplified(factor).right, scale / temperature):
            summary = f"scaled the gradient, but not the logits, by {factor:.6g}: {name}"
            yield Replay(amplified(factor), summary, {"factor": factor}, proof=proof)


def _factors(sample: Sample, result_for: Callable[[float], Array], scale: float) -> Iterator[tuple[float, str, Proof]]:
    """The well-known factors near the fitted one, and then that itself."""
    nearly_linear = (not sample.backward and not sample.options.softcap) or not sample.takes_logits
    fitted = fitting.fit(sample, result_for, FACTORS[:1] if nearly_linear and sample.origin.shows_entries else FACTORS)
    temperature = sample.options.temperature
    slips = {"the factor is left out": 1 / scale, "the factor is applied twice": scale, "the sign is wrong": -1.0}
    slips |= {"it divides by the factor": scale**-2, "times log2(e)": math.log2(math.e), "times ln 2": math.log(2)}
    slips |= {"it multiplies by the temperature": temperature**2, "the temperature is left out": temperature}
    if fitted is None or abs(fitted) < SMALLEST_FACTOR:
        # A large factor leaves too few values above 0 to fit.
        yield from ((factor, name, Proof.EXACT) for name, factor in slips.items() if factor > 4)
        return
    known = slips | {f"that is 1/sqrt({size})": size**-0.5 / scale for size in HEAD_SIZES}
    known |= {f"times 1/sqrt({size})": size**-0.5 for size in HEAD_SIZES}
    reach = 0.2 if sample.loose else min(0.02, 100 * max(sample.eps_out, sample.eps_compute))
    for name, factor in known.items():
        if factor != 1 and abs(factor / fitted - 1) < reach:
            yield factor, name, Proof.EXACT
    for factor in fitting.roundings(fitted):
        if abs(factor - 1) > 16 * min(sample.eps_compute, 1e-6):
            yield factor, f"a factor of {factor:.8g}", Proof.FITTED


def softcap(sample: Sample) -> Replays:
    declared = sample.options.softcap
    if declared:
        yield Replay(sample.changed(softcap=None), f"left out the cap of {declared:g}", {"softcap": None})

    # Near no cap at all, the result is linear in 1 / cap^2.
    def cap_of(curvature: float) -> float:
        return float(max(curvature, 1e-12) ** -0.5)

    starts = [cap**-2 for cap in CAPS]
    fitted = fitting.fit(sample, lambda curvature: sample.changed(softcap=cap_of(curvature)).right, starts)
    for cap in fitting.roundings(cap_of(fitted)) if fitted and 0.5 < cap_of(fitted) < 1e5 else ():
        summary = f"capped the logits with {cap:.6g} * tanh(x / {cap:.6g})"
        proof = Proof.EXACT if cap % 10 == 0 and cap <= 100 else Proof.FITTED
        yield Replay(sample.changed(softcap=cap), summary, {"softcap": cap}, {"softcap": cap}, proof=proof)
