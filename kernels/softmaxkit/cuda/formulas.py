"""The mathematics of the GPU kernels: summarise a patch, merge summaries, and give the result.

Nothing here knows how memory is laid out. Values per entry are [rows, steps] and values per row are [rows, 1].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from softmaxkit.cuda import access, elementary
from softmaxkit.cuda.access import ADD_TO, BIAS, DY, Patch, Unit, X, compute_type
from softmaxkit.cuda.device import Block, inline
from softmaxkit.cuda.elementary import INFINITY, LIFT, divide
from softmaxkit.cuda.variant import Totals, Variant


class Entries(NamedTuple):
    """A patch's values. Those that a formula has no use for stand in as x."""

    x: Any
    z: Any
    dy: Any
    kept: Any


@triton.constexpr_function
def is_precise(variant: Variant) -> bool:
    return variant.formula.compute == "f64" or variant.formula.precision == "f32"


@triton.constexpr_function
def counts_winners(variant: Variant) -> bool:
    """Log-softmax's total is 1 + rest. Leaving the winners out of the sum keeps a tiny rest exact."""
    return bool(variant.formula.logarithm and not variant.formula.backward)


@inline
def read(unit: Unit, patch: Patch, variant: tl.constexpr) -> Block:
    x = access.load(unit, patch, X, variant)
    z, dy = x, x
    if variant.formula.backward:
        dy = tl.where(patch.kept, access.load(unit, patch, DY, variant), 0.0)
    if variant.formula.takes_logits:
        z = tl.where(patch.kept, _logit(unit, patch, x, variant), -INFINITY)
    return Entries(x, z, dy, patch.kept)


@inline
def _logit(unit: Unit, patch: Patch, x: Block, variant: tl.constexpr) -> Block:
    z = x
    if variant.formula.scaled:
        z *= unit.numbers.scale
    if variant.formula.capped:
        z = elementary.tanh(z * unit.numbers.inverse_softcap) * unit.numbers.softcap
    if variant.formula.biased:
        bias = access.load(unit, patch, BIAS, variant)
        z += bias
    if variant.formula.tempered:
        z *= unit.numbers.inverse_temperature
    if variant.formula.saturates:
        z = elementary.saturated(z)
        if variant.formula.biased:
            z = tl.where(tl.abs(bias) == INFINITY, x + bias, z)
        z = tl.where(tl.abs(x) == INFINITY, x, z)
    return z


@inline
def _top(peak: Block) -> Block:
    return tl.where(peak == -INFINITY, 0.0, peak)  # an empty row's terms are then all 0


@inline
def _term(z: Block, peak: Block, variant: tl.constexpr) -> Block:
    """exp(z), times a factor that is the same for all with that peak."""
    return elementary.shifted_exp(z, _top(peak), is_precise(variant))


@inline
def _sum(values: Block) -> Block:
    return tl.sum(values, 1, keep_dims=True)


@inline
def _peak(values: Block, floor: Block) -> Block:
    """May pass over a NaN, which spoils the row through its term instead."""
    return tl.maximum(tl.max(values, 1, keep_dims=True), floor)


@inline
def nothing(unit: Unit, variant: tl.constexpr) -> Block:
    """The totals before any entry. The peak starts at the sink, whose term `result` adds."""
    zero = tl.full((variant.rows, 1), 0.0, compute_type(variant))
    peak = access.load_sinks(unit, variant) if variant.formula.has_sinks else zero - INFINITY
    return Totals(peak, zero, zero, zero, zero, zero)


@inline
def summarise(entries: Entries, floor: Block, variant: tl.constexpr) -> Block:
    """A patch's totals, with a peak of at least `floor`."""
    zero = elementary.like(floor, 0.0)
    peak, count, mass, weighted = floor, zero, zero, zero
    if variant.formula.takes_logits:
        peak = _peak(entries.z, floor)
        z = entries.z
        if counts_winners(variant):
            wins = z == _top(peak)
            count, z = _sum(wins.to(tl.int32)).to(zero.dtype), tl.where(wins, -INFINITY, z)
        weights = _term(z, peak, variant)
        mass = _sum(weights)
    else:
        live = entries.kept & (entries.x != (-INFINITY if variant.formula.logarithm else 0.0))
        count, weights = _sum(live.to(zero.dtype)), tl.where(entries.kept, entries.x, 0.0)
    if variant.formula.backward:
        weighted = _sum(entries.dy if variant.formula.logarithm else weights * entries.dy)
    return Totals(peak, count, mass, zero, weighted, zero)


@inline
def summarise_parts(parts: Totals, floor: Block, variant: tl.constexpr) -> Block:
    """Like `summarise`, for the totals of a row's parts, side by side."""
    peak = _peak(parts.peak, floor)
    parts = _raised(parts, peak, variant)
    zero = elementary.like(floor, 0.0)
    mass, weighted = _sum(parts.mass + parts.mass_carry), _sum(parts.weighted + parts.weighted_carry)
    return Totals(peak, _sum(parts.count), mass, zero, weighted, zero)


