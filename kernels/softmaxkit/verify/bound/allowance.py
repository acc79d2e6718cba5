"""The error that rounding can explain, entry by entry. docs/verifying.md states the same bound in words.

These are expressions for sweeps. Each may use the row values that earlier ones gave.
"""

import math
from typing import NamedTuple

from softmaxkit.jit.expressions import Entries, Numbers, Term
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.operations import Operation

STEPS = 16.0  # eps of the compute type, for exp, the division and what lies between
MASS_STEPS = 4.0  # those of them that a whole row can share
LOG_STEPS = 48.0  # eps of the sum's type, for its logarithm: oneDNN's is off by up to 30
CAP_STEPS = 2.5  # eps of a capped logit, for tanh and the products on either side of it
HUGE = 1e300  # distances are held to this, so that a product with 0 is never NaN
MOST_DRIFT = 1e3
COARSE_DRIFT = math.log(2)  # A row counts as not compared if rounding its logits could halve its largest probability.
MOST_LOST = 1e-3  # The most of a row's mass that a serial sum or a rounded logsumexp may lose or add.
MOST_FITTED = 0.01  # The most that anything unknown may move a probability. LiteRT's int16 softmax needs 0.6%.


class BoundForm(NamedTuple):
    operation: Operation
    backward: bool
    takes_logits: bool
    drops: bool
    biased: bool
    capped: bool
    accumulates: bool
    rounds_logits: bool  # z is not exactly what is stored
    has_rtol: bool
    equates_fills: bool  # a very low logarithm may stand for -inf
    unusual: bool = False  # some rows of the slab are empty or hold NaN
    takes_uniform: bool = False  # an empty row may be uniform
    has_sinks: bool = False
    saturates: bool = False  # the result is quantised
    printed: bool = False  # x or dy has lost digits
    rounding: str | None = None  # how attention's scores were held in a narrow type


At = Entries[BoundForm]


def find_peak(at: At) -> dict[str, Term]:
    """A row's peak is -inf if it is empty, and +inf if it holds NaN or +inf."""
    if at.form.takes_logits:
        value = logit(at)
    else:
        x = at.entry("x")
        value = _kept(at, x if at.form.operation.logarithmic else at.where(at.equal(x, 0.0), -math.inf, x), -math.inf)
    return {"peak": Term("most", at.smaller(value, math.inf))}


def weigh(at: At) -> dict[str, Term]:
    """The softmax's denominator, and how large the logits that make it up were before they were rounded."""
    term = at.exp(-_distance(at))
    return {"total": Term("sum", term), "weighted_size": Term("sum", term * _logit_size(at))}


def find_uniform(at: At) -> dict[str, Term]:
    """Whether a row departs from what an empty one gives by default, and the sums for a uniform row's gradient."""
    expected, observed = at.entry("expected"), at.entry("observed")
    if at.form.operation.logarithmic and not at.form.backward:
        return {"departs": at.count(observed > HIGHEST_FILL)}
    departs = at.count(abs(observed - expected) > abs(expected) * at.number("eps_out") + at.number("floor"))
    return {"departs": departs, **({"all_dy": Term("sum", at.entry("dy"))} if at.form.backward else {})}


def sum_gradient(at: At) -> dict[str, Term]:
    """What the backward pass sums over a row: its value, its size, and how much y's own error can move it."""
    dy = _kept(at, at.entry("dy"), 0.0, or_uniform=True)
    if at.form.operation.name == "log-softmax":
        return {"sum": Term("sum", dy), "sum_size": Term("sum", abs(dy))}
    y, y_error = _saved(at)
    terms = {"sum": y * dy, "sum_size": y * abs(dy), "sum_error": y_error * abs(dy)}
    return {name: Term("sum", value) for name, value in terms.items()}


def expected_value(at: At) -> Numbers:
    expected = at.entry("expected")
    if not at.form.takes_uniform:
        return expected
    if at.form.backward:
        dy, mean = at.entry("dy"), at.row("all_dy") * at.number("uniform")
        uniform = (
            (dy - mean) * at.number("slope") * (at.number("uniform") if at.form.operation.name == "softmax" else 1.0)
        )
        if at.form.capped:
            uniform = uniform * (1.0 - _capped(at) * _capped(at))
        return at.where(_is_uniform(at), expected + uniform, expected)
    return at.where(_is_uniform(at), at.number("log_uniform" if at.form.operation.logarithmic else "uniform"), expected)


def allowed_error(at: At, expected: Numbers, observed: Numbers) -> Numbers:
    if at.form.has_rtol:
        # The result can't be nearer than its own rounding, so a tolerance of 0 asks for the rounded value.
        rounding = at.binade(at.larger(abs(expected), at.number("smallest_normal"))) * at.number("half_step")
        relative = at.larger(abs(expected) * at.number("rtol"), rounding)
    elif at.form.backward:
        relative = _gradient_error(at, expected)
    else:
        relative = FORWARD_ERRORS[at.form.operation.name](at, expected, observed)
    return relative + at.number("atol")


