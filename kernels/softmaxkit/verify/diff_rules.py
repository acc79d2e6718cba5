"""When two tensors count as the same, as formulas for sweeps. docs/verifying.md states the rule in words."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from softmaxkit.dtypes import F32
from softmaxkit.errors import InputError
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.native.sweep_terms import Entries, Numbers, Term
from softmaxkit.options import require_choice, require_count
from softmaxkit.verify import shares
from softmaxkit.verify.tolerance import Precision, precision_of, require_limit

Kind = Literal["values", "probabilities", "logits"]
SIDES = ("expected", "observed")
MOST_K = 100  # each rank takes a sweep
LOWEST_MAGNITUDE = -9000.0  # masks fill with -10000 or less, which must not widen the allowance
# `finfo.min` of f16, of bf16 and f32, and of f64, with room for a score added to it or a scale applied.
FILLS = ((-65536.0, -65472.0), (-3.41e38, -1e37), (-math.inf, -1e307))
# Tolerance in eps, up to each eps. Wide types collect a runtime's roundings; narrow ones show only the last few.
STEPS = ((1e-6, 256.0), (1e-2, 2.0), (math.inf, 0.5))
MOST_MEANS = 32.0  # in the magnitude, so that a few large values don't excuse all the others
PROBABILITY_STEPS = 2048.0  # a probability is off by as much, relatively, as its logit is absolutely


@dataclass(frozen=True)
class Rule:
    kind: Kind = "values"
    rtol: float | None = None
    atol: float | None = None
    max_kl: float | None = None  # of each row; replaces the rule for entries
    top_k: int = 5
    slack: float = 1.0  # multiplies the allowance

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, get_args(Kind))
        for name in ("rtol", "atol", "max_kl", "slack"):
            require_limit(name, getattr(self, name))
        require_count("top_k", self.top_k)
        if self.top_k > MOST_K:
            raise InputError(f"top_k can be at most {MOST_K}, not {self.top_k}")
        if self.max_kl is not None and self.kind == "values":
            raise InputError("a limit on KL needs distributions", {"kind": "probabilities"}, {"kind": "logits"})
        if self.max_kl is not None and (self.rtol, self.atol, self.slack) != (None, None, 1):
            raise InputError("a limit on KL replaces rtol, atol and slack: give one or the other")

    def default_rtol(self, precision: Precision) -> float:
        rtol = precision.eps * next(steps for most, steps in STEPS if precision.eps <= most)
        if self.kind == "logits" and precision.eps > STEPS[0][0]:
            return min(rtol, precision.eps)  # at -70, one step of bf16 is already a factor of 1.6
        if self.kind != "probabilities":
            return rtol
        return max(2 * rtol, PROBABILITY_STEPS * min(precision.eps, precision_of(F32).eps))

    def default_atol(self, precision: Precision, magnitude: float) -> float:
        """A row of logits is shifted by as much as its peak was rounded."""
        rtol = self.default_rtol(precision)
        return (max(rtol, precision.eps) / 2 if self.kind == "logits" else rtol) * magnitude + precision.floor


class Case(NamedTuple):
    kind: Kind
    integers: bool  # the operand `same` says which are equal: f64 can't tell large ones apart
    by_kl: bool


At = Entries[Case]


def find_magnitude(at: At) -> dict[str, Term]:
    value = at.entry("expected")
    size = at.where((value > LOWEST_MAGNITUDE) & (value < math.inf), abs(value), 0.0)
    return {"largest": Term("most", size), "total": Term("sum", size), "sized": at.count(size > 0.0)}


def find_peaks(at: At) -> dict[str, Term]:
    """A peak is +inf in a row with NaN."""
    return {f"{side}_peak": Term("most", at.smaller(_value(at, side), math.inf)) for side in SIDES}


def weigh(at: At) -> dict[str, Term]:
    return {f"{side}_total": Term("sum", at.exp(_value(at, side) - at.row(f"{side}_peak"))) for side in SIDES}


def descend(at: At) -> dict[str, Term]:
    """How many entries reach a row's level, and the next value below it."""
    terms = {}
    for side in SIDES:
        value, level = _value(at, side), at.row(f"{side}_level")
        terms[f"{side}_reaching"] = at.count(value >= level)
        terms[f"{side}_next"] = Term("most", at.where(value < level, value, -math.inf))
    return terms


def measure(at: At) -> dict[str, Term]:
    expected, observed = at.entry("expected"), at.entry("observed")
    both_nan = at.is_nan(expected) & at.is_nan(observed)
    terms, excused = {"both_nan": at.count(both_nan)}, both_nan | (_is_fill(at, expected) & _is_fill(at, observed))
    allowed = abs(expected) * at.number("rtol") + at.number("atol")
    if at.case.kind == "logits":
        excused = excused | ((_logarithm(at, "expected") < HIGHEST_FILL) & (_logarithm(at, "observed") < HIGHEST_FILL))
        expected, allowed = expected + at.row("shift"), allowed + abs(at.row("shift")) * at.number("eps")
        terms["substitute"] = Term("wide", expected)
    excused = at.flag("same") if at.case.integers else excused | at.equal(expected, observed)
    terms |= shares.measures(at, shares.Pair(expected, observed, allowed, excused))
    return terms if at.case.kind == "values" else terms | _distribution_terms(at, excused)


def _distribution_terms(at: At, excused: Numbers) -> dict[str, Term]:
    p, q, log_ratio = (_from_logits if at.case.kind == "logits" else _from_probabilities)(at)
    # With q - p, no term is negative, and lost or gained mass counts.
    divergence = at.larger(0.0, at.where(p > 0.0, p * log_ratio, 0.0) + (q - p))
    divergence = at.where(excused, 0.0, at.where((p >= 0.0) & (q >= 0.0), at.smaller(divergence, math.inf), math.inf))
    a, b = (_value(at, side) for side in SIDES)
    terms = {
        "kl": Term("sum", divergence),
        "variation": Term("sum", at.where(excused, 0.0, at.smaller(abs(p - q), 2.0) * 0.5)),
        "common_top_1": at.count((a >= at.row("expected_peak")) & (b >= at.row("observed_peak"))),
        "common_top_k": at.count((a >= at.row("expected_level")) & (b >= at.row("observed_level"))),
    }
    if at.case.kind == "probabilities":
        terms["negative"] = Term("most", -a)
    if at.case.by_kl:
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
    return _value(at, side) - at.row(f"{side}_normaliser")


def _value(at: At, side: str) -> Numbers:
    value = at.entry(side)
    return at.where(_is_fill(at, value), -math.inf, value) if at.case.kind == "logits" else value


def _is_fill(at: At, value: Numbers) -> Numbers:
    half, single, double = ((value >= low) & (value <= high) for low, high in FILLS)
    return half | single | double
