"""The mathematics of the native kernels: passes over a row, each a reduction, and a last that writes.

Nothing here knows how memory is laid out. `at` is a patch of entries, or in a `finish` a vector of rows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from softmaxkit.jit.builder import Term, Value, clamp, maximum, minimum, select
from softmaxkit.jit.elementary import LARGEST_DIRECT_PEAK, LOG2_E, Elementary, Shift
from softmaxkit.jit.formula import Formula
from softmaxkit.jit.reductions import ANY_BIT, COMPENSATED_SUM, MAXIMUM, SUM, Named, Reductions

# The peak's term is about 2 ** HEADROOM, so that terms far too small to matter are still normal numbers.
HEADROOM = 52
# A guessed shift gives the very bits of the right one, while the peak's term lies between these powers of two...
LEAST_HEADROOM = 26
LEAST_PLAIN_HEADROOM = 3  # ...or this, if no term is of use that gives a subnormal probability, and those are flushed
MOST_HEADROOM = 97  # of the whole sum, whose inverse needs room for 28 more bits
MISSED = "missed"  # not 0 for a row whose shift was guessed too far off
# The backward pass holds probabilities times 2 ** LIFT: a subnormal one times a gradient can be normal.
LIFT = 14
# Not 0 for a row that is empty, holds NaN or has a huge peak. Others get the same bits in fewer steps.
UNUSUAL = "unusual"


class Place(Protocol):
    """Where a formula is being worked out: `patch.Patch` is one."""

    formula: Formula
    math: Elementary
    ordinary: bool  # no row here is unusual
    all_dropped: bool
    flushes: bool  # subnormal results become 0

    def load(self, name: str) -> Value: ...
    def row(self, name: str) -> Value: ...
    def number(self, name: str) -> Value: ...
    def constant(self, number: float) -> Value: ...
    def remember(self, name: str, compute: Callable[[], Value]) -> Value: ...
    def where_kept(self, value: Value, otherwise: float) -> Value: ...
    def outside_padding(self, value: Value) -> Value: ...


# The values that may be kept for later passes, and the layer of the stash that each lies in.
STASH_LAYERS = {"z": 0, "term": 0, "y": 0, "dy": 1}


class Pass(NamedTuple):
    reductions: Reductions
    terms: Callable[[Place], Named] | None  # what each reduction takes in, or `out`. None: no entry is visited
    finish: Callable[[Place], Named] = lambda at: {}  # values per row, for later passes, or `out`


def passes(formula: Formula, guessing: bool) -> list[Pass]:
    """A `guessing` kernel has no pass for the maximum. It sums with a guessed shift, and again if that missed."""
    total = COMPENSATED_SUM if formula.precision in ("f32", "f64") else SUM
    if not formula.takes_logits:
        return [Pass(Reductions(sum=total, live=ANY_BIT), saved_terms, finish_saved), writing(gradient)]
    normaliser = Pass(Reductions(total=total), lambda at: {"total": term(at)}, finish_total)
    if formula.op == "log-softmax" and not formula.backward:
        winner = MAXIMUM._replace(identity=0.0, losers_to="total")
        normaliser = Pass(Reductions(total=total, winner=winner), winner_apart, finish_log)
    first = (
        [with_peak(normaliser)] if guessing else [Pass(Reductions(peak=MAXIMUM), peak_terms, finish_peak), normaliser]
    )
    if formula.backward:
        summing = [Pass(Reductions(sum=total), lambda at: {"sum": summand(at)})] * (formula.op != "logsumexp")
        return [*first, *summing, writing(gradient)]
    last = {
        "softmax": writing(softmax),
        "log-softmax": writing(log_softmax),
        "logsumexp": Pass(Reductions(), None, logsumexp),
    }
    return [*first, last[formula.op]]


def with_peak(normaliser: Pass) -> Pass:
    """Also finds each row's peak, and from that whether the guess was near enough."""

    def terms(at: Place) -> Named:
        assert normaliser.terms
        return normaliser.terms(at) | peak_terms(at)

    return Pass(Reductions(normaliser.reductions, peak=MAXIMUM), terms, lambda at: normaliser.finish(at) | missed(at))


