"""The sentences that a comparison leads with, and their clauses."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import DType
from softmaxkit.verify.precision import Precision
from softmaxkit.verify.records import Cause, Errors, Pattern
from softmaxkit.verify.tolerance import Tolerance

# The fields of `Errors` that `not_compared` takes.
UNCOMPARED = ("both_nan", "skipped_rows", "unresolved_rows", "coarse_rows")
MOST_SHORT_DIGITS = 6  # A value with no more significant digits than this has probably been rounded for printing.


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def contrasted(first: float, second: float) -> tuple[str, str]:
    """With as many digits as tell them apart."""
    digits = next((digits for digits in range(6, 17) if f"{first:.{digits - 2}g}" != f"{second:.{digits - 2}g}"), 17)
    return f"{first:.{digits}g}", f"{second:.{digits}g}"


def agreement(errors: Errors, precision: Precision | None = None) -> str:
    """`precision` is the one judged, where that is not simply the tensors' dtype."""
    if not errors.finite_entries and errors.coarse_rows:
        return "Nothing was compared"
    if not errors.finite_entries:
        what = "is smaller than the last printed digit" if errors.unresolved_rows else "is NaN, infinite or masked"
        return f"Nothing was compared: every value {what}"
    subject = "The 1 entry is" if errors.entries == 1 else f"All {errors.entries:,} entries are"
    if not errors.worst_share:
        return f"{subject} equal"
    own = f" for {precision.name}" if precision else ""
    return f"{subject} within the allowance{own}; the worst uses {errors.worst_share:.1%} of it"


def not_compared(both_nan: int, skipped_rows: int, unresolved_rows: int, coarse_rows: int) -> str:
    """Return the clauses that end a summary, for whatever the verdict says nothing about. See `Errors`."""
    clauses = {
        f"; both hold NaN in {counted(both_nan, 'place')}": both_nan,
        f"; {counted(skipped_rows, 'row')} left out": skipped_rows,
        f"; in {counted(unresolved_rows, 'row')} every value is too small for this precision to show": unresolved_rows,
        f"; {counted(coarse_rows, 'row')} not compared, since rounding such large logits can give almost any result": (
            coarse_rows
        ),
    }
    return "".join(clause for clause, count in clauses.items() if count)


def not_compared_in(*errors: Errors) -> str:
    return not_compared(*(sum(getattr(one, name) for one in errors) for name in UNCOMPARED))


def disagreement(errors: Errors, row_measure: str) -> str:
    """`row_measure` is what else a row can fail by."""
    rows = f"{errors.failing_rows:,} of {counted(errors.rows, 'row')}"
    size = f", by up to {times(errors.worst_share)} the allowance" if errors.worst_share < math.inf else ""
    if not errors.failing_entries:
        return f"The {row_measure} is off in {rows}{size}"
    verb = "is" if errors.failing_entries == 1 else "are"
    return f"{errors.failing_entries:,} of {counted(errors.entries, 'entry')} {verb} off, in {rows}{size}"


def times(share: float) -> str:
    return f"{share:,.0f}x" if 100 <= share < 1e6 else f"{share:.3g}x"


def verdict(
    errors: Errors, causes: Sequence[Cause], pattern: Pattern | None, idle_rows: int, precision: Precision | None = None
) -> str:
    """`check`'s whole sentence. `idle_rows` are empty or NaN, and `precision` is as for `agreement`."""
    nans = not_compared_in(errors)
    if not errors.failing_rows:
        idle = ", but every row is empty or NaN" * (idle_rows >= errors.rows and errors.finite_entries > 0)
        return f"{agreement(errors, precision)}{idle}{nans}."
    named = "".join(
        f"{(' and ' if cause.also else ' or ') * bool(place)}{cause.id}" for place, cause in enumerate(causes)
    )
    return f"{disagreement(errors, 'sum')}: {named or f'no known cause ({pattern and pattern.kind})'}{nans}."


def nothing_compared(errors: Errors) -> Pattern | None:
    """The pattern of a failure without a failing row."""
    if errors.finite_entries:
        return None
    if errors.coarse_rows:
        advice = "a large bias or fill that covers whole rows; give it as the mask instead"
        return Pattern("support", "the logits' differences are lost in their rounding", advice, ())
    if errors.unresolved_rows:
        return Pattern("support", "zeros would pass as well", "the format: print with %.9g, or save as .npy", ())
    summary = "both sides hold only NaN, infinities and what a mask leaves"
    return Pattern("non-finite", summary, "the step that made the input", ())


def declared_precision(tolerance: Tolerance, errors: Errors) -> Iterator[str]:
    if tolerance.printed:
        yield f"the input is printed with {tolerance.printed.name}, which may move a probability by 1% at most"
    if (found := tolerance.found) and found.coding:
        worst, allowed = (value / found.coding.scale for value in (errors.largest_error, tolerance.atol or found.floor))
        yield f"judged in {found.name}: the worst entry is {worst:.3g} steps off, and {allowed:.2g} are allowed"
    elif found:
        yield f"the result is printed with {found.name}, so that is the precision judged"


def short_digits(errors: Errors, stored: DType) -> Iterator[str]:
    """Yield advice if the worst values of a failure are the right ones, rounded to a few digits."""
    held = np.float32 if stored == dtypes.F32 else np.float64
    with np.errstate(over="ignore"):
        spelt = [(Decimal(str(held(spot.observed))).normalize(), spot) for spot in errors.worst if spot.share > 1]
    if any(0 < abs(spot.observed) % 1 < 1 for _, spot in spelt) and all(
        number.is_finite()
        and len(number.as_tuple().digits) <= MOST_SHORT_DIGITS
        and abs(spot.observed - spot.expected) < 0.51 * 10.0 ** min(int(number.as_tuple().exponent), -1)
        for number, spot in spelt
    ):
        fix = f"save more digits (%.9g), or give an atol of {2 * errors.largest_error:.1g}"
        yield f"the worst values are right to their last digit; if they were rounded for printing, {fix}"


def found_precision(found: Precision, stored: DType, with_input: bool, subject: str = "the result holds") -> str:
    subject = "input and result hold" if with_input else subject
    held = f"{found.name} values" if found.dtype else f"only {found.name}"
    return f"{subject} {held}, saved as {dtypes.name_of(stored)}, so that is the precision judged"