@inline
def merge(totals: Totals, later: Totals, variant: tl.constexpr) -> Block:
    """`later` is a summary whose floor was the peak of `totals`."""
    totals = _raised(totals, later.peak, variant)
    mass, mass_carry = _add(totals.mass, totals.mass_carry, later.mass)
    weighted, weighted_carry = _add(totals.weighted, totals.weighted_carry, later.weighted)
    return Totals(later.peak, totals.count + later.count, mass, mass_carry, weighted, weighted_carry)


@inline
def _add(total: Block, carry: Block, addend: Block) -> Block:
    """Knuth's two-sum, so that the error doesn't grow with a row's length."""
    rounded = total + addend
    taken = rounded - total
    lost = (total - (rounded - taken)) + (addend - taken)
    return rounded, carry + tl.where(tl.abs(rounded) < INFINITY, lost, 0.0)


@inline
def _raised(totals: Totals, peak: Block, variant: tl.constexpr) -> Block:
    """The same totals, in the terms of a peak that is no lower."""
    _, count, mass, mass_carry, weighted, weighted_carry = totals
    if variant.formula.takes_logits:
        former = _term(totals.peak, peak, variant)
        factor = divide(former, _term(_top(totals.peak), totals.peak, variant))
        mass, mass_carry = mass * factor, mass_carry * factor
        if counts_winners(variant):
            beaten = tl.where(totals.peak == peak, 0.0, count)
            mass, mass_carry = _add(mass, mass_carry, beaten * former)
            count -= beaten
        if not variant.formula.logarithm:
            weighted, weighted_carry = weighted * factor, weighted_carry * factor
    return Totals(peak, count, mass, mass_carry, weighted, weighted_carry)


@inline
def result(unit: Unit, patch: Patch, entries: Entries, totals: Totals, variant: tl.constexpr) -> Block:
    """What is written, given the totals of whole rows."""
    peak, count, mass = totals.peak, totals.count, totals.mass + totals.mass_carry
    if variant.formula.has_sinks:
        sink = access.load_sinks(unit, variant)
        wins = (sink == _top(peak)) & counts_winners(variant)
        count, mass = count + wins.to(count.dtype), mass + tl.where(wins, 0.0, _term(sink, peak, variant))
    empty = mass + count == 0
    divisor = tl.where(empty, 1.0, mass)
    if variant.formula.backward:
        value = _gradient(unit, entries, peak, divisor, totals.weighted + totals.weighted_carry, variant)
        value = tl.where(entries.kept & ~empty, value, 0.0)
    elif variant.formula.logarithm:
        rest = tl.where(empty, 0.0, divide(mass, _term(_top(peak), peak, variant)) + (count - 1.0))
        value = tl.where(entries.kept, (entries.z - _top(peak)) - elementary.log1p(rest), -INFINITY)
    else:
        value = tl.where(entries.kept, _softmax(_term(entries.z, peak, variant), divisor, variant), 0.0)
    if variant.formula.fills_empty_rows:
        value = tl.where(empty, unit.numbers.empty_fill, value)
    if variant.formula.accumulates:
        value += access.load(unit, patch, ADD_TO, variant)
    return value


@inline
def _softmax(term: Block, mass: Block, variant: tl.constexpr) -> Block:
    inverse = 1.0 / mass
    if is_precise(variant):
        # As good as a division: a lone entry gives exactly 1, and none gives more.
        residue = elementary.fma(-mass, inverse, elementary.like(mass, 1.0)) * inverse
        return elementary.fma(term, tl.broadcast_to(inverse, term.shape), term * residue)
    return term * inverse


@inline
def _gradient(unit: Unit, entries: Entries, peak: Block, mass: Block, total: Block, variant: tl.constexpr) -> Block:
    """y is term / mass. The division goes to the other factor, so that a subnormal y loses nothing."""
    if variant.formula.takes_logits:
        term = _term(entries.z, peak, variant)
    elif variant.formula.logarithm:
        term = elementary.bounded_exp(entries.x, is_precise(variant))
        mass = elementary.bounded_exp(elementary.like(mass, 0.0), is_precise(variant))
    if variant.formula.logarithm:
        dz = entries.dy - (term * divide(total * LIFT, mass)) * (1 / LIFT)
    elif variant.formula.takes_logits:
        lifted = term * divide(elementary.like(mass, LIFT), mass)
        dz = (lifted * (entries.dy - divide(total, mass))) * (1 / LIFT)
    else:
        dz = entries.x * (entries.dy - total)
    if variant.formula.scaled or variant.formula.tempered:
        dz *= unit.numbers.slope
    if variant.formula.capped:
        scores = elementary.saturated(entries.x) * unit.numbers.scale
        dz *= elementary.squared_sech(scores * unit.numbers.inverse_softcap)
    return dz
