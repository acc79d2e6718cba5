"""How finely values are held: as their type says, or as the values themselves show."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import F16, F32, F64, Array, DType
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.quantised import Coding, Decoded
from softmaxkit.sources import Source

NARROW = ("f8e5m2", "f8e4m3", "bf16", "f16", "f32")
# The types that a verdict may infer, and how many different values must show each. A value lies on bf16's or f16's
# grid by chance once in 8,000, but typed fractions such as 13/128 do so too; on f32's, once in 500 million.
FEWEST_WITNESSES = {"bf16": 4, "f16": 4, "f32": 1}
SHORT_DIGITS = 4  # A value with no more significant digits than this may have been typed, and shows nothing.
LEVELS = (*(1 << bits for bits in range(17)), *((1 << bits) - 1 for bits in (4, 7, 8, 15, 16)))
CODE_STEPS = {1: 1.505, 2: 3.0}  # by the bytes of a code: one step from the rounded value, and more for a table of exp
MOST_VALUES = 256  # different ones, that a grid is tried on
MANY_TRIED = 5.0  # the logarithm of the number of steps that are tried, of which one may fit by luck
MOST_CHANCE = 1e-6  # that finer values lie on the grid by luck


class Precision(NamedTuple):
    name: str
    eps: float
    floor: float  # an error this small may be underflow, or one step of a uniform grid
    smallest_normal: float
    largest: float
    dtype: DType | None = None  # None for steps and printed digits
    coding: Coding | None = None  # of a quantised tensor

    def coarser(self, other: Precision) -> Precision:
        """The worse of the two in every respect, under the name of the one with the larger steps near 1."""
        named = max(self, other, key=lambda one: one.eps + one.floor)
        eps, floor, normal = map(max, self[1:4], other[1:4], strict=False)
        return named._replace(eps=eps, floor=floor, smallest_normal=normal, largest=min(self.largest, other.largest))

    def resolution(self, is_default: bool) -> dict[str, float]:
        """Return the numbers by which a comparison tells that values are too small for its steps or digits to show.

        A tolerance that the user gave, which `is_default` denies, may be as wide as they like.
        """
        return {"resolution": self.floor * (self.is_uniform and is_default), "printed": float(self.coding is None)}

    @property
    def is_uniform(self) -> bool:
        return self.dtype is None and self.floor > self.eps


@cache
def precision_of(dtype: DType) -> Precision:
    """Integers count as f64."""
    dtype = dtypes.in_native_order(dtype) if dtypes.is_float(dtype) else F64
    limits = dtypes.limits(dtype)
    normal = float(limits.smallest_normal)
    # Types with f32's range or more are often flushed to zero, from a little above their smallest normal.
    flushed = normal <= float(dtypes.limits(F32).smallest_normal)
    floor = 2 * normal if flushed else float(limits.smallest_subnormal)
    return Precision(dtypes.name_of(dtype), float(limits.eps), floor, normal, float(limits.max), dtype)


def of_steps(step: float) -> Precision:
    decimals, levels = -math.log10(step), 1 / step
    name = f"steps of 1/{levels:.0f}" if levels > 1.5 and abs(levels - round(levels)) < 1e-3 else f"steps of {step:.6g}"
    if decimals > 0 and abs(decimals - round(decimals)) < 1e-9:
        name = f"{decimals:.0f} decimal{'s' * (decimals > 1.5)}"
    return precision_of(F64)._replace(name=name, floor=step, dtype=None)


def of_digits(digits: int) -> Precision:
    return precision_of(F64)._replace(name=f"{digits} significant digits", eps=10.0 ** (1 - digits), dtype=None)


def declared_by(source: Source) -> Precision | None:
    """That of a quantised tensor's codes, or of the digits that a file of text was printed with."""
    if isinstance(source, Decoded):
        coding = source.coding
        return of_steps(coding.scale)._replace(
            floor=coding.scale * CODE_STEPS[min(coding.dtype.itemsize, 2)], coding=coding
        )
    printed: Precision | None = getattr(source, "printed", None)
    return printed


