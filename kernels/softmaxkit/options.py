"""The table of options. Keywords, flags, help, the manual's tables and records are all made from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args

from softmaxkit import values
from softmaxkit.errors import InputError
from softmaxkit.operations import OPERATIONS, Op, Operation

Alignment = Literal["top-left", "bottom-right"]
EmptyRows = Literal["zero", "nan", "uniform"]
Layout = Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"]
Axes = int | tuple[int, ...]
SWITCH = (False, True)


class Unstated(int):
    """An axis that the user didn't name."""


LAST_AXIS: int = Unstated(-1)


class Option(NamedTuple):
    meaning: str
    allowed: tuple[object, ...] | Callable[[str, Any], None] | None  # its values, or the check of one
    symbol: str | None = None  # for its value, in the help
    group: str = "Problem"  # of flags
    only: Literal["backward", "per row"] | None = None  # the functions that take it
    varies: bool = False  # a number that may change from call to call, without a new kernel or plan


def _option(default: Any, *row: Any, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(*row, **more)})


# fmt: off
@dataclass(frozen=True)
class Options:
    """Everything about a computation that isn't a tensor. Checks what it can without seeing shapes."""

    op: Op = _option("softmax", "The operation.", tuple(OPERATIONS))
    axis: Axes = _option(-1, "The axis along a row, or several to reduce together.", values.require_axes, "N[,N]")
    flatten: bool = _option(False, "Reduce all axes from the given one on, as ONNX before opset 13.", SWITCH)
    keepdims: bool = _option(False, "Keep the reduced axes in a logsumexp, with length 1.", SWITCH, only="per row")
    scale: float = _option(1.0, "Multiply the input by this first.", values.require_finite, "S", varies=True)
    softcap: float | None = _option(None, "Then cap it: C * tanh(s / C).", values.require_positive, "C", varies=True)
    temperature: float = _option(1.0, "Divide by this last, after any bias.", values.require_positive, "T", varies=True)
    causal: bool | Alignment = _option(
        False, "Keep keys up to each query. Unequal Q and K need an alignment.",
        (*SWITCH, *get_args(Alignment)), None, "Masking")
    window: int | None = _option(None, "Keep only the last W causal keys.", values.require_count, "W", "Masking",
                                 varies=True)
    empty_rows: EmptyRows = _option("zero", "What a row with nothing kept gives.", get_args(EmptyRows), None, "Masking")
    from_logits: bool = _option(
        False, "The input holds logits, not the saved output.", SWITCH, None, "Backward pass", only="backward")
    layout: Layout | None = _option(None, "Tensors are channel-blocked; axes count as N,C,H,W.", get_args(Layout))
    channels: int | None = _option(None, "The true channel count of a blocked layout.", values.require_count, "C")
    out_dtype: Any = _option(None, "The result's type, if not the input's.", None)
    # fmt: on

    def __post_init__(self) -> None:
        values.use_python_values(self)
        for name, value in vars(self).items():
            allowed = OPTIONS[name].allowed
            if allowed and value is not DEFAULTS[name]:
                allowed(name, value) if callable(allowed) else values.require_choice(name, value, allowed)
        if self.flatten and isinstance(self.axis, Unstated):
            raise InputError("flatten needs the axis to start from, which ONNX takes to be 1", {"axis": 1})
        if self.keepdims and not self.operation.per_row:
            raise InputError(f"{self.op} keeps its axes anyway; keepdims is for an operation that reduces them")
        if self.window is not None and not self.causal:
            raise InputError("a window keeps the last keys of a causal mask", {"causal": True})
        if self.channels is not None and self.layout is None:
            raise InputError("channels describes a blocked layout", {"layout": "nchw8c"})

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.op]

    def stated(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != DEFAULTS[name]}


OPTIONS: dict[str, Option] = {one.name: one.metadata["option"] for one in fields(Options)}
DEFAULTS: dict[str, Any] = {one.name: one.default for one in fields(Options)}
NUMBERS = frozenset(name for name, option in OPTIONS.items() if option.varies)
