"""exp, log1p and tanh on vectors, written once for every target and width."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from softmaxkit.jit.builder import Term, Value, intrinsic, maximum, minimum, select, unify

# Multiples of exp(r) for |r| <= 0.3472, by result type, lowest power first, with their relative errors.
# The highest coefficient is 1 and left out: a common factor cancels in a softmax, and it saves a product.
# tools/fit_polynomials.py makes them.
EXP_POLYNOMIALS = {
    "bf16": (6.035847, 6.0372825, 3.0482094),  # 7.5e-05
    "f16": (24.120852, 24.11998, 12.061494, 4.0502205),  # 2.6e-06
    "f32": (120.51755, 120.5175, 60.257427, 20.087358, 5.051646),  # 7.8e-08
    "f64": (
        3637925.707420055,
        3637925.7074200786,
        1818962.8537099268,
        606320.9512326559,
        151580.2378156624,
        30316.047750600195,
        5052.67445030548,
        721.8070485943032,
        90.22754268080548,
        10.055250489162324,
    ),  # 2.3e-16
}
LOG2_E, LN_2 = math.log2(math.e), math.log(2)
# Up to this size a peak is taken off in the exponent, which is exact. From here on z - peak is exact instead,
# for every z near enough to matter.
LARGEST_DIRECT_PEAK = 8192.0


class Format(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    largest: float
    ln_2_high: float  # short enough that its product with any exponent in use is exact
    ln_2_low: float
    series_terms: int  # of exp's Taylor series, for full precision on |r| <= ln(2)/2

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, which then lies in the low bits."""
        return 1.5 * 2.0**self.mantissa_bits


FORMATS = {
    "float": Format(23, 127, 3.4028234663852886e38, 0.693359375, -2.1219444005469057e-4, 7),
    "double": Format(52, 1023, 1.7976931348623157e308, 0.6931471803691238, 1.9082149292705877e-10, 13),
}


class Shift(NamedTuple):
    """What brings a row's exponentials into range."""

    base: Term  # subtracted from z
    rounder: Term  # the format's, plus the power of two that every result is multiplied by
    floor: Term  # z - base at which the result is exactly 0


class Elementary:
    """Functions of vectors of `element`, accurate enough for a result of the dtype named `precision`."""

    def __init__(self, element: str, precision: str, has_fma: bool) -> None:
        self.element, self.format, self.has_fma = element, FORMATS[element], has_fma
        self.polynomial = EXP_POLYNOMIALS[precision]
        self.precise = precision in ("f32", "f64")

    def multiply_add(self, first: Term, second: Term, addend: Term) -> Value:
        values = unify(first, second, addend)
        return intrinsic("fma", *values) if self.has_fma else values[0] * values[1] + values[2]

    def fixed_shift(self, base: Term, headroom: int) -> Shift:
        """Makes `shifted_exp(base)` about 2 ** headroom times the polynomial's constant term."""
        exponent = self.format.exponent_bias + headroom
        return Shift(base, self.format.rounder + exponent, -exponent * LN_2)

    def shift(self, peak: Value, headroom: int) -> Shift:
        """Like `fixed_shift`, without the error of rounding z - peak, which reaches 32 eps in f32."""
        direct = abs(peak) < LARGEST_DIRECT_PEAK
        base = select(direct, 0.0, peak)
        power = self.multiply_add(select(direct, peak, 0.0), LOG2_E, self.format.rounder) - self.format.rounder
        exponent = (self.format.exponent_bias + headroom) - power
        return Shift(base, exponent + self.format.rounder, exponent * -LN_2)

    def shifted_exp(self, z: Value, shift: Shift) -> Value:
        """exp(z) times a factor that depends only on `shift`. z must not be far above the shift's peak."""
        based = z - shift.base if shift.base else z
        power, remainder = self._split(maximum(shift.floor, based), shift.rounder)
        *lower, highest = self.polynomial
        return self._horner(remainder, lower, remainder + highest) * power

    def bounded_exp(self, z: Value, headroom: int) -> Value:
        """`shifted_exp` around 0 for any z: too large a z gives infinity."""
        ceiling = (self.format.exponent_bias + 1 - headroom) * LN_2
        return self.shifted_exp(minimum(ceiling, z), self.fixed_shift(0.0, headroom))

    def tanh(self, u: Value) -> Value:
        _, less_one = self._decay(u)
        return intrinsic("copysign", less_one / (less_one + 2.0), u)

    def squared_sech(self, u: Value) -> Value:
        decay, less_one = self._decay(u)
        return decay * 4.0 / ((less_one + 2.0) * (less_one + 2.0))

    def log1p(self, rest: Value) -> Value:
        """log(1 + rest) for finite rest >= 0, or NaN."""
        bits, width = (rest + 1.0).bits(), self.format.mantissa_bits
        power = (bits - rest.like(math.sqrt(0.5)).bits()) >> width
        fraction = select(power.equals(0), rest, (bits - (power << width)).view(self.element) - 1.0)
        # log(1 + f) = 2 atanh(s) = f - s (f - 2 s^2 / 3 - 2 s^4 / 5 ...) with s = f / (2 + f).
        ratio = fraction / (fraction + 2.0)
        square = ratio * ratio
        *lower, highest = [2 / (2 * term + 3) for term in range(self.format.series_terms - 3)]
        series = self._horner(square, lower, square.like(highest)) * square
        logarithm = self.multiply_add(ratio, series - fraction, fraction)
        return self.multiply_add(power.cast("i32").cast(self.element), LN_2, logarithm) + (rest - rest)

    def _decay(self, u: Value) -> tuple[Value, Value]:
        """exp(-2|u|), and that less 1, each to full relative precision."""
        shift = self.fixed_shift(0.0, 0)
        power, remainder = self._split(maximum(shift.floor, abs(u) * -2.0), shift.rounder)
        *lower, highest = [1 / math.factorial(term) for term in range(2, self.format.series_terms + 1)]
        series = self._horner(remainder, lower, remainder.like(highest))
        less_one = self.multiply_add(remainder * remainder, series, remainder)
        return self.multiply_add(power, less_one, power), self.multiply_add(power, less_one, power - 1.0)

    def _split(self, z: Value, rounder: Term) -> tuple[Value, Value]:
        """A power of two and a remainder r, such that exp(z) is proportional to power * exp(r)."""
        rounded = self.multiply_add(z, LOG2_E, rounder)
        power, whole = (rounded.bits() << self.format.mantissa_bits).view(self.element), rounded - rounder
        if self.has_fma and self.element == "float":
            # f32's ln(2) is off by only 0.016 eps, so a term 2 ** -126 of the peak gains just 2 eps of error.
            return power, self.multiply_add(whole, -LN_2, z)
        remainder = self.multiply_add(whole, -self.format.ln_2_high, z)
        return power, self.multiply_add(whole, -self.format.ln_2_low, remainder)

    def _horner(self, point: Value, lower: Sequence[float], value: Value) -> Value:
        for coefficient in reversed(lower):
            value = self.multiply_add(value, point, coefficient)
        return value