def _softmax_error(at: At, expected: Numbers, observed: Numbers) -> Numbers:
    """A logit that is off by d multiplies its probability by exp(d) or divides it: it never makes it 0."""
    growth = _growth(at, _drift(at))
    return expected * (at.where(observed < expected, growth / (1.0 + growth), growth) + at.number("eps_out"))


def _log_softmax_error(at: At, expected: Numbers, observed: Numbers) -> Numbers:
    return (1.0 + abs(expected)) * at.number("eps_out") + _drift(at) + at.number("eps_log")


def _logsumexp_error(at: At, expected: Numbers, observed: Numbers) -> Numbers:
    steps = STEPS + abs(expected)
    if at.form.rounds_logits:
        steps = steps + at.row("weighted_size") / at.row("total") * (at.number("logit_steps") + 1.0)
    wide = at.number("eps_sum") + at.number("eps_log") + (_lost_digits(at, 0.0) if at.form.printed else 0.0)
    return (1.0 + abs(expected)) * at.number("eps_out") + steps * at.number("eps_compute") + wide


FORWARD_ERRORS = {"softmax": _softmax_error, "log-softmax": _log_softmax_error, "logsumexp": _logsumexp_error}


def excused(at: At, expected: Numbers, observed: Numbers, error: Numbers) -> Numbers:
    """Where the two agree, although their difference may not be a number."""
    agree = (at.equal(expected, observed) & ~(error > 0.0)) | (at.is_nan(expected) & at.is_nan(observed))
    if at.form.backward or at.form.operation.logarithmic:
        overflows = at.equal(observed * expected, math.inf) & (abs(expected) > at.number("overflow"))
        agree = agree | (overflows & at.equal(abs(observed), math.inf))
    if at.form.operation.logarithmic and not at.form.backward and at.form.equates_fills:
        agree = agree | (at.equal(expected, -math.inf) & (observed <= HIGHEST_FILL))
    if at.form.saturates:
        low, high = at.number("lowest"), at.number("highest")
        agree = agree | ((expected < low) & (observed <= low)) | ((expected > high) & (observed >= high))
    if at.form.unusual and at.form.drops:
        # Engines that mask with a fill spread a row's NaN to its dropped entries.
        agree = agree | (at.equal(at.row("peak"), math.inf) & at.is_nan(observed))
    return agree


def mass_terms(at: At, expected: Numbers, observed: Numbers, excess: Numbers) -> dict[str, Term]:
    """A forward row's sum, the right sum, their difference, and what rounding each entry can add to that."""
    if at.form.operation.logarithmic:
        mass, right = at.exp(observed), at.exp(expected)
        excess = at.where(abs(excess) < 1e-3, right * excess * (excess * 0.5 + 1.0), mass - right)
        size = at.smaller(abs(expected), MOST_DRIFT)
        slack = right * _growth(at, size * (at.number("eps_out") + at.number("eps_compute")) + at.number("floor"))
    else:
        mass, right, slack = observed, expected, at.smaller(expected, at.number("floor"))
    terms = {"excess": excess, "right_mass": right, "mass_slack": slack}
    if at.form.has_sinks:
        terms["mass_drift"] = right * _growth(at, _drift(at))
    if at.form.drops:
        dropped = at.where(at.flag("kept"), 0.0, abs(mass))
        terms["dropped_mass"] = at.where(at.equal(right, 0.0) & (dropped > 0.0), dropped, 0.0)
    return {"mass": Term("fine sum", mass)} | {name: Term("sum", value) for name, value in terms.items()}


def _kept(at: At, value: Numbers, otherwise: float, or_uniform: bool = False) -> Numbers:
    if not at.form.drops:
        return value
    kept = at.flag("kept")
    return at.where(kept | _is_uniform(at) if or_uniform and at.form.takes_uniform else kept, value, otherwise)


def _is_uniform(at: At) -> Numbers:
    return at.equal(at.row("peak"), -math.inf) & (at.row("departs") > 0.0)


def _capped(at: At) -> Numbers:
    return at.tanh(at.entry("x") * (at.number("scale") / at.number("softcap")))


def _score(at: At) -> Numbers:
    return _capped(at) * at.number("softcap") if at.form.capped else at.entry("x") * at.number("scale")


def logit(at: At) -> Numbers:
    """z, or -inf where it is dropped."""
    x = at.entry("x")
    if not at.form.rounds_logits:
        return _kept(at, x, -math.inf)
    z = (_score(at) + at.entry("bias") if at.form.biased else _score(at)) * at.number("inverse_temperature")
    held = at.smaller(HUGE, at.larger(-HUGE, z))
    if at.form.biased:
        held = at.where(at.equal(abs(at.entry("bias")), math.inf), z, held)
    return _kept(at, at.where(at.equal(abs(x), math.inf), x, held), -math.inf)


