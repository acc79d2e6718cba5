"""Tensors that are stored as codes, with one scale and zero point."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import F32, Array, DType
from softmaxkit.errors import InputError
from softmaxkit.sources import Mapped, Source
from softmaxkit.values import require_positive


class Coding(NamedTuple):
    scale: float
    zero_point: int
    dtype: DType  # of the codes

    @classmethod
    def checked(cls, scale: float, zero_point: float, dtype: DType) -> Coding:
        require_positive("scale", scale)
        if dtype.kind not in "iu":
            raise InputError(f"quantised codes are integers, not {dtypes.name_of(dtype)}")
        limits = np.iinfo(dtype)
        if not limits.min <= zero_point <= limits.max or zero_point != int(zero_point):
            name = dtypes.name_of(dtype)
            raise InputError(
                f"the zero point of {name} is a whole number from {limits.min} to {limits.max}, not {zero_point}"
            )
        return cls(scale, int(zero_point), dtypes.in_native_order(dtype))

    def values(self, codes: Array) -> Array:
        """In f32, as engines compute them."""
        values: Array = codes.astype(F32)
        values -= self.zero_point
        values *= F32.type(self.scale)
        return values

    @property
    def ends(self) -> list[float]:
        """The lowest and the highest value."""
        limits = np.iinfo(self.dtype)
        return list(self.values(np.array([limits.min, limits.max], self.dtype)).tolist())


@dataclass(frozen=True, eq=False)
class Quantised:
    """The tensor scale * (codes - zero_point). It is accepted wherever a tensor is read."""

    codes: Any
    scale: float
    zero_point: int = 0

    def coding(self, dtype: DType) -> Coding:
        try:
            scale, zero_point = (float(np.asarray(number).item()) for number in (self.scale, self.zero_point))
        except TypeError, ValueError:
            raise InputError("a quantised tensor has one scale and one zero point, and both are numbers") from None
        return Coding.checked(scale, zero_point, dtype)


class Decoded(Mapped):
    """A source of codes, as their values."""

    def __init__(self, codes: Source, coding: Coding) -> None:
        super().__init__(codes, F32, coding.values)
        self.coding = coding
