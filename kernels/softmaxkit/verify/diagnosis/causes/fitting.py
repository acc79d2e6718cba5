"""Fits a fault's parameters to the observed values. Attention's sample has its own form of some of these."""

from collections.abc import Callable, Iterator, Sequence
from functools import singledispatch

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.diagnosis.patterns.residuals import Residual

MOST_STEPS = 12
FEWEST_ANCHORS = 8


def weights(sample: Sample, as_stated: bool = False) -> Array:
    """One over the rounding error of each value that `departure` compares; 0 where it says nothing.

    A fault may round logits that are exact `as_stated`.
    """
    seen = sample.seen
    if sample.backward:
        dy, y = np.abs(np.nan_to_num(sample.wide("dy"))), np.exp(sample.log_y)
        spreads = sample.options.op == "log-softmax"
        terms = dy + y * dy.sum(1, keepdims=True) if spreads else y * (dy + dy.mean(1, keepdims=True))
        largest = np.abs(seen).max(1, keepdims=True)
        noise = sample.rounding_of(np.abs(seen) + terms * np.abs(sample.slope) + 1e-3 * largest)
        usable = np.isfinite(seen) & np.isfinite(noise)
    else:
        log_seen, rounds = sample.log_seen, sample.origin.judge.form.rounds_logits or not as_stated
        rounding = sample.eps_out * (1 + np.abs(seen)) if sample.logarithmic else sample.eps_out + sample.floor / seen
        noise = rounding + sample.eps_compute * (4 + np.abs(log_seen) + np.abs(sample.peak) * rounds)
        usable = np.isfinite(log_seen) & (log_seen > HIGHEST_FILL) & (noise < 1)
    return sample.or_excused(np.where(usable & np.isfinite(sample.log_y), 1 / noise, 0.0), 0.0)


def departure(sample: Sample, expected: Array) -> Array:
    """Observed less expected: as logarithms, forward. 0 where that is not a number."""
    if sample.adds_errors:
        difference = sample.seen - expected
    else:
        difference = sample.log_seen - np.log(np.maximum(expected, 1e-320))
    return np.where(np.isfinite(difference), difference, 0.0)


def row_factors(values: Array, basis: Array | float, weight: Array) -> Array:
    """For each row, the multiple of `basis` that is nearest to `values`."""
    scaled = np.where(weight > 0, basis * weight, 0.0)
    products = np.where(weight > 0, scaled * values * weight, 0.0)
    return np.asarray(np.nan_to_num(products.sum(1, keepdims=True) / np.square(scaled).sum(1, keepdims=True)))


def sum_basis(sample: Sample) -> Array | float:
    """How `departure` moves with a row's sum."""
    return np.exp(sample.log_y) * sample.slope if sample.backward else 1.0


@singledispatch
def anchored(sample: Sample, expected: Array, fewest: int | None = None) -> Array:
    """`expected`, with each row's sum set to whatever suits the observed values, where `fewest` of them show that."""
    weight = weights(sample) * np.isfinite(expected)
    fewest = fewest or (min(FEWEST_ANCHORS, len(sample.columns)) if sample.is_excerpt and sample.excused is None else 1)
    enough, basis = np.count_nonzero(weight, axis=1)[:, None] >= fewest, sum_basis(sample)
    shift = row_factors(departure(sample, expected), basis, weight) * enough * basis
    return np.asarray(expected + shift if sample.adds_errors else expected * np.exp(shift))


@singledispatch
def row_shifts(sample: Sample) -> Array:
    """For each row: forward, the logarithm of its right sum over the one used; backward, their difference."""
    return row_factors(departure(sample, sample.right), sum_basis(sample), weights(sample))


def leeway(sample: Sample) -> float:
    """How many of the errors that `weights` count a right value may be off by. A coarse result has only its own."""
    return 1.5 if sample.backward or sample.eps_out + sample.floor > 16 * sample.eps_compute else 4.0


def residual_of(sample: Sample) -> Residual:
    weight, basis = weights(sample, as_stated=True), sum_basis(sample)
    values = np.where(weight > 0, departure(sample, sample.right) / basis, np.nan)
    label = "(observed - expected) / y" if sample.backward else "log(observed / expected)"
    noise = leeway(sample) / np.abs(weight * basis)
    return Residual("observed - expected" if sample.nothing < 0 else label, values, noise, not sample.backward)


@singledispatch
def only_sums_differ(sample: Sample) -> bool:
    """Whether log y - z is about constant along each row, forward: the sign of a wrong denominator."""
    return bool((np.abs(departure(sample, sample.right) - row_shifts(sample)) * weights(sample)).max() < 16)


@singledispatch
def row_slopes(sample: Sample, basis: Array) -> Array | None:
    """Forward: the multiple of `basis` that each row's logits have gained. None if rows are too short to show it."""
    weight = weights(sample)
    if np.count_nonzero(weight[sample.failing], axis=1).max() < FEWEST_ANCHORS:
        return None
    basis = np.where(weight > 0, basis, 0.0)
    return row_factors(
        departure(sample, sample.right) - row_shifts(sample), basis - row_factors(basis, 1.0, weight), weight
    )


@singledispatch
def misfit_of(sample: Sample) -> Callable[[Array], Array]:
    """How far each observed value is from that of a result, in rounding errors."""
    weight = weights(sample)
    return lambda expected: (departure(sample, expected) * weight).ravel()


def fit(sample: Sample, result_for: Callable[[float], Array], starts: Sequence[float]) -> float | None:
    """The parameter whose result is nearest to the observed values, by Gauss-Newton steps from the best start.

    None if no value comes near, or if there are too few values for a match to mean anything.
    """
    weight = weights(sample)
    if np.count_nonzero(weight) - np.count_nonzero(weight.any(1)) < 2 or not (abs(sample.seen) > sample.floor).any():
        return None

    misfit = misfit_of(sample)

    def trial(value: float) -> tuple[float, float, Array]:
        expected = anchored(sample, result_for(value)) if sample.open_ended else result_for(value)
        residual = misfit(expected)
        return float(np.square(residual).sum()), value, residual

    cost, value, residual = min(map(trial, starts), key=lambda tried: tried[0])
    for _ in range(MOST_STEPS):
        nudge = 1e-6 * (abs(value) or 1.0)
        slope = (trial(value + nudge)[2] - residual) / nudge
        step = -float((slope * residual).sum() / np.square(slope).sum())
        if not np.isfinite(step):
            break
        better = next((tried for share in (1, 0.3, 0.1) if (tried := trial(value + share * step))[0] < cost), None)
        if better is None:
            break
        stalled, (cost, value, residual) = better[0] > 0.9 * cost, better
        if stalled:
            break
    return value if sample.loose or cost < 16 * np.count_nonzero(residual) + 1 else None


def roundings(value: float) -> Iterator[float]:
    """The value with few digits, then with more."""
    yield from dict.fromkeys(float(f"{value:.{digits}g}") for digits in (1, 2, 4, 8, 17))
