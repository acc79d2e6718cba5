"""`check` and `diff`, on arrays and tensors."""

from collections.abc import Mapping
from typing import Any

from softmaxkit import arrays, signatures
from softmaxkit.arrays.memory import HOST
from softmaxkit.errors import InputError
from softmaxkit.operands import OPERANDS
from softmaxkit.operations import Op
from softmaxkit.options import LAST_AXIS, Axes, Layout, Options
from softmaxkit.signatures import Keyword
from softmaxkit.sources import InMemory, Source
from softmaxkit.streaming import DEFAULT_BUDGET, Limits
from softmaxkit.values import require_count
from softmaxkit.verify.check.checking import Check
from softmaxkit.verify.diff import collections
from softmaxkit.verify.diff.differing import compare
from softmaxkit.verify.diff.rules import Kind, Rule
from softmaxkit.verify.records import Difference, Verdict
from softmaxkit.verify.tolerance import Compute, EmptyPolicy, Tolerance

_BACKWARD = [Keyword(one.keyword, Any, None, one.meaning) for one in OPERANDS.values() if one.group == "Backward pass"]


@signatures.taking([*signatures.problem_keywords("backward", "per row"), *_BACKWARD, signatures.THREADS])
def check(
    x: Any,
    observed: Any,
    axis: Axes = LAST_AXIS,
    *,
    op: Op = "softmax",
    compute: Compute | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    empty_rows: EmptyPolicy | None = None,
    rows: Any = None,
    max_memory: int = DEFAULT_BUDGET,
    **keywords: Any,
) -> Verdict:
    """Is `observed` right for `x`, within what rounding explains? If not, `.causes` says why.

    op: the operation that gave it.
    compute: what the other implementation computes in. Default: f32, or f64 for f64 data.
    rtol, atol: replace the part of the bound that grows with the value, and its floor.
    empty_rows: "zero", "nan", "uniform" or "ignore". Default: zero or uniform.
    rows: a mask with a value for each row, true for those to compare.
    """
    limits, keywords["x"] = _limits(max_memory, keywords.pop("threads", None)), x
    given = {name: keywords.pop(operand.keyword, None) for name, operand in OPERANDS.items()}
    inputs = {
        name: InMemory(HOST.accept(name, value)) for name, value in given.items() if value is not None or name == "x"
    }
    options, tolerance = Options(op=op, axis=axis, **keywords), Tolerance(compute, rtol, atol, empty_rows)
    counted = None if rows is None else _source("rows", rows)
    return Check(options, inputs, _source("observed", observed), tolerance, counted).verdict(limits)


def diff(
    a: Any,
    b: Any,
    axis: Axes = -1,
    *,
    kind: Kind = "values",
    rtol: float | None = None,
    atol: float | None = None,
    slack: float = 1.0,
    max_kl: float | None = None,
    top_k: int = Rule.top_k,
    rows: Any = None,
    layout: Layout | None = None,
    channels: int | None = None,
    threads: int | None = None,
    max_memory: int = DEFAULT_BUDGET,
) -> Difference:
    """Is `b` the same as the reference `a`, within what the coarser dtype and a's magnitude explain?

    They are two tensors, or two dicts of tensors, which are matched by name. `.tensors` then has each pair's result.

    Keywords, all optional:
        kind: "probabilities" and "logits" add KL, total variation and top-k agreement along `axis`.
            "logits" ignores a shift of a whole row.
        rtol, atol: replace the terms of |b - a| <= rtol * |a| + atol.
        slack: multiplies both, for rounding that builds up over a model's layers.
        max_kl: replaces that rule by a limit on each row's KL divergence.
        rows: a mask with a value for each row, true for those to compare.
    """
    rule, options = Rule(kind, rtol, atol, max_kl, top_k, slack), Options(axis=axis, layout=layout, channels=channels)
    limits, counted = _limits(max_memory, threads), None if rows is None else _source("rows", rows)

    def compare_pair(first: Any, second: Any) -> Difference:
        return compare(_source("a", first), _source("b", second), rule, options, limits, counted)

    if isinstance(a, Mapping) != isinstance(b, Mapping):
        raise InputError("a and b must be two tensors, or two dicts of tensors")
    return collections.compare(a, b, compare_pair) if isinstance(a, Mapping) else compare_pair(a, b)


def _source(name: str, value: Any) -> Source:
    return InMemory(arrays.to_numpy(name, value))


def _limits(max_memory: int, threads: int | None) -> Limits:
    require_count("max_memory", max_memory)
    require_count("threads", threads)
    return Limits(int(max_memory), threads and int(threads))
