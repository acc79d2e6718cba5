"""The options of a computation, as the user states them."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

from softmaxkit.errors import InputError

Op = Literal["softmax", "log-softmax"]
Alignment = Literal["top-left", "bottom-right"]
EmptyRows = Literal["zero", "nan", "uniform"]
Layout = Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"]


class _Unstated(int):
    """An axis that the user didn't name."""


LAST_AXIS: int = _Unstated(-1)


@dataclass(frozen=True)
class Options:
    """Everything about a computation that isn't a tensor. Checks what it can without seeing shapes."""

    op: Op = "softmax"
    axis: int | tuple[int, ...] = -1
    flatten: bool = False
    causal: bool | Alignment = False
    window: int | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    empty_rows: EmptyRows = "zero"
    from_logits: bool = False
    layout: Layout | None = None
    channels: int | None = None
    out_dtype: Any = None

    def __post_init__(self) -> None:
        if self.flatten and self.axis is LAST_AXIS:
            raise InputError("flatten needs the axis to start from, which ONNX takes to be 1", {"axis": 1})
        use_python_values(self)
        axes = self.axis if isinstance(self.axis, tuple) else (self.axis,)
        if not axes or not all(type(axis) is int for axis in axes):
            raise InputError(f"axis must be one or more whole numbers, not {self.axis!r}")
        require_choice("op", self.op, get_args(Op))
        require_choice("causal", self.causal, (False, True, *get_args(Alignment)))
        require_choice("flatten", self.flatten, (False, True))
        require_choice("from_logits", self.from_logits, (False, True))
        require_choice("empty_rows", self.empty_rows, get_args(EmptyRows))
        require_choice("layout", self.layout, (None, *get_args(Layout)))
        require_count("window", self.window)
        require_count("channels", self.channels)
        _require_finite("scale", self.scale, positive=False)
        _require_finite("temperature", self.temperature, positive=True)
        if self.softcap is not None:
            _require_finite("softcap", self.softcap, positive=True)
        if self.window is not None and not self.causal:
            raise InputError("a window keeps the last keys of a causal mask", {"causal": True})
        if self.channels is not None and self.layout is None:
            raise InputError("channels describes a blocked layout", {"layout": "nchw8c"})

    @property
    def logarithm(self) -> bool:
        return self.op == "log-softmax"


def python_value(value: Any) -> Any:
    """NumPy's scalars, and tensors of no axes, as Python's numbers: arithmetic would round to their type."""
    if isinstance(value, tuple | list):
        return tuple(map(python_value, value))
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return int(value) if value is LAST_AXIS else value


def use_python_values(settings: object) -> None:
    """Put every field of a frozen dataclass through `python_value`."""
    vars(settings).update({name: python_value(value) for name, value in vars(settings).items()})


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, str | int | None) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_count(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")


def _require_finite(name: str, value: Any, *, positive: bool) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and (float(value) > 0 or not positive)):
        raise InputError(f"{name} must be a finite number{' above 0' if positive else ''}, not {value!r}")
