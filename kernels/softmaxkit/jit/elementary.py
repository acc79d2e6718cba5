"""exp, log1p and tanh on vectors, written once for every target and width."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from softmaxkit.jit.builder import Term, Type, Value, concatenate, intrinsic, maximum, minimum, select, unify
from softmaxkit.jit.target import Target

# exp(z) is 2 ** (n / entries) * exp(r), where a table has the powers of two between 1 and 2. These are multiples of
# exp(r), by result type and the table's entries, lowest power first, with their relative errors.
# The highest coefficient is 1 and left out: a common factor cancels in a softmax, and it saves a product.
# tools/fit_polynomials.py makes them.
# fmt: off
EXP_POLYNOMIALS: dict[tuple[str, int], tuple[float, ...]] = {
    ("bf16", 1): (6.035779, 6.037209, 3.048118,),  # 7.5e-05
    ("bf16", 32): (1.0000412,),  # 3.1e-05
    ("f16", 1): (24.120642, 24.119774, 12.061385, 4.050129,),  # 2.6e-06
    ("f16", 32): (2.0000155, 2.0000465,),  # 5.8e-08
    ("f32", 1): (120.51675, 120.5167, 60.257034, 20.087221, 5.0515566,),  # 7.6e-08
    ("f32", 32): (2.0000155, 2.0000465,),  # 5.8e-08
    ("f64", 1): (3637908.531859736, 3637908.5318597592, 1818954.2659297683, 606318.0886392994, 151579.52216726716,
        30315.90461987389, 5052.650596166585, 721.8036542449647, 90.2271121536779, 10.055146649281683,),  # 2.2e-16
    ("f64", 16): (720.0108507640057, 720.0108507640074, 360.0054253819991, 120.00180843159492, 30.000452133337706,
        6.00021099196823,),  # 9.1e-18
}
# fmt: on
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

    def __init__(self, element: str, precision: str, target: Target) -> None:
        self.element, self.format, self.has_fma = element, FORMATS[element], target.fma
        # One instruction picks from two of AVX-512's registers. Smaller tables save no more than they cost.
        entries = 1024 // Type(element).bits
        self.entries = entries if target.vector_bytes == 64 and (precision, entries) in EXP_POLYNOMIALS else 1
        self.polynomial = EXP_POLYNOMIALS[precision, self.entries]
        self.gain = math.log2(self.polynomial[0]) + 1  # powers of two by which a term may exceed its shift's headroom
        self.precise = precision in ("f32", "f64")

    def multiply_add(self, first: Term, second: Term, addend: Term) -> Value:
        values = unify(first, second, addend)
        return intrinsic("fma", *values) if self.has_fma else values[0] * values[1] + values[2]

    def fixed_shift(self, base: Term, headroom: int) -> Shift:
        """Makes `shifted_exp(base)` about 2 ** headroom times the polynomial's constant term."""
        exponent = self.format.exponent_bias + headroom
        return Shift(base, self.format.rounder / self.entries + exponent, -exponent * LN_2)

    def shift(self, peak: Value, headroom: int) -> Shift:
        """Like `fixed_shift`, without the error of rounding z - peak, which reaches 32 eps in f32."""
        direct = abs(peak) < LARGEST_DIRECT_PEAK
        base = select(direct, 0.0, peak)
        # An even power, so that a tie in `_split` goes the same way under every shift.
        power = (
            self.multiply_add(select(direct, peak, 0.0), LOG2_E / 2, self.format.rounder) - self.format.rounder
        ) * 2.0
        exponent = (self.format.exponent_bias + headroom) - power
        return Shift(base, exponent + self.format.rounder / self.entries, exponent * -LN_2)

    def shifted_exp(self, z: Value, shift: Shift) -> Value:
        """exp(z) times a factor that depends only on `shift`. z must not be far above the shift's peak."""
        based = z - shift.base if shift.base else z
        tabled = self.entries > 1
        power, remainder = self._split(based if tabled else maximum(shift.floor, based), shift.rounder, self.entries)
        *lower, highest = self.polynomial
        term = self._horner(remainder, lower, remainder + highest) * power
        # A tabled power is subnormal just above the floor, and a product with it slow. AVX-512 skips masked lanes.
        return select(based < shift.floor + LN_2, 0.0, term) if tabled else term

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
        bias = self.format.exponent_bias
        power, remainder = self._split(maximum(-bias * LN_2, abs(u) * -2.0), self.format.rounder + bias, 1)
        *lower, highest = [1 / math.factorial(term) for term in range(2, self.format.series_terms + 1)]
        series = self._horner(remainder, lower, remainder.like(highest))
        less_one = self.multiply_add(remainder * remainder, series, remainder)
        return self.multiply_add(power, less_one, power), self.multiply_add(power, less_one, power - 1.0)

    def _split(self, z: Value, rounder: Term, entries: int) -> tuple[Value, Value]:
        """A power of two and a remainder r, such that exp(z) is proportional to power * exp(r)."""
        rounded = self.multiply_add(z, LOG2_E, rounder)
        bits, whole = rounded.bits() << (self.format.mantissa_bits - entries.bit_length() + 1), rounded - rounder
        power = (bits + self._from_table(rounded.bits()) if entries > 1 else bits).view(self.element)
        if self.has_fma and self.element == "float":
            # f32's ln(2) is off by only 0.016 eps, so a term 2 ** -126 of the peak gains just 2 eps of error.
            return power, self.multiply_add(whole, -LN_2, z)
        remainder = self.multiply_add(whole, -self.format.ln_2_high, z)
        return power, self.multiply_add(whole, -self.format.ln_2_low, remainder)

    def _from_table(self, index: Value) -> Value:
        """The mantissa of 2 ** (j / entries), for the j in the low bits, less the bits that j itself brings there."""
        code, element, lanes, one = index.code, index.type.element, self.entries // 2, 1 << self.format.mantissa_bits
        powers = (Decimal(2) ** (Decimal(j) / self.entries) for j in range(self.entries))
        table = [round((power - 1) * one) - j * one // self.entries for j, power in enumerate(powers)]
        low, high = code.vector(table[:lanes], element), code.vector(table[lanes:], element)
        pick = f"llvm.x86.avx512.vpermi2var.{'d' if element == 'i32' else 'q'}.512"
        parts = [
            code.call(low.type, pick, low, index.part(first, lanes), high) for first in range(0, index.lanes, lanes)
        ]
        return concatenate(parts).part(0, index.lanes)

    def _horner(self, point: Value, lower: Sequence[float], value: Value) -> Value:
        for coefficient in reversed(lower):
            value = self.multiply_add(value, point, coefficient)
        return value