def telling_sizes(values: Array) -> Array:
    """Some of the different sizes among `values`, rising, without zeros, infinities and fills."""
    with np.errstate(invalid="ignore"):
        wide = values.astype(F64).ravel()
    sizes = np.sort(np.abs(wide[(wide > HIGHEST_FILL) & (wide < np.inf) & (wide != 0)]))
    sizes = sizes[np.diff(sizes, prepend=0.0) > 0]
    some = sizes[:: 1 + len(sizes) // MOST_VALUES]
    return some if len(some) == len(sizes) else np.concatenate([sizes[:16], some[some > sizes[15]]])


def shown_by(sizes: Array, stored: DType) -> Precision | None:
    """The coarsest grid that all of `telling_sizes` lie on, if that is no luck of the type that stores them."""
    if np.count_nonzero(np.frexp(sizes)[0] != 0.5) < 2:
        return None  # powers of two lie on every grid, and so may one value
    own = _spacing(sizes, precision_of(stored))
    with np.errstate(all="ignore"):
        grids = [*_floats(sizes), *_steps(sizes, own), *_digits(sizes, stored)]
    grids = [(grid, spacing) for grid, spacing in grids if 2 * np.count_nonzero(spacing > own) >= len(own)]
    odds = [
        float(np.log(np.maximum(spacing / own, 1.0)).sum()) - MANY_TRIED * (grid.dtype is None)
        for grid, spacing in grids
    ]
    return grids[odds.index(max(odds))][0] if max(odds, default=0.0) > -math.log(MOST_CHANCE) else None


def proven_by(sizes: Array, stored: DType) -> Precision | None:
    """Return the narrower float type that `telling_sizes` must have been rounded to. Only this may widen a tolerance.

    Whole numbers and short decimals are exactly representable in many types, so they are no evidence. Nor are
    values that fp8 or uniform steps describe better: a result with so few bits is wrong unless its type says so.
    """
    witnesses = [size for size in sizes.tolist() if size % 1 and float(f"{size:.{SHORT_DIGITS}g}") != size]
    found = shown_by(sizes, stored)
    if len(sizes) == 1 and witnesses and [grid.name for grid, _ in _floats(sizes)] == ["f32"]:
        found = precision_of(F32) if stored.itemsize > F32.itemsize else None  # such as a loss, from `.item()`
    return found if found and len(witnesses) >= FEWEST_WITNESSES.get(found.name, math.inf) else None


def _spacing(sizes: Array, precision: Precision) -> Array:
    return np.asarray(np.ldexp(precision.eps / 2, np.frexp(np.maximum(sizes, precision.smallest_normal))[1]))


def _floats(sizes: Array) -> Iterator[tuple[Precision, Array]]:
    # Most tensors have more significant bits than f16, and one test of that spares them importing ml_dtypes.
    is_short = not (np.ldexp(np.frexp(sizes)[0], np.finfo(F16).nmant + 1) % 1).any()
    for dtype in (dtypes.FLOATS[name] for name in NARROW if is_short or name == "f32"):
        with np.errstate(over="ignore"):
            rounded = sizes.astype(dtype).astype(F64)
        if (rounded == sizes).all():
            yield precision_of(dtype), _spacing(sizes, precision_of(dtype))


def _steps(sizes: Array, own: Array) -> Iterator[tuple[Precision, Array]]:
    usual = [1 / levels for levels in LEVELS] + [10.0**-decimals for decimals in range(1, 11)]
    steps = np.array([*usual, _common_step(sizes, own)])[:, None]
    off = np.abs(sizes - np.round(sizes / steps) * steps)
    # A value is a rounded multiple of the step, or else the product of two rounded numbers.
    for slack in (own * 0.51, np.maximum(own * 0.51, np.minimum(own * 2, sizes * 3e-7))):
        for step in steps[((off <= slack) & (sizes > steps / 2)).all(1), 0].tolist():
            yield of_steps(step), step * own / (2 * slack)  # any value lies within the slack of too fine a step


def _common_step(sizes: Array, own: Array) -> float:
    """The least gap, made more exact with each larger value. NaN if it would say nothing."""
    step = float(np.diff(sizes, prepend=0.0).min())
    if len(sizes) < 6 or sizes[0] > 1000 * step:
        return math.nan
    for size, spacing in zip(sizes.tolist(), own.tolist(), strict=True):
        if abs(size - round(size / step) * step) > max(step / 50, spacing):
            return math.nan
        step = size / round(size / step)
    levels = round(1 / step)
    return 1 / levels if levels and abs(levels * step - 1) <= 4 * own[-1] / sizes[-1] else step


def _digits(sizes: Array, stored: DType) -> Iterator[tuple[Precision, Array]]:
    kind, listed = precision_of(stored).dtype, sizes.tolist()
    assert kind is not None
    for digits in range(2, int(-math.log10(precision_of(stored).eps)) + 1):
        if all(float(kind.type(float(f"{size:.{digits}g}"))) == size for size in listed):
            yield of_digits(digits), 10.0 ** (np.floor(np.log10(sizes)) + 1 - digits)
            return
