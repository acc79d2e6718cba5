"""The mathematics of the GPU kernels: summarise a patch, merge summaries, and give the result.

Nothing here knows how memory is laid out. Values per entry are [rows, steps] and values per row are [rows, 1].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from softmaxkit.cuda import access, elementary
from softmaxkit.cuda.access import ADD_TO, BIAS, DY, Patch, Unit, X, compute_type
from softmaxkit.cuda.configuration import Configuration, Totals
from softmaxkit.cuda.device import Lanes, inline
from softmaxkit.cuda.elementary import INFINITY, LIFT, divide
from softmaxkit.operations import OPERATIONS


class Loaded(NamedTuple):
    """A patch's values. Those that a formula has no use for stand in as x."""

    x: Any
    z: Any
    dy: Any
    kept: Any


@triton.constexpr_function
def is_precise(fixed: Configuration) -> bool:
    return fixed.formula.compute == "f64" or fixed.formula.precision == "f32"


@triton.constexpr_function
def counts_winners(fixed: Configuration) -> bool:
    """A logarithm's total is 1 + rest. Leaving the winners out of the sum keeps a tiny rest exact."""
    return bool(OPERATIONS[fixed.formula.op].logarithmic and not fixed.formula.backward)


@triton.constexpr_function
def nothing_of(fixed: Configuration) -> float:
    return OPERATIONS[fixed.formula.op].nothing


@inline
def read(unit: Unit, patch: Patch, fixed: tl.constexpr) -> Lanes:
    x = access.load(unit, patch, X, fixed)
    z, dy = x, x
    if fixed.formula.backward:
        dy = tl.where(patch.kept, access.load(unit, patch, DY, fixed), 0.0)
    if fixed.formula.takes_logits:
        z = tl.where(patch.kept, _logit(unit, patch, x, fixed), -INFINITY)
    return Loaded(x, z, dy, patch.kept)


@inline
def _logit(unit: Unit, patch: Patch, x: Lanes, fixed: tl.constexpr) -> Lanes:
    z = x
    if fixed.formula.scaled:
        z *= unit.numbers.scale
    if fixed.formula.capped:
        z = elementary.tanh(z * unit.numbers.inverse_softcap) * unit.numbers.softcap
    if fixed.formula.biased:
        bias = access.load(unit, patch, BIAS, fixed)
        z += bias
    if fixed.formula.tempered:
        z *= unit.numbers.inverse_temperature
    if fixed.formula.saturates:
        z = elementary.saturated(z)
        if fixed.formula.biased:
            z = tl.where(tl.abs(bias) == INFINITY, x + bias, z)
        z = tl.where(tl.abs(x) == INFINITY, x, z)
    return z


@inline
def _top(peak: Lanes) -> Lanes:
    return tl.where(peak == -INFINITY, 0.0, peak)  # an empty row's terms are then all 0


@inline
def _term(z: Lanes, peak: Lanes, fixed: tl.constexpr) -> Lanes:
    """exp(z), times a factor that is the same for all with that peak."""
    if fixed.formula.per_row:  # an infinite peak is the result, and only a NaN may still count
        z, peak = tl.where((peak == INFINITY) & (z == z), -INFINITY, z), tl.where(peak == INFINITY, 0.0, peak)
    return elementary.shifted_exp(z, _top(peak), is_precise(fixed))


@inline
def _sum(values: Lanes, folds: tl.constexpr = 0) -> Lanes:
    """`tl.sum` adds a thread's values one by one, and their errors add up. Folding first makes a tree of that."""
    for _ in tl.static_range(folds):
        values = tl.sum(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), 1)
    return tl.sum(values, 1, keep_dims=True)


@inline
def _peak(values: Lanes, floor: Lanes) -> Lanes:
    """May pass over a NaN, which spoils the row through its term instead."""
    return tl.maximum(tl.max(values, 1, keep_dims=True), floor)


@inline
def nothing(unit: Unit, fixed: tl.constexpr) -> Lanes:
    """The totals before any entry. The peak starts at the sink, whose term `result` adds."""
    zero = tl.full((fixed.rows, 1), 0.0, compute_type(fixed))
    peak = access.load_sinks(unit, fixed) if fixed.formula.has_sinks else zero - INFINITY
    return Totals(peak, zero, zero, zero, zero, zero)


@inline
def summarise(entries: Loaded, floor: Lanes, fixed: tl.constexpr) -> Lanes:
    """A patch's totals, with a peak of at least `floor`."""
    zero = elementary.like(floor, 0.0)
    peak, count, mass, weighted = floor, zero, zero, zero
    if fixed.formula.takes_logits:
        peak = _peak(entries.z, floor)
        z = entries.z
        if counts_winners(fixed):
            wins = z == _top(peak)
            count, z = _sum(wins.to(tl.int32)).to(zero.dtype), tl.where(wins, -INFINITY, z)
        weights = _term(z, peak, fixed)
        mass = _sum(weights, fixed.folds)
    else:
        live = entries.kept & (entries.x != nothing_of(fixed))
        count, weights = _sum(live.to(tl.int32)).to(zero.dtype), tl.where(entries.kept, entries.x, 0.0)
    if fixed.formula.backward and fixed.formula.op != "logsumexp":
        weighted = _sum(weights * entries.dy if fixed.formula.op == "softmax" else entries.dy, fixed.folds)
    return Totals(peak, count, mass, zero, weighted, zero)


@inline
def summarise_parts(parts: Totals, floor: Lanes, fixed: tl.constexpr) -> Lanes:
    """Like `summarise`, for the totals of a row's parts, side by side."""
    peak = _peak(parts.peak, floor)
    parts = _raised(parts, peak, fixed)
    zero = elementary.like(floor, 0.0)
    mass, weighted = _sum(parts.mass + parts.mass_carry), _sum(parts.weighted + parts.weighted_carry)
    return Totals(peak, _sum(parts.count), mass, zero, weighted, zero)


