"""How tensors are named: PATH[:NAME][@[DTYPE,]DIM...[,scale=S[,zero=Z]]], with `*` in NAME for several."""

import os
import re
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from softmaxkit import dtypes
from softmaxkit_cli.errors import CommandError

STREAM = "-"
MOST_STARS = 4  # matching backtracks
Captures = tuple[str, ...]  # what each `*` matched

_OVERRIDE = re.compile(r"(.+)@(\w+|-1)((?:,\s*-?\d{1,20})*)", re.DOTALL | re.ASCII)
_CODED = re.compile(r"(.+?)[@,]\s*((?:scale|zero|zero_point)=[^@:]{0,80})", re.DOTALL | re.ASCII)
_NAMED = re.compile(r"(.+?\.(?:safetensors|npz|npy|json|pb|pth?)):(.*)", re.DOTALL | re.IGNORECASE)
_LONG_NAMES = {long: short for short, long in dtypes.LONG_NAMES.items()} | {"fp16": "f16", "fp32": "f32"}


class TensorName(NamedTuple):
    path: Path | None  # None for stdin or stdout
    name: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    scale: Fraction | None = None  # of quantised codes
    zero: int = 0

    def __str__(self) -> str:
        scale = self.scale and (self.scale if self.scale.numerator == 1 else float(self.scale))
        coding = [f"scale={scale}", f"zero={self.zero}"] if self.scale else []
        override = ",".join([*filter(None, [self.dtype]), *map(str, self.shape or ()), *coding])
        return f"{self.path or STREAM}{'' if self.name is None else ':' + self.name}{'@' * bool(override)}{override}"

    @property
    def is_pattern(self) -> bool:
        return "*" in (self.name or "")

    def filled(self, captures: Captures) -> TensorName:
        """With each `*` replaced by what the same `*` of another name matched."""
        if self.name is None or not self.is_pattern:
            return self
        parts = self.name.split("*")
        if len(parts) != len(captures) + 1:
            raise CommandError(f"{self}: tensors are paired by *, so it needs as many as the input: {len(captures)}")
        return self._replace(name="".join(part + text for part, text in zip(parts, (*captures, ""), strict=True)))


def parse(text: str, base: Path = Path()) -> TensorName:
    """Relative paths start from `base`. The longest path that exists wins."""
    if not text or "\0" in text:
        raise CommandError(f"{text!r} is not a file name")
    if not _exists(base, text) and (coded := _CODED.fullmatch(text)):
        return _with_coding(text, parse(coded[1], base), coded[2])
    override = None if _exists(base, text) else _OVERRIDE.fullmatch(text)
    if override:
        rest, given, lengths = override.groups()
        dtype = _LONG_NAMES.get(given.lower(), given.lower())
        shape = tuple(int(length) for length in lengths.split(",")[1:])
        if dtype in dtypes.BY_NAME:
            return _split(rest, base)._replace(dtype=dtype, shape=shape or None)
        if shape and re.fullmatch(r"-1|[0-9]{1,20}", given):
            return _split(rest, base)._replace(shape=(int(given), *shape))
        if _exists(base, rest):
            raise CommandError(f"{text}: {given} is not a dtype; after @ use {', '.join(dtypes.BY_NAME)}")
    return _split(text, base)


def _with_coding(text: str, name: TensorName, settings: str) -> TensorName:
    try:
        given = dict(setting.strip().split("=") for setting in settings.split(","))
        scale, zero = _fraction(given.pop("scale")), int(given.pop("zero", given.pop("zero_point", "0")))
        if given or scale <= 0:
            raise ValueError
    except ValueError, KeyError, ZeroDivisionError:
        example = f"{name}{',' if name.dtype or name.shape else '@'}scale=1/256,zero=0"
        raise CommandError(f"{text}: codes take a scale above 0 and a whole zero point, as in {example}") from None
    return name._replace(scale=scale, zero=zero)


def _fraction(text: str) -> Fraction:
    above, _, below = text.partition("/")
    return Fraction(repr(float(above))) / Fraction(repr(float(below or 1)))


def _split(text: str, base: Path) -> TensorName:
    if text == STREAM:
        return TensorName(None)
    for end in (len(text), *(index for index in range(len(text) - 1, 0, -1) if text[index] == ":")):
        if _exists(base, text[:end]):
            return TensorName(resolve(base, text[:end]), text[end + 1 :] or None)
    named = _NAMED.fullmatch(text)
    return TensorName(resolve(base, named[1]), named[2] or None) if named else TensorName(resolve(base, text))


def resolve(base: Path, text: str) -> Path:
    """A name with `*` must be quoted, which keeps the shell from expanding its ~."""
    return base / (os.path.expanduser(text) if text.startswith("~/") else text)  # noqa: PTH111 (never raises)


def _exists(base: Path, text: str) -> bool:
    return os.path.exists(resolve(base, text))  # noqa: PTH110 (Path.exists raises on a name that is too long)


def matches(pattern: str, names: Iterable[str]) -> dict[str, Captures]:
    """The names that fit, in natural order. Only `*` is special."""
    if pattern.count("*") > MOST_STARS:
        raise CommandError(f"{pattern} has more than {MOST_STARS} stars")
    expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    found = ((name, expression.fullmatch(name)) for name in sorted(names, key=natural_order))
    return {name: match.groups() for name, match in found if match}


def may_coincide(first: str | None, second: str | None) -> bool:
    """Whether two names or patterns can mean the same tensor. No name means any."""
    if first is None or second is None:
        return True
    if "*" in first and "*" in second:
        (start, *_, end), (other_start, *_, other_end) = first.split("*"), second.split("*")
        starts = start.startswith(other_start) or other_start.startswith(start)
        return starts and (end.endswith(other_end) or other_end.endswith(end))
    pattern, name = (first, second) if "*" in first else (second, first)
    return pattern.count("*") > MOST_STARS or bool(matches(pattern, [name]))


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts layer2 before layer10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part.lstrip("0")), part.lstrip("0")) if index % 2 else (0, part) for index, part in enumerate(parts)]
