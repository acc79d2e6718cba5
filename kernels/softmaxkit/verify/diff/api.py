"""`diff`, on arrays and tensors."""

from typing import Any

from softmaxkit.errors import InputError
from softmaxkit.options import Axes, Layout, Options
from softmaxkit.streaming import DEFAULT_BUDGET
from softmaxkit.verify.arguments import limits_of, source_of
from softmaxkit.verify.diff import collections
from softmaxkit.verify.diff.differing import compare
from softmaxkit.verify.diff.rules import Kind, Rule
from softmaxkit.verify.records import Difference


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
    max_mean_kl: float | None = None,
    targets: Any = None,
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
        max_kl, max_mean_kl: replace that rule by a limit on each row's KL divergence, or on their mean.
        targets: the index of each row's right entry, for both sides' perplexities. Negative ones are left out.
        rows: a mask with a value for each row, true for those to compare.
    """
    rule, options = (
        Rule(kind, rtol, atol, max_kl, top_k, slack, max_mean_kl),
        Options(axis=axis, layout=layout, channels=channels),
    )
    limits, counted = limits_of(max_memory, threads), None if rows is None else source_of("rows", rows)
    right = None if targets is None else source_of("targets", targets)

    def compare_pair(first: Any, second: Any) -> Difference:
        return compare(source_of("a", first), source_of("b", second), rule, options, limits, counted, targets=right)

    if collections.is_collection(a) != collections.is_collection(b):
        raise InputError("a and b must be two tensors, or two dicts or lists of tensors")
    return collections.compare(a, b, compare_pair) if collections.is_collection(a) else compare_pair(a, b)
