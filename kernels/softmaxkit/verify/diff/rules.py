"""When two tensors count as the same, as expressions for sweeps. docs/verifying.md states the rule in words."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from softmaxkit.dtypes import F64
from softmaxkit.errors import InputError
from softmaxkit.jit.expressions import Entries, Numbers, Term
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.values import require_choice, require_count, use_python_values
from softmaxkit.verify.comparing import shares
from softmaxkit.verify.precision import Precision, precision_of
from softmaxkit.verify.tolerance import require_limit

Kind = Literal["values", "probabilities", "logits"]
SIDES = ("expected", "observed")
MOST_K = 100  # each rank takes a sweep
# `finfo.min` of f16, of bf16 and f32, and of f64, with room for a score added to it or a scale applied.
FILLS = ((-65536.0, -65472.0), (-3.41e38, -1e37), (-math.inf, -1e307))
ROW_LEVELS = (2.0, 4.0, 8.0, 16.0, 32.0, 64.0)  # multiples of the tensor's magnitude that a row's may reach
MOST_LOW = 1 / 8  # of a row may be far below the tensor's magnitude, if the row's is to be larger
MOST_MEANS = 8.0  # of a row, in its magnitude
MASS_SLACK = 0.02  # a row without negative values that sums to 1 within this is a distribution
DEEPEST = 100.0  # a logit this far below its peak says nothing of the row's spread
SPREAD_SHARE, LEAST_NATS = 1 / 16, 1 / 32  # of a row's spread, and beyond it: the most that its offset excuses


class Steps(NamedTuple):
    """An allowance, in eps."""

    relative: float
    absolute: float  # times the magnitude
    probabilities: float  # the relative one of `kind="probabilities"`


# By the largest eps that each serves. Wide types collect a runtime's roundings; narrow ones show only the last few.
STEPS = {
    1e-6: Steps(256.0, 1024.0, 2048.0),
    1e-3: Steps(2.0, 8.0, 4.0),
    1e-2: Steps(2.0, 4.0, 4.0),
    math.inf: Steps(0.5, 0.5, 1.0),
}


@dataclass(frozen=True)
class Rule:
    kind: Kind = "values"
    rtol: float | None = None
    atol: float | None = None
    max_kl: float | None = None  # of each row; replaces the rule for entries
    top_k: int = 5
    slack: float = 1.0  # multiplies the allowance
    max_mean_kl: float | None = None  # over the rows; replaces it too

    def __post_init__(self) -> None:
        use_python_values(self)
        require_choice("kind", self.kind, get_args(Kind))
        for name in ("rtol", "atol", "max_kl", "slack", "max_mean_kl"):
            require_limit(name, getattr(self, name))
        require_count("top_k", self.top_k)
        if self.top_k > MOST_K:
            raise InputError(f"top_k can be at most {MOST_K}, not {self.top_k}")
        if self.is_by_kl and self.kind == "values":
            raise InputError("a limit on KL needs distributions", {"kind": "probabilities"}, {"kind": "logits"})
        if self.is_by_kl and (self.rtol, self.atol, self.slack) != (None, None, 1):
            raise InputError("a limit on KL replaces rtol, atol and slack: give one or the other")

    @property
    def is_by_kl(self) -> bool:
        return self.max_kl is not None or self.max_mean_kl is not None

    @property
    def row_limit(self) -> float:
        """With a limit on the mean alone, only an infinite KL fails a row."""
        return 1e300 if self.max_kl is None else self.max_kl

    @property
    def kl_limits(self) -> str:
        limits = {"in each row": self.max_kl, "on average": self.max_mean_kl}
        return " and ".join(f"KL <= {limit:g} {how}" for how, limit in limits.items() if limit is not None)

    @property
    def has_zero(self) -> bool:
        return 0 in (self.rtol, self.atol, self.slack, self.max_kl)

    def numbers(self, precision: Precision, integers: bool) -> dict[str, float]:
        """The terms of the allowance. `atol` is fixed, and `by_magnitude` multiplies the magnitude."""
        steps, eps = next(row for most, row in STEPS.items() if precision.eps <= most), precision.eps * (not integers)
        rtol, by_magnitude = steps.relative * eps, steps.absolute * eps
        if self.kind == "probabilities":
            rtol, by_magnitude = steps.probabilities * eps, 0.0
        if self.kind == "logits":
            rtol = rtol if eps <= min(STEPS) else min(rtol, eps)  # at -70, one step of bf16 is a factor of 1.6
            by_magnitude = max(rtol, eps) / 2  # a row is shifted by as much as its peak was rounded
        terms = {
            "rtol": rtol if self.rtol is None else self.rtol,
            "atol": precision.floor * (not integers) if self.atol is None else self.atol,
            "by_magnitude": by_magnitude if self.atol is None else 0.0,
            "most_slope": max(steps.relative, 1.0) * eps / 2,
            "half_step": eps / 2 * (self.rtol is None and self.atol is None) * (1 + eps),
            "by_shift": precision_of(F64).eps if self.has_zero else eps,
        }
        return {name: self.slack * value for name, value in terms.items()} | {"slack": self.slack}


class DiffForm(NamedTuple):
    kind: Kind
    integers: bool  # the operand `same` says which are equal: f64 can't tell large ones apart
    by_kl: bool
    equates_fills: bool
    default_rtol: bool
    by_rows: bool  # each row has a `magnitude`, and says whether it `is_distribution`


At = Entries[DiffForm]


def find_sizes(at: At) -> dict[str, Term]:
    """How many of a row's ordinary values are far below the tensor's, their sum, and whether it is a distribution."""
    value, size = at.entry("expected"), _ordinary_size(at)
    return {
        "low": at.count((size > 0.0) & (size < at.number("magnitude") / 4.0)),
        "sized": at.count(size > 0.0),
        "size": Term("sum", size),
        "mass": Term("sum", at.where(value < 0.0, math.inf, value)),
    }


def find_levels(at: At) -> dict[str, Term]:
    """How many of a row's ordinary values reach each level."""
    size = _ordinary_size(at)
    return {f"reaching {level}": at.count(size >= at.number("magnitude") * level) for level in ROW_LEVELS}