@inline
def merge(totals: Totals, later: Totals, fixed: tl.constexpr) -> Lanes:
    """`later` is a summary whose floor was the peak of `totals`."""
    totals = _raised(totals, later.peak, fixed)
    mass, mass_carry = _add(totals.mass, totals.mass_carry, later.mass)
    weighted, weighted_carry = _add(totals.weighted, totals.weighted_carry, later.weighted)
    return Totals(later.peak, totals.count + later.count, mass, mass_carry, weighted, weighted_carry)


@inline
def _add(total: Lanes, carry: Lanes, addend: Lanes) -> Lanes:
    """Knuth's two-sum, so that the error doesn't grow with a row's length."""
    rounded = total + addend
    taken = rounded - total
    lost = (total - (rounded - taken)) + (addend - taken)
    return rounded, carry + tl.where(tl.abs(rounded) < INFINITY, lost, 0.0)


@inline
def _raised(totals: Totals, peak: Lanes, fixed: tl.constexpr) -> Lanes:
    """The same totals, in the terms of a peak that is no lower."""
    _, count, mass, mass_carry, weighted, weighted_carry = totals
    if fixed.formula.takes_logits:
        former = _term(totals.peak, peak, fixed)
        factor = divide(former, _term(_top(totals.peak), totals.peak, fixed))
        if fixed.formula.per_row:
            factor = tl.where(peak == INFINITY, 0.0, factor)
        mass, mass_carry = mass * factor, mass_carry * factor
        if counts_winners(fixed):
            beaten = tl.where(totals.peak == peak, 0.0, count)
            mass, mass_carry = _add(mass, mass_carry, beaten * former)
            count -= beaten
        if fixed.formula.op == "softmax":
            weighted, weighted_carry = weighted * factor, weighted_carry * factor
    return Totals(peak, count, mass, mass_carry, weighted, weighted_carry)


@inline
def result(unit: Unit, patch: Patch, entries: Loaded, totals: Totals, fixed: tl.constexpr) -> Lanes:
    """What is written, given the totals of whole rows."""
    peak, count, mass = totals.peak, totals.count, totals.mass + totals.mass_carry
    if fixed.formula.has_sinks:
        sink = access.load_sinks(unit, fixed)
        wins = (sink == _top(peak)) & counts_winners(fixed)
        count, mass = count + wins.to(count.dtype), mass + tl.where(wins, 0.0, _term(sink, peak, fixed))
    empty = mass + count == 0
    divisor = tl.where(empty, 1.0, mass)
    if fixed.formula.backward:
        value = _gradient(unit, entries, peak, divisor, totals.weighted + totals.weighted_carry, fixed)
        value = tl.where(entries.kept & ~empty, value, 0.0)
    elif fixed.formula.op == "logsumexp":
        value = peak + tl.where(peak == INFINITY, mass, _log_total(peak, count, mass, fixed))
    elif fixed.formula.op == "log-softmax":
        value = tl.where(entries.kept, (entries.z - _top(peak)) - _log_total(peak, count, mass, fixed), -INFINITY)
    else:
        value = tl.where(entries.kept, _softmax(_term(entries.z, peak, fixed), divisor, fixed), 0.0)
    if fixed.formula.fills_empty_rows:
        value = tl.where(empty, unit.numbers.empty_fill, value)
    if fixed.formula.accumulates:
        value += access.load(unit, patch, ADD_TO, fixed)
    return value


@inline
def _log_total(peak: Lanes, count: Lanes, mass: Lanes, fixed: tl.constexpr) -> Lanes:
    """In units of the winner's term."""
    rest = divide(mass, _term(_top(peak), peak, fixed)) + (count - 1.0)
    return elementary.log1p(tl.where(mass + count == 0, 0.0, rest))


@inline
def _softmax(term: Lanes, mass: Lanes, fixed: tl.constexpr) -> Lanes:
    inverse = 1.0 / mass
    if is_precise(fixed):
        # As good as a division: a lone entry gives exactly 1, and none gives more.
        residue = elementary.fma(-mass, inverse, elementary.like(mass, 1.0)) * inverse
        return elementary.fma(term, tl.broadcast_to(inverse, term.shape), term * residue)
    return term * inverse


@inline
def _gradient(unit: Unit, entries: Loaded, peak: Lanes, mass: Lanes, total: Lanes, fixed: tl.constexpr) -> Lanes:
    """y is term / mass. The division goes to the other factor, so that a subnormal y loses nothing."""
    if fixed.formula.takes_logits:
        term = _term(entries.z, peak, fixed)
    elif fixed.formula.op == "log-softmax":
        term = elementary.bounded_exp(entries.x, is_precise(fixed))
        mass = elementary.bounded_exp(elementary.like(mass, 0.0), is_precise(fixed))
    if fixed.formula.op == "logsumexp":
        dz = (term * divide(elementary.like(mass, LIFT), mass)) * entries.dy * (1 / LIFT)
    elif fixed.formula.op == "log-softmax":
        dz = entries.dy - (term * divide(total * LIFT, mass)) * (1 / LIFT)
    elif fixed.formula.takes_logits:
        lifted = term * divide(elementary.like(mass, LIFT), mass)
        dz = (lifted * (entries.dy - divide(total, mass))) * (1 / LIFT)
    else:
        dz = entries.x * (entries.dy - total)
    if fixed.formula.scaled or fixed.formula.tempered:
        dz *= unit.numbers.slope
    if fixed.formula.capped:
        scores = elementary.saturated(entries.x) * unit.numbers.scale
        dz *= elementary.squared_sech(scores * unit.numbers.inverse_softcap)
    return dz
