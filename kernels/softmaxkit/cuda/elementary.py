"""exp, log1p and tanh inside a kernel.

Results of f32 and f64 use the CPU kernels' polynomials and correctly rounded arithmetic, which the interpreter
reproduces exactly. The GPU's own exp loses up to 64 eps in rounding its argument, so only 16-bit results use it.
"""

import math
from typing import Any

import triton
import triton.language as tl

from softmaxkit.cuda.conversions import INTERPRETED
from softmaxkit.cuda.device import Lanes, inline
from softmaxkit.jit import elementary as shared

LOG2_E, LN_2 = tl.constexpr(shared.LOG2_E), tl.constexpr(shared.LN_2)
INFINITY = tl.constexpr(math.inf)
LARGEST_DIRECT_PEAK = tl.constexpr(shared.LARGEST_DIRECT_PEAK)
BASE_STEP = tl.constexpr(shared.LARGEST_DIRECT_PEAK / 2)
# The peak's term is about 2 ** HEADROOM: a subnormal probability times a gradient can be normal.
HEADROOM = tl.constexpr(14)
LIFT = tl.constexpr(2.0**HEADROOM.value)


def _facts(format: shared.Format, polynomial: tuple[float, ...]) -> dict[str, Any]:
    """Polynomials have their highest power first: of exp(r) times a constant from 1 to 2, and (exp(r) - 1 - r) / r²."""
    exponent = 1 - math.frexp(polynomial[0])[1]
    return format._asdict() | {
        "rounder": format.rounder,
        "exp": tuple(math.ldexp(value, exponent) for value in (1.0, *reversed(polynomial))),
        "exp_tail": tuple(1 / math.factorial(term) for term in range(format.series_terms, 1, -1)),
    }


# As a constexpr, the table is part of the key that Triton caches kernels by.
FACTS = tl.constexpr(
    {
        "fp32": _facts(shared.FORMATS["float"], shared.EXP_POLYNOMIALS["f32", 1]),
        "fp64": _facts(shared.FORMATS["double"], shared.EXP_POLYNOMIALS["f64", 1]),
    }
)


@triton.constexpr_function
def fact(dtype: Any, name: str) -> Any:
    return FACTS.value[dtype.name][name]


@inline
def like(value: Lanes, number: tl.constexpr) -> Lanes:
    """Triton would round a bare number to f32 wherever it is passed to a function."""
    return tl.full(value.shape, number, value.dtype)


@inline
def fma(first: Lanes, second: Lanes, addend: Lanes) -> Lanes:
    if INTERPRETED and addend.dtype.is_fp32():  # before Triton 3.9, the interpreter's rounds twice
        return (first.to(tl.float64) * second.to(tl.float64) + addend.to(tl.float64)).to(tl.float32)
    return tl.fma(first, second, addend)


@inline
def at_least(value: Lanes, floor: Lanes) -> Lanes:
    return tl.maximum(value, floor, propagate_nan=tl.PropagateNan.ALL)


@inline
def saturated(value: Lanes) -> Lanes:
    largest = like(value, fact(value.dtype, "largest"))
    return tl.minimum(at_least(value, -largest), largest, propagate_nan=tl.PropagateNan.ALL)


@inline
def divide(dividend: Lanes, divisor: Lanes) -> Lanes:
    """Correctly rounded, which `/` is only for f64."""
    # One expression, since Triton also compiles what follows an early return.
    return dividend / divisor if divisor.dtype.is_fp64() else tl.div_rn(dividend, divisor)


@inline
def shifted_exp(z: Lanes, top: Lanes, precise: tl.constexpr) -> Lanes:
    """exp(z) times a factor that depends only on `top`, which z must not be far above.

    A precise one takes `top` off in the exponent, as rounding z - top costs up to 32 eps. The factors of
    neighbouring tops then differ by a power of two, so that rescaling a running sum is exact.
    """
    if precise:
        base = tl.where(tl.abs(top) < LARGEST_DIRECT_PEAK, 0.0, tl.floor(top * (1 / BASE_STEP)) * BASE_STEP)
        rounder = like(top, fact(z.dtype, "rounder"))
        whole = fma(top - base, like(top, LOG2_E), rounder) - rounder
        power, remainder = _split(z - base, -whole + (fact(z.dtype, "exponent_bias") + HEADROOM))
        return _polynomial(remainder, "exp") * power
    return tl.exp2(fma(z - top, like(z, LOG2_E), like(z, HEADROOM)))


@inline
def bounded_exp(z: Lanes, precise: tl.constexpr) -> Lanes:
    """`shifted_exp` around 0 for any z: too large a z gives infinity."""
    ceiling = like(z, (fact(z.dtype, "exponent_bias") + 1 - HEADROOM) * LN_2)
    return shifted_exp(tl.where(z > ceiling, ceiling, z), tl.zeros((1, 1), z.dtype), precise)


@inline
def log1p(rest: Lanes) -> Lanes:
    """For rest >= 0. The second term gives back what rounding 1 + rest lost."""
    total = 1.0 + rest
    return tl.log(total) + (rest - (total - 1.0)) / total


@inline
def tanh(u: Lanes) -> Lanes:
    _, less_one = _decay(u)
    size = _quotient(-less_one, less_one + 2.0)
    return tl.where(u < 0, -size, size)


@inline
def squared_sech(u: Lanes) -> Lanes:
    decay, less_one = _decay(u)
    return _quotient(decay * 4.0, (less_one + 2.0) * (less_one + 2.0))


@inline
def _quotient(dividend: Lanes, divisor: Lanes) -> Lanes:
    """For a divisor from 1 to 4. One step of refinement does what `divide` does with a branch for each entry."""
    inverse = 1.0 / divisor
    estimate = dividend * inverse
    return fma(fma(-divisor, estimate, dividend), inverse, estimate)


@inline
def _decay(u: Lanes) -> Lanes:
    """exp(-2|u|), and that less 1, each to full relative precision."""
    power, remainder = _split(tl.abs(u) * -2.0, like(u, fact(u.dtype, "exponent_bias")))
    less_one = fma(remainder * remainder, _polynomial(remainder, "exp_tail"), remainder)
    return fma(power, less_one, power), fma(power, less_one, power - 1.0)


@inline
def _split(z: Lanes, exponent: Lanes) -> Lanes:
    """A power of two and r, whose power * exp(r) is exp(z) * 2 ** (exponent - bias), or 0 where that underflows."""
    z = at_least(z, exponent * like(exponent, -LN_2))
    rounder = tl.broadcast_to(exponent + fact(z.dtype, "rounder"), z.shape)
    rounded = fma(z, like(z, LOG2_E), rounder)
    whole = rounded - rounder
    if z.dtype.is_fp64():
        bits = rounded.to(tl.int64, bitcast=True)
        remainder = fma(whole, like(z, -fact(z.dtype, "ln_2_high")), z)
        remainder = fma(whole, like(z, -fact(z.dtype, "ln_2_low")), remainder)
    else:
        bits = rounded.to(tl.int32, bitcast=True)
        remainder = fma(whole, like(z, -LN_2), z)  # f32's ln(2) is off by only 0.016 eps
    return (bits << fact(z.dtype, "mantissa_bits")).to(z.dtype, bitcast=True), remainder


@inline
def _polynomial(point: Lanes, name: tl.constexpr) -> Lanes:
    value = like(point, fact(point.dtype, name)[0])
    for position in tl.static_range(1, len(fact(point.dtype, name))):
        value = fma(value, point, like(point, fact(point.dtype, name)[position]))
    return value
