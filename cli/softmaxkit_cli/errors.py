"""Turns any failure into one message that names the file, the cause and what to type instead."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from softmaxkit.errors import InputError, SoftmaxkitError
from softmaxkit.placement import PlacementError


class CommandError(SoftmaxkitError):
    """A file or a flag is at fault."""


class UnreadableError(CommandError):
    """One tensor can't be read, though the others in its file may be."""


class AmbiguousTextError(CommandError):
    """A text can be read in more than one way, and no shape has decided which."""


def flag_name(keyword: str) -> str:
    return {"kind": "--as", "from_logits": "--from"}.get(keyword) or "--" + keyword.replace("_", "-")


def flags_for(keywords: Mapping[str, object]) -> list[str]:
    """The library's keyword arguments as command-line words."""
    return [word for name, value in keywords.items() for word in _flag_for(name, value)]


def _flag_for(name: str, value: object) -> list[str]:
    if name == "from_logits":
        return ["--from", "logits" if value else "output"]
    if name == "causal" and isinstance(value, str):
        return ["--causal", "--align", value]
    if name == "max_memory" and isinstance(value, int):
        return ["--max-memory", f"{-(-value >> 20)}M"]
    flag = flag_name(name)
    if isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, tuple):
        return [flag, _commas(value)]
    return [flag, "FILE" if value is ... else str(value)]


def describe(error: BaseException) -> str:
    if isinstance(error, InputError):
        fixes = " or ".join(shlex.join(flags_for(fix)) for fix in error.fixes)
        return f"{error.reason}; use {fixes}" if fixes else error.reason
    if isinstance(error, SoftmaxkitError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    if isinstance(error, MemoryError):
        return "out of memory; use a lower --max-memory"
    return f"internal error, {type(error).__name__}: {error} (SOFTMAXKIT_DEBUG=1 shows where)"


@contextmanager
def naming(files: Mapping[str, object]) -> Iterator[None]:
    """Put the file's name before each error that the library has about an operand."""
    try:
        yield
    except InputError as error:
        if error.operand is None or error.operand not in files:
            raise
        file = files[error.operand]
        raise CommandError(
            f"{file}: {_placings(error, file) if isinstance(error, PlacementError) else describe(error)}"
        ) from error


def _placings(error: PlacementError, file: Any) -> str:
    """Each way that a tensor fits, as it is typed."""
    if error.operand == "mask":
        ways = [
            f"--mask-axes {_commas(axes)} for {list(shape)}"
            for axes, shape in zip(error.placements, error.shapes, strict=True)
        ]
    else:
        ways = [str(file._replace(shape=shape)) for shape in error.shapes]
    return f"{error.finding}; use {' or '.join(ways)}"


def _commas(numbers: tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))
