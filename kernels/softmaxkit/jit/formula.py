"""What a generated kernel computes: the facts that are fixed in its code, and the numbers that are passed to it."""

from typing import NamedTuple

from softmaxkit import dtypes
from softmaxkit.operations import OPERATIONS, Op, Operation
from softmaxkit.problem import Problem
from softmaxkit.tracing import least, most

FLOAT_FIELDS = ("scale", "softcap", "inverse_softcap", "inverse_temperature", "slope", "empty_fill")


class Formula(NamedTuple):
    op: Op
    backward: bool
    takes_logits: bool
    compute: str  # dtype names
    precision: str
    scaled: bool
    capped: bool
    tempered: bool
    saturates: bool  # z could overflow, or lose an infinite x
    biased: bool
    has_sinks: bool
    accumulates: bool
    fills_empty_rows: bool
    per_row: bool  # of the result

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.op]


def formula_of(problem: Problem) -> Formula:
    options, operands, logits = problem.options, problem.operands, problem.takes_logits
    biased, capped = logits and "bias" in operands, options.softcap is not None
    return Formula(
        op=options.op,
        backward=problem.backward,
        takes_logits=logits,
        compute=dtypes.name_of(problem.compute_dtype),
        precision=dtypes.name_of(problem.out_dtype),
        scaled=bool(options.scale != 1),
        capped=capped,
        tempered=bool(options.temperature != 1),
        saturates=bool(biased or capped or not 0 < options.scale <= 1 or options.temperature < 1),
        biased=biased,
        has_sinks=logits and "sinks" in operands,
        accumulates="add_to" in operands,
        fills_empty_rows=options.empty_rows != "zero" and not problem.backward,
        per_row=problem.per_row,
    )


def float_fields(problem: Problem) -> dict[str, float]:
    options, largest = problem.options, float(dtypes.limits(dtypes.F64).max)
    softcap = options.softcap or 1.0
    return {
        "scale": options.scale,
        "softcap": softcap,
        "inverse_softcap": least(1 / softcap, largest),
        "inverse_temperature": least(1 / options.temperature, largest),
        "slope": most(-largest, least(options.scale / options.temperature, largest)),
        "empty_fill": problem.empty_fill,
    }
