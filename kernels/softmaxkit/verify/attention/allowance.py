"""The error that rounding explains in attention's output. docs/attention.md states the same bound in words."""

from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import F32, F64, Array
from softmaxkit.verify.bound.allowance import LOG_STEPS, STEPS
from softmaxkit.verify.bound.judging import Judge
from softmaxkit.verify.precision import Precision, precision_of

BF16_EPS = 2.0**-7
LEAST_TERM = 1e-15  # the allowance leaves smaller weights to its floor, since f32 can't square them
MOST_WEIGHT_EPS, MOST_WEIGHT_FLOOR = 0.075, 1e-5  # for weights in fp8, which kernels scale to its range


class Values(NamedTuple):
    """Some keys' values, [..., keys, channels], in the forms that the weights are multiplied with."""

    plain: Array  # 0 where they are not finite
    sizes: Array  # |v|, and then the key's length
    squares: Array  # v², v and 1
    spoilt: Array | None  # where they are not finite
    totals: Array  # over the keys in use, of `squares` and then the logarithm of the key's length

    @classmethod
    def of(cls, v: Array, lengths: Array, used: Array | bool = True) -> Values:
        """`used` marks the keys that any query keeps. What the others hold must not count."""
        v, lengths = (v, lengths) if used is True else (np.where(used, v, 0.0), np.where(used, lengths, 1.0))
        highest = np.maximum(v.max(), -v.min())
        spoilt = None if np.isfinite(highest) else ~np.isfinite(v)
        v, lengths = v if spoilt is None else np.where(spoilt, 0.0, v), np.nan_to_num(lengths, posinf=0.0)
        narrow, width = F32 if 1e-4 < highest < 1e15 and lengths.max() < 1e30 else F64, v.shape[-1]
        sizes, squares = (np.empty((*v.shape[:-1], count * width + 1), narrow) for count in (1, 2))
        squares[..., width:-1], squares[..., -1:], sizes[..., -1:] = v, used, lengths
        np.abs(squares[..., width:-1], out=sizes[..., :-1])
        np.square(sizes[..., :-1], out=squares[..., :width])
        totals = [
            np.ones((1, v.shape[-2]), narrow) @ squares,
            np.log(np.maximum(lengths, 1e-30)).sum(-2, keepdims=True),
        ]
        return cls(v, sizes, squares, spoilt, np.concatenate(totals, -1))


class Sums(NamedTuple):
    """Of rows, [..., rows, columns]: their probabilities p times `Values`."""

    output: Array
    sizes: Array
    squares: Array  # by p²
    totals: Array
    lse: Array
    query_lengths: Array
    doubt: Array | float = 0.0  # what scores that could round either way may add


class Bound:
    def __init__(self, judge: Judge, weights: Precision, depth: int) -> None:
        """`weights` is the type in which a kernel may hold the probabilities, and `depth` the channels of q."""
        options, self.tolerance, self.numbers = judge.problem.options, judge.tolerance, judge.numbers
        self.slope, self.depth = abs(options.scale) / options.temperature, depth
        self.compute = precision_of(judge.compute_dtype)
        self.weights = weights.coarser(self.compute).coarser(judge.out if judge.out.dtype else weights)
        self.wide_eps = min(self.compute.eps, precision_of(F32).eps)
        self.is_biased = judge.form.biased or judge.form.has_sinks

    def of_output(self, sums: Sums) -> Array:
        numbers, tolerance, o = self.numbers, self.tolerance, sums.output
        width = o.shape[-1]
        mean_square, mean, concentration = np.split(sums.squares, [width, 2 * width], -1)
        spread = np.sqrt(np.maximum(mean_square - 2 * o * mean + o * o * concentration, 0.0))
        eps = max(numbers["eps_out"], min(self.weights.eps, BF16_EPS))
        relative = 2 * eps * np.abs(o) + 2 * min(self.weights.eps, MOST_WEIGHT_EPS) * np.sqrt(mean_square)
        relative += 2 * self._drift(sums) * spread + self._summing(sums) * sums.sizes[..., :-1] + sums.doubt
        if tolerance.rtol is not None:
            relative = np.abs(o) * (tolerance.rtol or numbers["half_step"])
        least_weight = float(np.clip(self.weights.floor, 10 * LEAST_TERM, MOST_WEIGHT_FLOOR))
        floor = numbers["floor"] + least_weight * np.sqrt(sums.totals[..., :width])
        return np.asarray(relative + (floor if tolerance.atol is None else tolerance.atol))

    def of_lse(self, sums: Sums, eps: float) -> Array:
        size = np.abs(sums.lse)
        return np.asarray((1 + size) * (eps + self.wide_eps) + self._drift(sums) + self._summing(sums, LOG_STEPS))

    def _drift(self, sums: Sums) -> Array:
        """The error of a logit. Keys count by their weight, or as a typical one if that is longer."""
        typical = np.exp(sums.totals[..., -1:] / np.maximum(sums.totals[..., -2:-1], 1))
        reach = self.slope * sums.query_lengths * np.maximum(sums.sizes[..., -1:], typical)
        size = np.abs(np.nan_to_num(sums.lse, posinf=0.0, neginf=0.0))
        drift = self.wide_eps * (STEPS + 2 * reach + 2 * size * self.is_biased)
        if self.compute.eps > self.wide_eps:  # it rounds the factors and the logit, but sums the products in f32
            drift += self.compute.eps * (2 + reach / self.depth**0.5 + size)
        return np.asarray(np.fmin(drift, 1.0))

    def _summing(self, sums: Sums, steps: float = STEPS) -> Array:
        return np.asarray(self.wide_eps * (steps + 2 * np.sqrt(sums.totals[..., -2:-1])))
