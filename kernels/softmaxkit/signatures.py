"""The keywords of the public functions, made from the tables so that `help` can show them."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, NamedTuple

from softmaxkit.operands import OPERANDS
from softmaxkit.options import OPTIONS, Options


class Keyword(NamedTuple):
    name: str
    kind: Any
    default: Any
    meaning: str


THREADS = Keyword("threads", int | None, None, "Threads to use, if not one for each core.")
RUNNING = (
    Keyword("out", Any, None, "Where the result goes. It may be an input, or overlap one."),
    Keyword("backend", str, "native", "The engine. A tensor on a GPU goes to cuda, and stays there."),
    THREADS,
)
ACCUMULATE = Keyword("accumulate", bool, False, "Add the gradient to what `out` holds.")


def problem_keywords(*kinds: str) -> list[Keyword]:
    """The operands that broadcast and the options, with those that are `only` for these kinds of function."""
    tensors = [Keyword(name, Any, None, operand.meaning) for name, operand in OPERANDS.items() if operand.broadcasts]
    taken = [
        one for one in fields(Options) if one.name not in ("op", "axis") and OPTIONS[one.name].only in (None, *kinds)
    ]
    return tensors + [Keyword(one.name, one.type, one.default, OPTIONS[one.name].meaning) for one in taken]


def taking[Function: Callable[..., Any]](keywords: Iterable[Keyword]) -> Callable[[Function], Function]:
    """Puts these in place of a function's `**keywords`, and lists them at the end of its docstring."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        own = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
        added = [one for one in keywords if one.name not in signature.parameters]
        more = [
            inspect.Parameter(one.name, inspect.Parameter.KEYWORD_ONLY, default=one.default, annotation=one.kind)
            for one in added
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *more])
        lines = "".join(f"\n    {one.name}: {one.meaning}" for one in added)
        function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\nKeywords:{lines}"
        return function

    return decorate