def z(at: Place) -> Value:
    return at.remember("z", lambda: at.where_kept(logit(at), -math.inf))


def logit(at: Place) -> Value:
    formula = at.formula
    value = x = at.load("x")
    if formula.scaled:
        value = value * at.number("scale")
    if formula.capped:
        value = at.math.tanh(value * at.number("inverse_softcap")) * at.number("softcap")
    if formula.biased:
        bias = at.load("bias")
        value = value + bias
    if formula.tempered:
        value = value * at.number("inverse_temperature")
    if not formula.saturates:
        return value
    value = clamp(value, -at.math.format.largest, at.math.format.largest)
    if formula.biased:
        value = select(abs(bias).equals(math.inf), x + bias, value)
    return select(abs(x).equals(math.inf), x, value)


def peak_terms(at: Place) -> Named:
    return {"peak": z(at)}


def top(at: Place) -> Value:
    """The row's largest logit or sink; 0 in an empty row, whose terms are then all 0."""
    peak = maximum(at.load("sinks"), at.row("peak")) if at.formula.has_sinks else at.row("peak")
    return select(peak.equals(-math.inf), 0.0, peak)


def shift_for(math: Elementary, peak: Value) -> Named:
    shift = math.shift(peak, HEADROOM)
    return {UNUSUAL: peak.like(0.0) + shift.base, **shift._asdict()}


def finish_peak(at: Place) -> Named:
    return shift_for(at.math, top(at))


def missed(at: Place) -> Named:
    plain = at.flushes and at.formula.op != "log-softmax" and not at.formula.backward
    room = at.math.format.exponent_bias - 127  # what a wider type has beyond f32's range
    least = LEAST_PLAIN_HEADROOM if plain else LEAST_HEADROOM + at.math.format.mantissa_bits - 23
    headroom = (top(at) - at.row("floor")) * LOG2_E - at.math.format.exponent_bias
    most = MOST_HEADROOM + room * 3 // 4
    near = (headroom > least) & (headroom < most - at.math.gain) & ~(at.row("total") > 2.0**most)
    empty = at.row("peak").equals(-math.inf) & top(at).equals(0.0) & (not at.formula.has_sinks)
    return {MISSED: select((near & (abs(top(at)) < LARGEST_DIRECT_PEAK)) | empty, at.constant(0.0), 1.0)}


def exponential(at: Place, value: Value) -> Value:
    """exp(value), times a factor that is the same all along the row."""
    if at.formula.per_row and not at.ordinary:  # an infinite peak has a term too, so that only NaN spoils the sum
        value = select(value.equals(at.row("base")), 0.0, value - at.row("base"))
        return at.math.shifted_exp(value, Shift(0.0, at.row("rounder"), at.row("floor")))
    return at.math.shifted_exp(value, Shift(0.0 if at.ordinary else at.row("base"), at.row("rounder"), at.row("floor")))


def _with_mass(at: Place, mass: Value) -> Named:
    return {"mass": mass, UNUSUAL: select(mass > 0.0, at.row(UNUSUAL) if at.formula.takes_logits else 0.0 * mass, 1.0)}


def term(at: Place) -> Value:
    return at.remember("term", lambda: exponential(at, z(at)))


def finish_total(at: Place) -> Named:
    total = at.row("total") + exponential(at, at.load("sinks")) if at.formula.has_sinks else at.row("total")
    divisor = select(total.equals(0.0), 1.0, total)
    inverse = 1.0 / divisor
    error = at.math.multiply_add(-divisor, inverse, 1.0)
    # One too small to matter is dropped, or it would underflow under some shifts and not under others.
    residue = select(abs(error) < 2.0 ** -(at.math.format.mantissa_bits + 5), 0.0, error) * inverse
    return _with_mass(at, total) | {"divisor": divisor, "inverse": inverse, "residue": residue}


def softmax(at: Place) -> Value:
    if not at.math.precise:
        return term(at) * at.row("inverse")
    if not at.math.has_fma:
        return term(at) / at.row("divisor")
    # As good as a division: a lone entry gives exactly 1, and none gives more.
    return at.math.multiply_add(term(at), at.row("inverse"), term(at) * at.row("residue"))


