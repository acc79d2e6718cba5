"""The flags that state a problem, made from the library's tables of options and operands."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from softmaxkit.masks import MaskKind
from softmaxkit.operands import OPERANDS
from softmaxkit.options import DEFAULTS, LAST_AXIS, OPTIONS, Alignment, Options
from softmaxkit_cli.commands.flags import FloatName, integers, option
from softmaxkit_cli.errors import CommandError, flag_name
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.request import Request

# Where a flag's type is not its option's. Empty rows are text, since `check` has one more choice for them.
TYPES: dict[str, Any] = {"axis": str, "causal": bool, "out_dtype": FloatName, "empty_rows": str}
# Flags that have no option of their own: their type, help, symbol and group.
OTHERS: dict[str, tuple[Any, str, str | None, str]] = {
    "invert_mask": (bool, "Keep what the mask drops.", None, "Masking"),
    "mask_kind": (MaskKind, "How to read the mask. Default: by its values.", None, "Masking"),
    "mask_axes": (str, "The input's axes that the mask lies on.", "N,N", "Masking"),
    "align": (Alignment, "The causal diagonal, if queries and keys differ in number.", None, "Masking"),
    "from_logits": (Literal["output", "logits"], "What the input holds. Default: output.", None, "Backward pass"),
}


def _flags() -> Iterator[tuple[str, tuple[Any, str, str | None, str]]]:
    for one in fields(Options):
        row, default = OPTIONS[one.name], DEFAULTS[one.name]
        listed = (
            "|".join(map(str, row.allowed)) if one.name == "empty_rows" and isinstance(row.allowed, tuple) else None
        )
        meaning = row.meaning + f" Default: {default}." * bool(default)
        yield one.name, (TYPES.get(one.name, one.type), meaning, listed or row.symbol, row.group)
    for operand in OPERANDS.values():
        if operand.name != "x":
            yield operand.keyword, (str, operand.meaning, "TENSOR", operand.group)
    yield from OTHERS.items()


def _annotation(name: str, kind: Any, meaning: str, symbol: str | None, group: str) -> Any:
    return Annotated[kind if kind is bool else kind | None, option(flag_name(name), meaning, symbol, group)]


ANNOTATIONS = {name: _annotation(name, *row) for name, row in _flags()}
SWITCHES = {name for name, (kind, *_) in dict(_flags()).items() if kind is bool}


class ProblemFlags(dict[str, Any]):
    """The flags that were given, by their keywords."""

    def request(self, base: Path, has_gradient: bool = False) -> Request:
        if "mask" not in self and self.keys() & {"invert_mask", "mask_kind", "mask_axes"}:
            raise CommandError("--invert-mask, --mask-kind and --mask-axes describe a mask; give one with --mask")
        if "grad" not in self and ("add_to" in self or ("from_logits" in self and not has_gradient)):
            raise CommandError("--from and --add-to belong to the backward pass; give its gradient with --grad")
        given = {name: self[operand.keyword] for name, operand in OPERANDS.items() if operand.keyword in self}
        return Request(
            self._options(),
            {name: names.parse(text, base) for name, text in given.items()},
            self.get("mask_kind"),
            "invert_mask" in self,
            integers("--mask-axes", self["mask_axes"]) if "mask_axes" in self else None,
            origin_stated="from_logits" in self,
        )

    def _options(self) -> Options:
        stated = {name: value for name, value in self.items() if name in OPTIONS and value is not None}
        stated["axis"] = integers("--axis", self["axis"]) if "axis" in self else LAST_AXIS
        stated |= {"causal": self.get("align") or "causal" in self, "from_logits": self.get("from_logits") == "logits"}
        options = Options(**stated)
        if self.get("from_logits") == "output" and not options.operation.from_output:
            raise CommandError(f"the backward pass of {options.op} starts from the logits; leave out --from")
        return options


def with_problem_flags[Outcome](*chosen: str) -> Callable[[Callable[..., Outcome]], Callable[..., Outcome]]:
    """Give a command these problem flags, or all of them. It receives them as its parameter `problem`."""
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=False if name in SWITCHES else None, annotation=kind
        )
        for name, kind in ANNOTATIONS.items()
        if name in chosen or not chosen
    ]

    def decorate(command: Callable[..., Outcome]) -> Callable[..., Outcome]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> Outcome:
            flags = {one.name: value for one in added if (value := values.pop(one.name)) is not one.default}
            return command(problem=ProblemFlags(flags), **values)

        own = [one for name, one in inspect.signature(command).parameters.items() if name != "problem"]
        parameters = [*(one.replace(kind=one.KEYWORD_ONLY) for one in own), *added]
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {one.name: one.annotation for one in parameters}
        return wrapper

    return decorate
