"""What a check is asked to accept."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from softmaxkit.errors import InputError
from softmaxkit.values import require_choice, use_python_values
from softmaxkit.verify.precision import Precision

Compute = Literal["f16", "bf16", "f32", "f64"]
EmptyPolicy = Literal["zero", "nan", "uniform", "ignore"]


@dataclass(frozen=True)
class Tolerance:
    compute: Compute | None = None  # what the other implementation computes in; None is f32, or f64 for f64 data
    rtol: float | None = None  # replaces the part of the bound that grows with the value
    atol: float | None = None  # replaces the floor
    empty_rows: EmptyPolicy | None = None  # None accepts zero or uniform, and either gradient
    found: Precision | None = None  # of the result's values, where that is coarser than their type's
    printed: Precision | None = None  # of x and dy, if the other implementation saw more digits than are stored

    def __post_init__(self) -> None:
        use_python_values(self)
        if self.compute is not None:
            require_choice("compute", self.compute, get_args(Compute))
        if self.empty_rows is not None:
            require_choice("empty_rows", self.empty_rows, get_args(EmptyPolicy))
        require_limit("rtol", self.rtol)
        require_limit("atol", self.atol)

    @property
    def is_derived(self) -> bool:
        """Whether the bound comes from rounding alone."""
        return self.rtol is None and self.atol is None


def require_limit(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{name} must be a finite number of at least 0, not {value!r}")
