"""Checks on the numbers and names that users pass."""

import math
from numbers import Integral, Real
from typing import Any

from softmaxkit.errors import InputError


def python_value(value: Any) -> Any:
    """NumPy's scalars, and tensors of no axes, as Python's numbers: arithmetic would round to their type."""
    if type(value) is float:
        return value
    if type(value) in (list, tuple):
        return tuple(map(python_value, value))
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def use_python_values(settings: object) -> None:
    """Put every field of a frozen dataclass through `python_value`."""
    vars(settings).update({name: python_value(value) for name, value in vars(settings).items()})


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, str | int | None) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Integral) and not value < 1):
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")


def require_finite(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and value < math.inf and not value <= -math.inf):
        raise InputError(f"{name} must be a finite number, not {value!r}")


def require_positive(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and value < math.inf and not value <= 0):
        raise InputError(f"{name} must be a finite number above 0, not {value!r}")


def require_axes(name: str, value: Any) -> None:
    axes = value if isinstance(value, tuple) else (value,)
    if not axes or not all(isinstance(axis, int) and not isinstance(axis, bool) for axis in axes):
        raise InputError(f"{name} must be one or more whole numbers, not {value!r}")
