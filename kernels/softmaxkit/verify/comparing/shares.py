"""Sweep terms that `check` and `diff` have in common: each error as a share of its allowance, and counts."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from softmaxkit.dtypes import Array
from softmaxkit.jit.expressions import Entries, Numbers, Term
from softmaxkit.masks import HIGHEST_FILL

CLEAR_SHARE = 0.99


class Pair(NamedTuple):
    expected: Numbers
    observed: Numbers
    error: Numbers  # not negative
    allowed: Numbers
    excused: Numbers  # they agree, whatever their difference is


def share_of(at: Entries[Any], pair: Pair) -> Numbers:
    """Above 1 fails. Never NaN: an error or an allowance that is not a number makes it infinite."""
    return at.where(pair.excused, 0.0, at.smaller(pair.error / pair.allowed, math.inf))


def measures(at: Entries[Any], pair: Pair) -> dict[str, Term]:
    """What every entry is put through."""
    share = share_of(at, pair)
    error = at.where(pair.excused, 0.0, pair.error)
    ulps, relative = in_units(at, error, pair.expected)
    is_ordinary = (pair.expected > HIGHEST_FILL) & (pair.expected < math.inf)
    return {
        "share": Term("each", share),
        "worst": Term("most", share),
        "both_nan": at.count(at.is_nan(pair.expected) & at.is_nan(pair.observed)),
        "finite": at.count(abs(pair.expected) < math.inf),
        "telling": at.count(is_ordinary & (abs(pair.expected) > at.number("resolution"))),
        "widest": Term("most", at.where(pair.excused, 0.0, pair.allowed)),
        "largest_error": Term("most", error),
        "largest_ulps": Term("most", ulps),
        "largest_relative": Term("most", relative),
    }


def clearly_pass(terms: Mapping[str, Array]) -> bool:
    """Whether `measures` in f32 leaves no doubt. Overflow and underflow there end in one of these two."""
    return bool(terms["worst"].max() < CLEAR_SHARE and terms["widest"].max() < math.inf)


def in_units(at: Entries[Any], error: Numbers, expected: Numbers) -> tuple[Numbers, Numbers]:
    """An error in units of the last place, and relative to the value. Tiny values count as the smallest normal."""
    size = at.larger(abs(expected), at.number("smallest_normal"))
    return error / at.binade(size) * at.number("inverse_eps"), error / size


def sampled(at: Entries[Any]) -> dict[str, Term]:
    """The errors of the entries that percentiles are taken of."""
    expected = at.entry("expected")
    error = at.where(at.entry("share") > 0.0, abs(at.entry("observed") - expected), 0.0)
    ulps, relative = (at.smaller(value, math.inf) for value in in_units(at, error, expected))
    return {"ulps": Term("wide", ulps), "relative": Term("wide", relative)}


def counts(at: Entries[Any]) -> dict[str, Term]:
    """How the failing entries fail. Only tiles with a failure are put through this."""
    expected, observed, fails = at.entry("expected"), at.entry("observed"), at.entry("share") > 1.0
    return {
        "failing": at.count(fails),
        "unexpected_nan": at.count(fails & at.is_nan(observed)),
        "unexpected_infinity": at.count(fails & at.equal(abs(observed), math.inf)),
        "unexpected_finite": at.count(fails & (abs(observed) < math.inf) & ~(abs(expected) < math.inf)),
        "unexpected_zero": at.count(fails & at.equal(observed, 0.0)),
    }
