"""What the spelling of a text's numbers proves about their precision, and so which dtype they get.

0.1 in JSON is the shortest form of an exact number. Digits are a precision only where a fixed format printed them.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from softmaxkit import dtypes, tiles
from softmaxkit.dtypes import F32, Array
from softmaxkit.verify.precision import Precision, of_digits, of_steps
from softmaxkit_cli.formats.text.numerals import Reading

F32_DIGITS, F64_DIGITS = 9, 16  # So many significant digits identify an f32 value, and lose nothing that f64 shows.
LONG = 7  # Nobody types this many significant digits, but most f32 values need them.
FEWEST_FIXED = 4  # With fewer digits, numbers of equal length are as likely to have been typed as printed.
G_DIGITS, NUMPY_DECIMALS = 6, 8  # The defaults of %g and C++ streams, and of NumPy. Both drop trailing zeros.

_PARTS = re.compile(r"[-+]?([0-9]*)\.?([0-9]*)(?:e([-+]?[0-9]+))?")


class Numeral(NamedTuple):
    value: float
    digits: int  # Significant ones, with any trailing zeros.
    decimals: int  # After the point, in the mantissa if there is an exponent.
    has_exponent: bool
    is_padded: bool  # It is longer than the shortest form of its value.


def typed(reading: Reading, is_json: bool, exactly: bool) -> tuple[Array, Precision | None]:
    """Return the values in their dtype, and the precision of their digits if a fixed format printed them.

    Args:
        reading: The text's numbers, as f64 or as whole numbers.
        is_json: Its writers give the shortest forms, so only padding with zeros shows a fixed format.
        exactly: Numbers that may have been typed stay f64, as a verdict needs them, instead of becoming f32.
    """
    numerals = [one for one in map(_numeral, set(reading.numerals)) if one]
    values, printed = reading.values, _printed(numerals, reading.printer, is_json)
    if (named := _named_dtype(reading)) and (dtypes.is_float(named) or values.dtype.kind == "i"):
        with np.errstate(over="ignore"):
            return values.astype(named), printed
    is_shown = printed is not None or sum(one.digits >= LONG and not one.is_padded for one in numerals) > 1
    if values.dtype.kind == "f" and (is_shown or not exactly) and _are_f32(values, numerals, printed):
        return values.astype(F32), printed
    return values, printed


def _named_dtype(reading: Reading) -> dtypes.DType | None:
    default = "float32" if reading.printer == "pytorch" and reading.values.dtype.kind == "f" else None
    names = (short for short, long in dtypes.LONG_NAMES.items() if long == (reading.dtype or default))
    return next((dtypes.BY_NAME[name] for name in names if name != "bool"), None)


def _numeral(word: str) -> Numeral | None:
    """None for infinities and NaN, and for whole numbers, which may be labels and say nothing of a format."""
    if not (parts := _PARTS.fullmatch(word)) or not ("." in word or parts[3]):
        return None
    whole, decimals, exponent = parts.groups()
    # Python, JSON and %g write an exponent only outside this range.
    is_padded = (len(decimals) > 1 and decimals.endswith("0")) or (bool(exponent) and -5 < float(exponent) < 6)
    return Numeral(float(word), len((whole + decimals).lstrip("0")), len(decimals), bool(exponent), is_padded)


def _printed(numerals: list[Numeral], printer: str | None, is_json: bool) -> Precision | None:
    # A fraction such as 0.109375 is exact as it stands, and shows no format unless it is padded.
    with np.errstate(over="ignore"):
        rounded = [one for one in numerals if not is_json and float(F32.type(one.value)) != one.value]
    most_decimals = max((one.decimals for one in numerals), default=0)
    if len({(one.decimals, one.has_exponent) for one in numerals}) == 1 and most_decimals:  # such as %.4f and %.3e
        is_fixed = any(one.is_padded for one in numerals) or printer == "pytorch"
        if most_decimals < F64_DIGITS - 1 and (is_fixed or (most_decimals >= FEWEST_FIXED and len(rounded) > 1)):
            return of_digits(most_decimals + 1) if numerals[0].has_exponent else of_steps(10.0**-most_decimals)
    if printer == "numpy" and most_decimals == NUMPY_DECIMALS and not any(one.has_exponent for one in numerals):
        return of_steps(10.0**-NUMPY_DECIMALS)
    # With %g, nine numbers in ten have all of its digits, whatever their size.
    most = max((one.digits for one in numerals), default=0)
    full = Counter(one.decimals + one.has_exponent * F64_DIGITS for one in rounded if one.digits == most)
    is_general = full.total() > 1 and 2 * full.total() >= len(numerals) and (most == G_DIGITS or len(full) > 1)
    return of_digits(most) if is_general and FEWEST_FIXED <= most < F64_DIGITS and most not in (8, F32_DIGITS) else None


def _are_f32(values: Array, numerals: list[Numeral], printed: Precision | None) -> bool:
    """Whether each number is what printing some f32 value with that many digits gives."""
    with np.errstate(all="ignore"):
        if any(float(f"{F32.type(one.value).item():.{max(one.digits, 1)}g}") != one.value for one in numerals):
            return False
        # The sample may have missed a number with more digits, or one beyond f32's range.
        most, flat = max((one.digits for one in numerals), default=0), values.reshape(-1)
        rtol, atol = 10.0 ** (1 - most) if most > F32_DIGITS else 2.0**-24, printed.floor if printed else 2.0**-150
        parts = (flat[start : start + tiles.CACHED_ENTRIES] for start in range(0, flat.size, tiles.CACHED_ENTRIES))
        return all(np.allclose(part.astype(F32), part, rtol, atol, equal_nan=True) for part in parts)
