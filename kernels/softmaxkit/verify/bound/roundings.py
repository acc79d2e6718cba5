"""Logits as code gives them that holds the scores in a narrow type."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import F32, Array, DType
from softmaxkit.jit.expressions import Numbers
from softmaxkit.options import Options

# PyTorch rounds each result, JAX a Python number too, and a compiler may fuse the steps.
ROUNDINGS = ("each step", "factors too", "divisors too", "once")
Step = Callable[[Numbers], Numbers]


class Factors(NamedTuple):
    times: Numbers
    over: Numbers
    cap: Numbers | None
    temperature: Numbers

    @classmethod
    def of(cls, options: Options, dtype: DType, rounding: str) -> Factors:
        wide = np.promote_types(F32, dtype).type

        def factor(value: float) -> Numbers:
            return wide(np.asarray(wide(value)).astype(dtype)) if rounding.endswith("too") else wide(value)

        divides = rounding == "divisors too" and options.scale != 0
        times, over = (1.0, 1 / options.scale) if divides else (options.scale, 1.0)
        cap = factor(options.softcap) if options.softcap else None
        return cls(factor(times), factor(over), cap, factor(options.temperature))


def stepwise(x: Numbers, bias: Numbers | None, factors: Factors, held: Step, tanh: Step) -> Numbers:
    """z, before its last rounding. `held` rounds what lies between."""
    z = held(x * factors.times / factors.over)
    if factors.cap is not None:
        z = held(held(tanh(held(z / factors.cap))) * factors.cap)
    return held(z if bias is None else z + bias) / factors.temperature


def stepwise_logits(x: Array, bias: Array | None, options: Options, dtype: DType, rounding: str) -> Array:
    wide = np.promote_types(F32, dtype)

    def held(values: Array) -> Array:
        return values if rounding == "once" else values.astype(dtype).astype(wide)

    bias = None if bias is None else bias.astype(wide)
    return np.asarray(stepwise(x.astype(wide), bias, Factors.of(options, dtype, rounding), held, np.tanh).astype(dtype))
