"""`check`, on arrays and tensors."""

from typing import Any

from softmaxkit import signatures
from softmaxkit.operands import OPERANDS
from softmaxkit.operations import Op
from softmaxkit.options import LAST_AXIS, Axes, Options
from softmaxkit.signatures import Keyword
from softmaxkit.streaming import DEFAULT_BUDGET
from softmaxkit.verify.arguments import compute_name, limits_of, operands_of, source_of
from softmaxkit.verify.check.checking import Check
from softmaxkit.verify.records import Verdict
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
    limits, keywords["x"] = limits_of(max_memory, keywords.pop("threads", None)), x
    inputs = operands_of({name: keywords.pop(operand.keyword, None) for name, operand in OPERANDS.items()})
    options, tolerance = Options(op=op, axis=axis, **keywords), Tolerance(compute_name(compute), rtol, atol, empty_rows)
    counted = None if rows is None else source_of("rows", rows)
    return Check(options, inputs, source_of("observed", observed), tolerance, counted).verdict(limits)
