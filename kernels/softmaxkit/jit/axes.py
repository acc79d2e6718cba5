"""A problem's axes as a kernel walks them."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from softmaxkit.operands import OPERANDS
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape

Pattern = Literal["rows", "short", "columns"]
Strides = dict[str, Shape]


def ramp_name(name: str) -> str:
    return f"{name} ramp"


def strides_of(problem: Problem) -> Strides:
    """Of everything that a kernel walks. A saved output already has its bias and sinks in it."""
    unused = [name for name, operand in OPERANDS.items() if operand.in_output and not problem.takes_logits]
    strides = {name: operand.strides for name, operand in problem.operands.items() if name not in unused}
    return strides | {ramp_name(name): ramp.steps for name, ramp in problem.ramps.items()}


def coalesce(axes: Iterable[int], shape: Shape, strides: Iterable[Shape]) -> list[Shape]:
    """`axes` in groups that each act as one axis for all of `strides`."""
    walkers, groups = list(strides), list[Shape]()
    for axis in axes:
        if groups and all(own[groups[-1][-1]] == own[axis] * shape[axis] for own in walkers):
            groups[-1] += (axis,)
        else:
            groups.append((axis,))
    return groups


def extent(axes: Sequence[int], shape: Shape) -> int:
    return math.prod(shape[axis] for axis in axes)
