"""Fits a fault's parameters to the observed values."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.verify.diagnosis.causes.sample import Sample

MOST_STEPS = 12
FEWEST_ANCHORS = 8


def weights(sample: Sample) -> Array:
    """One over the rounding error of each value that `departure` compares; 0 where it says nothing."""
    seen = sample.seen
    if sample.backward:
        dy, y = np.abs(np.nan_to_num(sample.wide("dy"))), np.exp(sample.log_y)
        spreads = sample.options.op == "log-softmax"
        terms = dy + y * dy.sum(1, keepdims=True) if spreads else y * (dy + dy.mean(1, keepdims=True))
        largest = np.abs(seen).max(1, keepdims=True)
        noise = sample.rounding_of(np.abs(seen) + terms * np.abs(sample.slope) + 1e-3 * largest)
        usable = np.isfinite(seen) & np.isfinite(noise)
    else:
        log_seen = sample.log_seen
        rounding = sample.eps_out * (1 + np.abs(seen)) if sample.logarithmic else sample.eps_out + sample.floor / seen
        noise = rounding + sample.eps_compute * (4 + np.abs(log_seen) + np.abs(sample.peak))
        usable = np.isfinite(log_seen) & (log_seen > HIGHEST_FILL) & (noise < 1)
    return np.where(usable & np.isfinite(sample.log_y), 1 / noise, 0.0)


def departure(sample: Sample, expected: Array) -> Array:
    """Observed less expected: as logarithms, forward. 0 where that is not a number."""
    if sample.backward or sample.logarithmic:
        difference = sample.seen - expected
    else:
        difference = sample.log_seen - np.log(np.maximum(expected, 1e-320))
    return np.where(np.isfinite(difference), difference, 0.0)


def row_factors(values: Array, basis: Array | float, weight: Array) -> Array:
    """For each row, the multiple of `basis` that is nearest to `values`."""
    scaled = np.where(weight > 0, basis * weight, 0.0)
    products = np.where(weight > 0, scaled * values * weight, 0.0)
    return np.asarray(np.nan_to_num(products.sum(1, keepdims=True) / np.square(scaled).sum(1, keepdims=True)))


def anchored(sample: Sample, expected: Array) -> Array:
    """`expected`, with each row's sum set to whatever suits the observed values."""
    weight = weights(sample)
    enough = np.count_nonzero(weight, axis=1)[:, None] >= min(FEWEST_ANCHORS, len(sample.columns))
    basis = np.exp(sample.log_y) * sample.slope if sample.backward else 1.0
    shift = row_factors(departure(sample, expected), basis, weight) * enough * basis
    return np.asarray(expected + shift if sample.backward or sample.logarithmic else expected * np.exp(shift))


def only_sums_differ(sample: Sample) -> bool:
    """Whether log y - z is about constant along each row, forward: the sign of a wrong denominator."""
    weight, departs = weights(sample), departure(sample, sample.right)
    return bool((np.abs(departs - row_factors(departs, 1.0, weight)) * weight).max() < 16)


def fit(sample: Sample, result_for: Callable[[float], Array], starts: Sequence[float]) -> float | None:
    """The parameter whose result is nearest to the observed values, by Gauss-Newton steps from the best start.

    None if no value comes near, or if there are too few values for a match to mean anything.
    """
    weight = weights(sample)
    if np.count_nonzero(weight) - np.count_nonzero(weight.any(1)) < 2 or not (abs(sample.seen) > sample.floor).any():
        return None

    def trial(value: float) -> tuple[float, float, Array]:
        expected = anchored(sample, result_for(value)) if sample.open_ended else result_for(value)
        residual = (departure(sample, expected) * weight).ravel()
        return float(np.square(residual).sum()), value, residual

    cost, value, residual = min(map(trial, starts), key=lambda tried: tried[0])
    for _ in range(MOST_STEPS):
        nudge = 1e-6 * (abs(value) or 1.0)
        slope = (trial(value + nudge)[2] - residual) / nudge
        step = -float((slope * residual).sum() / np.square(slope).sum())
        if not np.isfinite(step):
            break
        better = next((tried for share in (1, 0.3) if (tried := trial(value + share * step))[0] < cost), None)
        if better is None:
            break
        stalled, (cost, value, residual) = better[0] > 0.9 * cost, better
        if stalled:
            break
    return value if cost < 16 * np.count_nonzero(weight) else None


def roundings(value: float) -> Iterator[float]:
    """The value with few digits, then with more."""
    yield from dict.fromkeys(float(f"{value:.{digits}g}") for digits in (2, 4, 8, 17))
