"""`check` and `diff`, on arrays."""

from typing import Any, Unpack

from numpy.typing import ArrayLike

from softmaxkit.api import Axes, ProblemKeywords
from softmaxkit.calls import as_operand
from softmaxkit.options import LAST_AXIS, Layout, Op, Options, require_count
from softmaxkit.sources import InMemory, Source
from softmaxkit.streaming import DEFAULT_BUDGET, Limits
from softmaxkit.verify.checking import Check
from softmaxkit.verify.diff_rules import Kind, Rule
from softmaxkit.verify.differing import compare
from softmaxkit.verify.records import Difference, Verdict
from softmaxkit.verify.tolerance import Compute, EmptyPolicy, Tolerance

OPERANDS = ("mask", "lengths", "bias", "sinks")


def check(
    x: ArrayLike,
    observed: ArrayLike,
    axis: Axes = LAST_AXIS,
    *,
    op: Op = "softmax",
    grad: ArrayLike | None = None,
    from_logits: bool = False,
    add_to: ArrayLike | None = None,
    compute: Compute | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    empty_rows: EmptyPolicy | None = None,
    rows: ArrayLike | None = None,
    max_memory: int = DEFAULT_BUDGET,
    **keywords: Unpack[ProblemKeywords],
) -> Verdict:
    """Is `observed` right for `x`, within what rounding explains? If not, `.causes` says why.

    Takes `softmax`'s problem keywords, and:
        op: "softmax" or "log-softmax".
        grad: the gradient at the output, which selects the backward pass. `x` is then the saved output, or the
            logits with `from_logits`. `add_to` is what the gradient was added to.
        compute: what the other implementation computes in. Default: f32, or f64 for f64 data.
        rtol, atol: replace the part of the bound that grows with the value, and its floor.
        empty_rows: "zero", "nan", "uniform" or "ignore". Default: zero or uniform.
        rows: a mask with a value for each row, true for the rows to compare.
    """
    settings: dict[str, Any] = dict(keywords)
    limits = _limits(max_memory, settings.pop("threads", None))
    given = {"x": x, "dy": grad, "add_to": add_to} | {name: settings.pop(name, None) for name in OPERANDS}
    inputs = {name: InMemory(as_operand(name, value)) for name, value in given.items() if value is not None}
    options = Options(op=op, axis=axis, from_logits=from_logits, **settings)
    tolerance = Tolerance(compute, rtol, atol, empty_rows)
    return Check(options, inputs, InMemory(as_operand("observed", observed)), tolerance, _optional(rows)).verdict(
        limits
    )


def diff(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axes = LAST_AXIS,
    *,
    kind: Kind = "values",
    rtol: float | None = None,
    atol: float | None = None,
    slack: float = 1.0,
    max_kl: float | None = None,
    top_k: int = Rule.top_k,
    rows: ArrayLike | None = None,
    layout: Layout | None = None,
    channels: int | None = None,
    threads: int | None = None,
    max_memory: int = DEFAULT_BUDGET,
) -> Difference:
    """Is `b` the same as the reference `a`, within what the coarser dtype and a's magnitude explain?

    Keywords, all optional:
        kind: "probabilities" and "logits" add KL, total variation and top-k agreement along `axis`.
            "logits" ignores a shift of a whole row.
        rtol, atol: replace the terms of |b - a| <= rtol * |a| + atol.
        slack: multiplies both, for rounding that builds up over a model's layers.
        max_kl: replaces that rule by a limit on each row's KL divergence.
        rows: a mask with a value for each row, true for the rows to compare.
    """
    rule = Rule(kind, rtol, atol, max_kl, top_k, slack)
    options = Options(axis=axis, layout=layout, channels=channels)
    first, second = InMemory(as_operand("a", a)), InMemory(as_operand("b", b))
    return compare(first, second, rule, options, _limits(max_memory, threads), _optional(rows))


def _optional(values: ArrayLike | None) -> Source | None:
    return None if values is None else InMemory(as_operand("rows", values))


def _limits(max_memory: int, threads: int | None) -> Limits:
    require_count("max_memory", max_memory)
    require_count("threads", threads)
    return Limits(int(max_memory), threads and int(threads))