def winner_apart(at: Place) -> Named:
    """The total is 1 + rest, in units of the winner's term. Leaving that term out keeps a tiny rest exact."""
    return {"winner": term(at), "total": at.constant(-0.0)}  # adding -0 costs nothing


def finish_log(at: Place) -> Named:
    others, winner = at.row("total"), at.row("winner")
    if at.formula.has_sinks:
        sink = exponential(at, at.load("sinks"))
        others, winner = others + minimum(winner, sink), maximum(sink, winner)
    mass = others + winner
    log_total = select(mass.equals(0.0), 0.0, at.math.log1p(others / winner))
    return _with_mass(at, mass) | {"log_total": log_total, "top": top(at)}


def log_softmax(at: Place) -> Value:
    return (z(at) - at.row("top")) - at.row("log_total")


def logsumexp(at: Place) -> Named:
    rest = maximum(0.0, at.row("mass") / exponential(at, top(at)) - 1.0)
    value = select(at.row("mass").equals(0.0), at.number("empty_fill"), top(at) + at.math.log1p(rest))
    return {"out": at.outside_padding(value)}


def saved(at: Place) -> Value:
    return at.remember("y", lambda: at.load("x"))


def upstream(at: Place) -> Value:
    return at.remember("dy", lambda: at.load("dy"))


def summand(at: Place) -> Value:
    """What the backward pass sums over a row."""
    if at.formula.op == "log-softmax":
        return at.where_kept(upstream(at), 0.0)
    y = term(at) * at.row("inverse") if at.formula.takes_logits else saved(at)
    return at.where_kept(y * upstream(at), 0.0)


def saved_terms(at: Place) -> Named:
    """`live` has a bit set unless the saved output is that of an empty row."""
    live = y = saved(at)
    if at.formula.operation.logarithmic:
        live = (y.bits() ^ y.like(-math.inf).bits()).view(y.type.element)
    return {"sum": summand(at), "live": at.where_kept(live, 0.0)}


def finish_saved(at: Place) -> Named:
    one = at.row("sum").like(1.0)
    values = _with_mass(at, select(at.row("live").bits().equals(0), 0.0, one))
    if at.formula.op == "log-softmax":
        values["sum_per_unit"] = at.row("sum") / at.math.bounded_exp(one.like(0.0), LIFT)
    return values


def gradient(at: Place) -> Value:
    formula, dy = at.formula, upstream(at)
    if formula.takes_logits:
        lifted = term(at) * (at.row("inverse") * 2.0**LIFT)
        if formula.op == "logsumexp":
            dz = lifted * (dy * 2.0**-LIFT)
        elif formula.op == "log-softmax":
            dz = at.math.multiply_add(-lifted, at.row("sum") * 2.0**-LIFT, dy)
        else:
            dz = lifted * ((dy - at.row("sum")) * 2.0**-LIFT)
    elif formula.op == "log-softmax":
        dz = at.math.multiply_add(-at.math.bounded_exp(saved(at), LIFT), at.row("sum_per_unit"), dy)
    else:
        dz = saved(at) * (dy - at.row("sum"))
    if formula.scaled or formula.tempered:
        dz = dz * at.number("slope")
    if formula.capped:
        x = clamp(at.load("x"), -at.math.format.largest, at.math.format.largest)
        dz = dz * at.math.squared_sech(x * at.number("scale") * at.number("inverse_softcap"))
    return dz


def writing(result: Callable[[Place], Value]) -> Pass:
    """The last pass: `result` for kept entries, with what dropped entries, empty rows and padding get."""

    def out(at: Place) -> Named:
        formula = at.formula
        dropped = 0.0 if formula.backward else formula.operation.nothing
        value = at.constant(dropped) if at.all_dropped else result(at)
        if not at.all_dropped and (formula.backward or not at.ordinary):  # forward, z = -inf has done it
            value = at.where_kept(value, dropped)
        if (formula.backward or formula.fills_empty_rows) and not at.ordinary:
            fill: Term = 0.0 if formula.backward else at.number("empty_fill")
            value = select(at.row("mass").equals(0.0), fill, value)
        if formula.accumulates:
            value = value + at.load("add_to")
        return {"out": at.outside_padding(value)}

    return Pass(Reductions(), out)
