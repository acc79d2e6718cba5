"""The language of sweeps. An expression gives terms for each entry of a tile, and is written once for two engines:

generated code (`sweeps`) and NumPy (`interpreter`). Every number is an f64, or in a *narrow* sweep an f32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from softmaxkit.dtypes import F32, F64, Array, DType

PER_ENTRY: dict[str, DType] = {"each": F32, "wide": F64}  # kinds of term that are kept for every entry
Numbers = Any  # an array or a generated vector, with arithmetic, abs, ordering, & | and ~; or a Python float


Room = Callable[[str, tuple[int, ...], DType], Array]  # gives the memory for a term that is kept for every entry


def fresh_room(name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    return np.empty(shape, dtype)


class Term(NamedTuple):
    """A row's sum, one that is f64 in a narrow sweep too, the row's maximum without NaN, or one of PER_ENTRY."""

    kind: Literal["sum", "fine sum", "most", "each", "wide"]
    value: Numbers


class Entries[Form](ABC):
    """What an expression sees. `form` is a hashable value that may choose between branches."""

    def __init__(self, form: Form) -> None:
        self.form = form

    @abstractmethod
    def entry(self, name: str) -> Numbers:
        """An operand with a value for each entry."""

    @abstractmethod
    def difference(self, first: str, second: str) -> Numbers:
        """Of two operands with a value for each entry, before a narrow sweep rounds them."""

    @abstractmethod
    def row(self, name: str) -> Numbers:
        """An operand with a value for each row."""

    @abstractmethod
    def number(self, name: str) -> Numbers: ...

    @abstractmethod
    def where(self, condition: Numbers, if_true: Numbers, if_false: Numbers) -> Numbers: ...

    @abstractmethod
    def equal(self, first: Numbers, second: Numbers) -> Numbers: ...

    @abstractmethod
    def exp(self, value: Numbers) -> Numbers: ...

    @abstractmethod
    def tanh(self, value: Numbers) -> Numbers: ...

    @abstractmethod
    def log1p(self, value: Numbers) -> Numbers:
        """For finite values of at least 0."""

    @abstractmethod
    def binade(self, value: Numbers) -> Numbers:
        """The power of two at or below the value's size."""

    def flag(self, name: str) -> Numbers:
        """A boolean operand with a value for each entry."""
        return self.entry(name) > 0.0

    def larger(self, first: Numbers, second: Numbers) -> Numbers:
        """`second` if either is NaN."""
        return self.where(first > second, first, second)

    def smaller(self, first: Numbers, second: Numbers) -> Numbers:
        """`second` if either is NaN."""
        return self.where(first < second, first, second)

    def is_nan(self, value: Numbers) -> Numbers:
        return ~self.equal(value, value)

    def count(self, condition: Numbers) -> Term:
        return Term("sum", self.where(condition, 1.0, 0.0))


Expression = Callable[[Entries[Any]], dict[str, Term]]


class Signature(NamedTuple):
    """What an expression reads and gives in one form."""

    entries: tuple[str, ...]
    rows: tuple[str, ...]
    numbers: tuple[str, ...]
    terms: tuple[tuple[str, str], ...]  # name and kind
