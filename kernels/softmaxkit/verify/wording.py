"""The one sentence that a comparison leads with, without its full stop."""

import math

from softmaxkit.verify.records import Errors


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def agreement(errors: Errors) -> str:
    if not errors.finite_entries:
        return "Nothing finite was compared that could have differed"
    subject = "The 1 entry is" if errors.entries == 1 else f"All {errors.entries:,} entries are"
    if not errors.worst_share:
        return f"{subject} exact"
    return f"{subject} within the allowance; the worst uses {errors.worst_share:.1%} of it"


def shared_nans(count: int) -> str:
    """A clause to end a summary with, if there are any."""
    return f"; both hold NaN in {counted(count, 'place')}" * bool(count)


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