def _ordinary_size(at: At) -> Numbers:
    value = at.entry("expected")
    return at.where((value > HIGHEST_FILL) & (abs(value) < at.number("fills_from")), abs(value), 0.0)


def find_peaks(at: At) -> dict[str, Term]:
    return {f"{side}_peak": Term("most", _value(at, side)) for side in SIDES}


def weigh(at: At) -> dict[str, Term]:
    """Each side's denominator, how far A's logits lie below their peak, and how many B has more than rounded."""
    terms = {f"{side}_total": Term("sum", at.exp(-_depth(at, side))) for side in SIDES}
    depth = _depth(at, "expected")
    terms |= {"depths": Term("sum", at.where(depth < DEEPEST, depth, 0.0)), "shallow": at.count(depth < DEEPEST)}
    a, b = (_value(at, side) for side in SIDES)
    rounded = at.equal(a, b) | (abs(b - a) <= at.smaller(abs(a), abs(b)) * at.number("half_step") + at.number("atol"))
    return terms | {"moved": at.count(~rounded), "live": at.count(~_is_dropped(at, "expected"))}


def descend(at: At) -> dict[str, Term]:
    """How many entries reach a row's level, and the next value below it."""
    terms = {}
    for side in SIDES:
        value, level = _value(at, side), at.row(f"{side}_level")
        terms[f"{side}_reaching"] = at.count(value >= level)
        terms[f"{side}_next"] = Term("most", at.where(value < level, value, -math.inf))
    return terms


def measure(at: At) -> dict[str, Term]:
    pair = (_logit_pair if at.form.kind == "logits" else _value_pair)(at)
    terms = shares.measures(at, pair)
    if at.form.equates_fills and at.form.kind != "logits":
        # Two mask values count as equal whatever they are, so by themselves they are no comparison.
        is_guessed = pair.excused & (pair.error > pair.allowed)
        terms["finite"] = at.count((abs(pair.expected) < math.inf) & ~is_guessed)
    if at.form.kind == "logits":
        terms["shifted"] = Term("wide", pair.expected)
    elif at.form.default_rtol and not (at.form.integers or at.form.by_kl):
        terms |= _slope_terms(at, pair)
    return terms if at.form.kind == "values" else terms | _distribution_terms(at, pair.excused)


def _value_pair(at: At) -> shares.Pair:
    a, b = at.entry("expected"), at.entry("observed")
    allowed = abs(a) * at.number("rtol")
    if at.form.by_rows:
        allowed = allowed + at.row("magnitude") * at.number("by_magnitude")
    excused = at.flag("same") if at.form.integers else at.equal(a, b) | _alike(at, a, b)
    return shares.Pair(a, b, abs(b - a), allowed + at.number("atol"), excused)


def _logit_pair(at: At) -> shares.Pair:
    """The error is taken between log-probabilities: adding a large shift to `a` would round it away."""
    a, b = at.entry("expected"), at.entry("observed")
    log_p, log_q = (_logarithm(at, side) for side in SIDES)
    # Large logits are coarse, but that can't excuse the loss of the differences that they consist of.
    most = (at.row("depths") / at.larger(at.row("shallow"), 1.0) * SPREAD_SHARE + LEAST_NATS) * at.number("slack")
    relative = abs(a) * at.number("rtol")
    if at.form.default_rtol:
        relative = at.smaller(relative, most - log_p * at.number("rtol"))
    magnitude = at.larger(abs(at.row("expected_peak")), at.number("magnitude") * 4.0)
    offset = magnitude * at.number("by_magnitude") + abs(at.row("shift")) * at.number("by_shift")
    special = _is_special(at, a) | _is_special(at, b)
    excused = _alike(at, a, b) | (special & at.equal(a, b)) | (~special & at.equal(log_p, log_q))
    if at.form.equates_fills:
        excused = excused | (
            _is_dropped(at, "expected") & _is_dropped(at, "observed") & (a < math.inf) & (b < math.inf)
        )
    # A row that is only rounded passes as it stands, however much that has moved its probabilities.
    moved = at.row("moved") > 0.0
    error = at.where(special, math.inf, at.where(moved, abs(log_q - log_p), abs(b - a)))
    allowed = relative + at.smaller(offset, 2.0 * most - log_p * at.number("by_magnitude"))
    allowed = at.where(moved, allowed, abs(a) * at.number("half_step") * 2.0) + at.number("atol")
    return shares.Pair(a + at.row("shift"), b, error, allowed, excused)