def _distance(at: At) -> Numbers:
    """From the row's peak: 0 in an empty row."""
    distance = at.smaller(at.row("peak") - logit(at), HUGE)
    return at.where(at.equal(at.row("peak"), -math.inf), 0.0, distance) if at.form.unusual else distance


def _logit_size(at: At) -> Numbers:
    """What z's rounding error is proportional to. 0 where there is no finite z."""
    if not at.form.rounds_logits:
        return 0.0
    size = abs(_score(at)) + abs(at.entry("bias")) if at.form.biased else abs(_score(at))
    return at.where(logit(at) > -math.inf, at.smaller(size * at.number("inverse_temperature"), HUGE), 0.0)


def _drift(at: At) -> Numbers:
    """The error in the logarithm of a probability, before the result is rounded."""
    steps = STEPS + 2.0 * _distance(at)
    if at.form.rounds_logits:
        steps = steps + (_logit_size(at) + at.row("weighted_size") / at.row("total")) * at.number("logit_steps")
    drift = steps * at.number("eps_compute") + at.number("eps_sum")
    return drift + _lost_digits(at, _logit_size(at)) if at.form.printed else drift


def _lost_digits(at: At, size: Numbers) -> Numbers:
    """Half a step in the entry's logit, and as much in those that make up the sum."""
    lost = (size + at.row("weighted_size") / at.row("total")) * at.number("printed_eps") + at.number("printed_step")
    return at.smaller(lost, MOST_FITTED)


def _growth(at: At, drift: Numbers) -> Numbers:
    """(1 + drift / 8) ** 8 - 1: close to exp(drift) - 1 at a fraction of its cost."""
    growth = at.smaller(drift, MOST_DRIFT) * 0.125
    for _ in range(3):
        growth = growth * (growth + 2.0)
    return growth


def _saved(at: At) -> tuple[Numbers, Numbers]:
    """The probability that the backward pass works with, and how far the other implementation's may be off."""
    if at.form.takes_logits:
        # Autograd keeps the output, rounded to its type.
        y = at.exp(-_distance(at)) / at.row("total")
        drift = _drift(at) + at.number("eps_out")
        if at.form.operation.per_row:
            lse = at.smaller(abs(at.row("peak")), HUGE) - at.number("log_uniform")
            drift = drift + at.smaller(lse * at.number("eps_out"), MOST_LOST)
        elif at.form.operation.logarithmic:
            log_sum = at.log1p(at.larger(at.row("total") - 1.0, 0.0))
            drift = drift + (_distance(at) + log_sum) * at.number("eps_out")
    elif at.form.operation.logarithmic:
        y, drift = at.exp(at.entry("x")), abs(at.entry("x")) * at.number("eps_compute")
    else:
        y, drift = abs(at.entry("x")), None
    lost = 0.0
    if at.form.printed and not at.form.takes_logits:
        lost = _half_unit(at, at.entry("x"))
        lost = _kept(at, y * at.smaller(lost, 1.0) if at.form.operation.logarithmic else lost, 0.0)
    y = _kept(at, y, 0.0)
    if at.form.takes_uniform:
        y = at.where(_is_uniform(at), at.number("uniform"), y)
    floor = at.number("floor" if at.form.takes_logits and at.form.operation.name != "log-softmax" else "compute_floor")
    return y, (floor if drift is None else y * _growth(at, drift) + floor) + lost


def _half_unit(at: At, value: Numbers) -> Numbers:
    """Of the last printed digit."""
    return abs(value) * at.number("printed_eps") + at.number("printed_unit") * 0.5


def _gradient_error(at: At, expected: Numbers) -> Numbers:
    dy, (y, y_error) = abs(at.entry("dy")), _saved(at)
    eps = 2.0 * at.number("eps_out") + STEPS * at.number("eps_compute")
    if at.form.operation.name == "logsumexp":
        error = dy * (y * eps + y_error)
    elif at.form.operation.name == "log-softmax":
        total = abs(at.row("sum"))
        error = (dy + y * total) * eps + y * at.row("sum_size") * at.number("eps_sum") + y_error * total
    else:
        total = abs(at.row("sum"))
        summing = at.row("sum_size") * (at.number("eps_sum") + at.number("eps_compute")) + at.row("sum_error")
        error = (dy + total) * (y * eps + y_error) + y * summing
    if at.form.printed and at.form.operation.per_row:
        error = error + y * _half_unit(at, dy)
    elif at.form.printed:
        in_sum = _half_unit(at, at.row("sum_size"))
        if at.form.operation.logarithmic:
            error = error + _half_unit(at, dy) + y * (in_sum + at.number("printed_unit") * at.number("root_length"))
        else:
            error = error + y * (_half_unit(at, dy) + in_sum)
    error = _kept(at, (error + at.number("floor")) * abs(at.number("slope")), 0.0, or_uniform=True)
    if at.form.accumulates:
        return error + (abs(expected) + abs(at.entry("add_to"))) * (at.number("eps_out") + at.number("eps_compute"))
    return error
