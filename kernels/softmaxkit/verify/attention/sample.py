"""A few of attention's rows as a softmax's sample, so that its causes replay unchanged.

A replay gives probabilities. They are multiplied by the values, and that is compared with the observed output.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from softmaxkit.dtypes import F32, F64, Array
from softmaxkit.verify.attention.walk import AttentionWalk, shares_within
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.sample import Origin, Sample, log_sum

MOST_WIDENED = 1 << 20  # values of a head that are held in f64
USUAL_SHARE = 0.25  # of the allowance, that rounding takes
MOST_WIDENING = 0.2  # of a replay's allowance, beside its output
SLOPE_STEPS = 10


class Mixer:
    """The values of one key head, [keys, channels]."""

    def __init__(self, values: Array) -> None:
        values = values.astype(F64 if values.size <= MOST_WIDENED or values.dtype == F64 else F32)
        self.spoilt = np.asarray(~np.isfinite(values).all(1))
        self.values = np.nan_to_num(values, copy=False, posinf=0.0, neginf=0.0)
        self.size = np.quantile(np.abs(self.values[:: 1 + len(values) // 512]), 0.9, 0)  # of each channel

    def mix(self, weights: Array) -> Array:
        mixed = weights.astype(self.values.dtype) @ self.values
        return np.where((weights[:, self.spoilt] != 0).any(1, keepdims=True), np.nan, mixed)


@dataclass(frozen=True, kw_only=True)
class AttentionOrigin(Origin):
    walk: AttentionWalk
    shows_entries: ClassVar[bool] = False


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionSample(Sample):
    """`observed` holds the probabilities as far as the output shows them, for causes to take their guesses from."""

    origin: AttentionOrigin
    output: Array  # as observed, [rows, channels]
    allowed: Array  # in the right output
    stated: Array  # the right probabilities, before any replay
    mixers: Array  # a `Mixer` for each row

    def part(self, rows: Array | slice, entries: Array | slice = slice(None)) -> AttentionSample:
        part = super().part(rows)
        assert isinstance(part, AttentionSample)
        own = {name: getattr(self, name)[rows] for name in ("output", "allowed", "stated", "mixers")}
        return replace(part, **own)

    def thinned(self, count: int) -> AttentionSample:
        return self.part(slice(max(2, count // self.length)))

    def mixed(self, weights: Array) -> Array:
        output, weights = np.empty(self.output.shape), np.broadcast_to(weights, self.stated.shape)
        for mixer in dict.fromkeys(self.mixers):
            output[self.mixers == mixer] = mixer.mix(weights[self.mixers == mixer])
        return output

    def allowance(self, weights: Array, output: Array) -> Array:
        """The right result's, and more as far as the weights are others."""
        size = np.sqrt(np.square(weights).sum(1, keepdims=True)) * np.array([mixer.size for mixer in self.mixers])
        change = np.fmin(np.abs(weights - self.stated).sum(1, keepdims=True), 1.0)
        reach = np.abs(np.nan_to_num(self.z, neginf=0.0, posinf=0.0)).max(1, keepdims=True)
        bound = self.origin.walk.bound
        eps = 2 * bound.weights.eps + self.origin.judge.numbers["eps_sum"] + bound.wide_eps * (16 + 4 * reach)
        widening = np.fmin(change * eps, MOST_WIDENING) + self.coarseness
        return np.asarray(self.allowed + widening * (np.abs(output) + size))

    @property
    def coarseness(self) -> Array:
        """The relative error that a retry at a coarser precision allows, beyond the check's own."""
        walk = self.origin.walk
        logits = (self.eps_compute - walk.bound.compute.eps) * (2 + np.abs(self.peak))
        return np.asarray(np.fmin(logits + self.eps_out - walk.judge.out.eps, 2 * MOST_WIDENING))

    def judged(self, expected: Array | None = None) -> Array:
        """Every entry gets the share of its row's worst channel."""
        weights = self._moved_by(self.right if expected is None else expected, 1.0)
        output = self.mixed(weights)
        shares = shares_within(self.output, output, np.fmax(self.allowance(weights, output), self.allowed))
        return np.broadcast_to(np.where(self.is_counted, shares.max(1, keepdims=True), 0.0), self.stated.shape)

    @cached_property
    def is_counted(self) -> Array:
        """For each row, as a column."""
        excused = np.zeros((len(self.output), 1), bool) if self.excused is None else self.excused
        return np.asarray(~excused.all(1, keepdims=True))

    @cached_property
    def weight(self) -> Array:
        """One over the usual rounding error of each observed value; 0 where it says nothing."""
        noise = USUAL_SHARE * (self.allowed + 2 * self.eps_out * np.abs(self.output) + self.allowed.mean(1)[:, None])
        noise += USUAL_SHARE * self.coarseness * np.abs(self.output).mean(1, keepdims=True)
        return np.where(np.isfinite(noise) & self.is_counted & self.output.any(1, keepdims=True), 1 / noise, 0.0)

    def factors(self, weights: Array) -> Array:
        """For each row, the multiple of these weights that suits the output best."""
        return fitting.row_factors(self.output, np.nan_to_num(self.mixed(weights)), self.weight)


@fitting.row_shifts.register
def _row_shifts(sample: AttentionSample) -> Array:
    factors = sample.factors(sample.right)
    return np.log(np.where(factors > 0, factors, 1.0))


@fitting.anchored.register
def _anchored(sample: AttentionSample, expected: Array, fewest: int | None = None) -> Array:
    factors = sample.factors(expected)
    return np.asarray(expected * np.where(factors > 0, factors, 1.0))


@fitting.only_sums_differ.register
def _only_sums_differ(sample: AttentionSample) -> bool:
    return bool(sample.judged(_anchored(sample, sample.right))[sample.weight.any(1)].max(initial=0.0) < 4)


@fitting.misfit_of.register
def _misfit_of(sample: AttentionSample) -> Callable[[Array], Array]:
    def misfit(expected: Array) -> Array:
        gap = sample.output - np.nan_to_num(sample.mixed(expected), posinf=0.0, neginf=0.0)
        return np.where(sample.weight > 0, gap * sample.weight, 0.0).ravel()

    return misfit


@fitting.row_slopes.register
def _row_slopes(sample: AttentionSample, basis: Array) -> Array | None:
    """By Gauss-Newton steps, none of which moves the logits by much."""
    basis, slopes = np.where(np.isfinite(sample.z), basis, 0.0), np.zeros((len(sample.output), 1))
    for _ in range(SLOPE_STEPS):
        z = sample.z + slopes * basis
        weights = np.nan_to_num(np.exp(z - np.logaddexp(log_sum(z), sample.sinks)))
        centred = basis - (weights * basis).sum(1, keepdims=True)
        spread = np.sqrt((weights * centred**2).sum(1, keepdims=True))
        step = fitting.row_factors(
            sample.output - sample.mixed(weights), sample.mixed(weights * centred), sample.weight
        )
        slopes += np.clip(step, -1 / (spread + 1), 1 / (spread + 1))
    return slopes if sample.output.shape[1] >= fitting.FEWEST_ANCHORS else None