def _alike(at: At, a: Numbers, b: Numbers) -> Numbers:
    both_nan = at.is_nan(a) & at.is_nan(b)
    return both_nan | (_is_fill(at, a) & _is_fill(at, b)) if at.form.equates_fills else both_nan


def _slope_terms(at: At, pair: shares.Pair) -> dict[str, Term]:
    """Sums for the slope of b on a. Entries count by their allowance or, in a distribution, by their mass."""
    a, b = pair.expected, pair.observed
    weight = at.number("rtol") / pair.allowed
    if at.form.kind == "probabilities":
        weight = 1.0
    elif at.form.by_rows:
        weight = at.where(at.row("is_distribution") > 0.0, 1.0, weight)
    counts = (abs(a) > at.number("least_sloped")) & (pair.error <= pair.allowed) & (abs(a) * weight < math.inf)
    lean = at.where(counts, at.where(a < 0.0, a - b, b - a) * weight, 0.0)
    weighed = at.where(counts, abs(a) * weight, 0.0)
    size = at.larger(abs(lean), 1e-18)  # a subnormal square is slow, and too small to count
    return {"lean": Term("sum", lean), "lean_squared": Term("sum", size * size), "weight": Term("sum", weighed)}


def _distribution_terms(at: At, excused: Numbers) -> dict[str, Term]:
    p, q, log_ratio = (_from_logits if at.form.kind == "logits" else _from_probabilities)(at)
    # With q - p, no term is negative, and lost or gained mass counts.
    divergence = at.larger(0.0, at.where(p > 0.0, p * log_ratio, 0.0) + (q - p))
    numbers = (p >= 0.0) & (q >= 0.0) & (at.entry("expected") < math.inf) & (at.entry("observed") < math.inf)
    divergence = at.where(excused, 0.0, at.where(numbers, at.smaller(divergence, math.inf), math.inf))
    a, b = (_value(at, side) for side in SIDES)
    terms = {
        "kl": Term("sum", divergence),
        "variation": Term("sum", at.where(excused, 0.0, at.smaller(abs(p - q), 2.0) * 0.5)),
        "common_top_1": at.count((a >= at.row("expected_peak")) & (b >= at.row("observed_peak"))),
        "top_1_places": at.count((a >= at.row("expected_peak")) | (b >= at.row("observed_peak"))),
        "common_top_k": at.count((a >= at.row("expected_level")) & (b >= at.row("observed_level"))),
    }
    if at.form.kind == "probabilities":
        terms["negative"] = Term("most", -a)
    if at.form.by_kl:
        share = at.where(divergence > 0.0, divergence / at.number("max_kl"), 0.0)
        terms |= {"share": Term("each", share), "worst": Term("most", share)}
    return terms


def _from_logits(at: At) -> tuple[Numbers, Numbers, Numbers]:
    log_p, log_q = (_logarithm(at, side) for side in SIDES)
    return at.exp(log_p), at.exp(log_q), log_p - log_q


def _from_probabilities(at: At) -> tuple[Numbers, Numbers, Numbers]:
    """A probability that has underflowed counts as the floor, so that it doesn't make KL infinite."""
    p, q = at.entry("expected"), at.entry("observed")
    high, low = at.larger(at.number("floor"), at.larger(p, q)), at.larger(at.number("floor"), at.smaller(p, q))
    size = at.log1p(at.smaller((high - low) / low, 1e300))
    return p, q, at.where(p < q, -size, size)


def _logarithm(at: At, side: str) -> Numbers:
    return -_depth(at, side) - at.row(f"{side}_log_total")


def _depth(at: At, side: str) -> Numbers:
    """Below the row's peak: infinite for a special value."""
    return at.smaller(at.row(f"{side}_peak") - _value(at, side), math.inf)


def _value(at: At, side: str) -> Numbers:
    """As it takes part in its row's distribution."""
    value = at.entry(side)
    return at.where(_is_special(at, value) if at.form.kind == "logits" else at.is_nan(value), -math.inf, value)


def _is_dropped(at: At, side: str) -> Numbers:
    """Special, or a fill: low in itself, and far below its row's peak."""
    return (_value(at, side) <= HIGHEST_FILL) & (_depth(at, side) > -HIGHEST_FILL)


def _is_special(at: At, value: Numbers) -> Numbers:
    return _is_fill(at, value) | ~(value < math.inf)


def _is_fill(at: At, value: Numbers) -> Numbers:
    half, single, double = ((value >= low) & (value <= high) for low, high in FILLS)
    return half | single | double
