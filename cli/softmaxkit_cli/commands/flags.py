"""The flags that several commands share, each declared once."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import typer

from softmaxkit.masks import MaskKind
from softmaxkit.options import LAST_AXIS, Alignment, EmptyRows, Layout, Op, Options
from softmaxkit.streaming import DEFAULT_BUDGET, Limits
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.request import Request

Outcome = TypeVar("Outcome")
FloatName = Literal["f16", "bf16", "f32", "f64"]
LEAST_BUDGET = 1 << 20
MOST_THREADS = 256


def option(flag: str, help: str, metavar: str | None = None, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(*flag.split(), help=help, metavar=metavar, rich_help_panel=panel, **more)


_problem = functools.partial(option, panel="Problem")
_masking = functools.partial(option, panel="Masking")
_backward = functools.partial(option, panel="Backward pass")

AsJson = Annotated[bool, option("--json", "Print one JSON object instead of a report.")]
Threads = Annotated[
    int | None, option("--threads", "Threads to use. Default: one per core.", "N", min=1, max=MOST_THREADS)
]
MaxMemory = Annotated[str, option("--max-memory", "Most tensor data to hold at once, such as 64M or 2G.", "SIZE")]
DEFAULT_MEMORY = f"{DEFAULT_BUDGET >> 20}M"
LayoutFlag = Annotated[Layout | None, _problem("--layout", "Files are channel-blocked; axes count as N,C,H,W.")]
Channels = Annotated[int | None, _problem("--channels", "The true channel count of a blocked layout.", "C")]


@dataclass(frozen=True)
class ProblemFlags:
    op: Annotated[Op, _problem("--op", "The operation.")] = "softmax"
    axis: Annotated[
        str | None, _problem("--axis", "The axis, or several to normalise together. Default: -1.", "N[,N]")
    ] = None
    flatten: Annotated[bool, _problem("--flatten", "Normalise all axes from --axis on, as ONNX before opset 13.")] = (
        False
    )
    scale: Annotated[float, _problem("--scale", "Multiply the input by this first.", "S")] = 1.0
    softcap: Annotated[float | None, _problem("--softcap", "Then cap it: C * tanh(s / C).", "C")] = None
    bias: Annotated[str | None, _problem("--bias", "Then add this tensor, which broadcasts.", "TENSOR")] = None
    temperature: Annotated[float, _problem("--temperature", "Then divide by this.", "T")] = 1.0
    sinks: Annotated[
        str | None, _problem("--sinks", "One extra logit in each row's sum, or each head's.", "TENSOR")
    ] = None
    out_dtype: Annotated[FloatName | None, _problem("--out-dtype", "The result's type. Default: the input's.")] = None
    layout: LayoutFlag = None
    channels: Channels = None
    mask: Annotated[
        str | None, _masking("--mask", "Bool, 0/1 or additive. True, 1 or an additive 0 keeps.", "TENSOR")
    ] = None
    invert_mask: Annotated[bool, _masking("--invert-mask", "Keep what the mask drops.")] = False
    mask_kind: Annotated[MaskKind | None, _masking("--mask-kind", "How to read the mask. Default: by its values.")] = (
        None
    )
    mask_axes: Annotated[str | None, _masking("--mask-axes", "The input's axes that the mask lies on.", "N,N")] = None
    lengths: Annotated[str | None, _masking("--lengths", "How many entries each row keeps.", "TENSOR")] = None
    causal: Annotated[bool, _masking("--causal", "Keep keys up to each query, on the last two axes.")] = False
    align: Annotated[
        Alignment | None, _masking("--align", "The causal diagonal, if queries and keys differ in number.")
    ] = None
    window: Annotated[int | None, _masking("--window", "Keep only the last W causal keys.", "W")] = None
    empty_rows: Annotated[
        str | None,
        _masking("--empty-rows", "What a row with nothing kept gives. Default: zero.", "zero|nan|uniform"),
    ] = None
    grad: Annotated[
        str | None, _backward("--grad", "The gradient at the output. Selects the backward pass.", "TENSOR")
    ] = None
    origin: Annotated[
        Literal["output", "logits"] | None, _backward("--from", "What the input holds. Default: output.")
    ] = None
    add_to: Annotated[
        str | None, _backward("--add-to", "Add the result to this gradient, which is only read.", "TENSOR")
    ] = None

    def request(self, base: Path, has_gradient: bool = False) -> Request:
        if self.mask is None and (self.invert_mask or self.mask_kind or self.mask_axes):
            raise CommandError("--invert-mask, --mask-kind and --mask-axes describe a mask; give one with --mask")
        if self.grad is None and (self.add_to or (self.origin and not has_gradient)):
            raise CommandError("--from and --add-to belong to the backward pass; give its gradient with --grad")
        given = {
            "dy": self.grad,
            "mask": self.mask,
            "bias": self.bias,
            "lengths": self.lengths,
            "sinks": self.sinks,
            "add_to": self.add_to,
        }
        operands = {operand: names.parse(text, base) for operand, text in given.items() if text is not None}
        mask_axes = None if self.mask_axes is None else integers("--mask-axes", self.mask_axes)
        return Request(self._options(), operands, self.mask_kind, self.invert_mask, mask_axes, self.origin is not None)

    def _options(self) -> Options:
        return Options(
            op=self.op,
            axis=LAST_AXIS if self.axis is None else integers("--axis", self.axis),
            flatten=self.flatten,
            causal=self.align or self.causal,
            window=self.window,
            scale=self.scale,
            softcap=self.softcap,
            temperature=self.temperature,
            empty_rows=cast(EmptyRows, "zero" if self.empty_rows is None else self.empty_rows),
            from_logits=self.origin == "logits",
            layout=self.layout,
            channels=self.channels,
            out_dtype=self.out_dtype,
        )


def with_problem_flags(command: Callable[..., Outcome]) -> Callable[..., Outcome]:
    """Give a command every problem flag. It receives them as its parameter `problem`."""
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "problem"]
    shared = inspect.signature(ProblemFlags).parameters

    @functools.wraps(command)
    def wrapper(**values: Any) -> Outcome:
        problem = ProblemFlags(**{name: values.pop(name) for name in shared})
        return command(problem=problem, **values)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]
    wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def integers(flag: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.strip("[]() ").removesuffix(",").split(","))
    except ValueError:
        raise CommandError(f"{flag} takes whole numbers with commas between them, not {text!r}") from None


def limits(max_memory: str, threads: int | None) -> Limits:
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", max_memory.strip(), re.IGNORECASE | re.ASCII)
    budget = int(float(size[1]) * 1024 ** " KMGT".index((size[2] or " ").upper())) if size else 0
    if budget < LEAST_BUDGET:
        raise CommandError(f"--max-memory takes a size of at least 1M, such as 64M or 2G, not {max_memory!r}")
    return Limits(budget, threads)
