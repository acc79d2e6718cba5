"""What a check is asked to accept, and the constants that follow from it."""

import math
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Literal, NamedTuple, get_args

from softmaxkit import dtypes
from softmaxkit.dtypes import F32, DType
from softmaxkit.errors import InputError
from softmaxkit.values import require_choice, use_python_values

Compute = Literal["f16", "bf16", "f32", "f64"]
EmptyPolicy = Literal["zero", "nan", "uniform", "ignore"]


@dataclass(frozen=True)
class Tolerance:
    compute: Compute | None = None  # what the other implementation computes in; None is f32, or f64 for f64 data
    rtol: float | None = None  # replaces the part of the bound that grows with the value
    atol: float | None = None  # replaces the floor
    empty_rows: EmptyPolicy | None = None  # None accepts zero or uniform, and either gradient

    def __post_init__(self) -> None:
        use_python_values(self)
        if self.compute is not None:
            require_choice("compute", self.compute, get_args(Compute))
        if self.empty_rows is not None:
            require_choice("empty_rows", self.empty_rows, get_args(EmptyPolicy))
        require_limit("rtol", self.rtol)
        require_limit("atol", self.atol)


class Precision(NamedTuple):
    eps: float
    floor: float  # an error this small may be underflow
    smallest_normal: float
    largest: float

    def coarser(self, other: "Precision") -> "Precision":
        """The worse of the two in every respect."""
        return Precision._make(map(max, self, other))._replace(largest=min(self.largest, other.largest))


@cache
def precision_of(dtype: DType) -> Precision:
    """Integers count as f64."""
    limits = dtypes.limits(dtype if dtypes.is_float(dtype) else dtypes.F64)
    normal = float(limits.smallest_normal)
    # Types with f32's range or more are often flushed to zero, from a little above their smallest normal.
    flushed = normal <= float(dtypes.limits(F32).smallest_normal)
    floor = 2 * normal if flushed else float(limits.smallest_subnormal)
    return Precision(float(limits.eps), floor, normal, float(limits.max))


def require_limit(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{name} must be a finite number of at least 0, not {value!r}")
