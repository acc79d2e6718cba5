"""Runs a sweep's expression in NumPy: nothing to compile, so it suits small tensors."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.jit.expressions import PER_ENTRY, Entries, Expression, Numbers, Signature

EXPONENT_BITS = 0x7FF << 52
Lookup = Callable[[str], Any]


class _Arrays(Entries[Any]):
    def __init__(self, form: Hashable, entries: Lookup, rows: Lookup, numbers: Lookup) -> None:
        super().__init__(form)
        self._entries, self._rows, self._numbers = entries, rows, numbers

    def entry(self, name: str) -> Numbers:
        return self._entries(name)

    def difference(self, first: str, second: str) -> Numbers:
        return self._entries(first) - self._entries(second)

    def row(self, name: str) -> Numbers:
        return self._rows(name)

    def number(self, name: str) -> Numbers:
        return np.float64(self._numbers(name))

    def where(self, condition: Numbers, if_true: Numbers, if_false: Numbers) -> Numbers:
        return np.where(condition, if_true, if_false)

    def equal(self, first: Numbers, second: Numbers) -> Numbers:
        return np.equal(first, second)

    def exp(self, value: Numbers) -> Numbers:
        return np.exp(value)

    def tanh(self, value: Numbers) -> Numbers:
        return np.tanh(value)

    def log1p(self, value: Numbers) -> Numbers:
        return np.log1p(value)

    def binade(self, value: Numbers) -> Numbers:
        return (np.asarray(value).view(np.int64) & EXPONENT_BITS).view(np.float64)


def evaluate(
    expression: Expression,
    form: Hashable,
    shape: tuple[int, int, int],
    entries: Mapping[str, Array],
    rows: Mapping[str, Array],
    numbers: Mapping[str, float],
) -> dict[str, Array]:
    """The terms of a tile of `shape`, whose middle axis runs along the rows. Row values are flat, in and out."""
    outer, _, inner = shape
    results = {}
    with np.errstate(all="ignore"):
        wide = {name: values.astype(np.float64, copy=False) for name, values in entries.items()}
        at = _Arrays(form, wide.__getitem__, lambda name: rows[name].reshape(outer, 1, inner), numbers.__getitem__)
        for name, (kind, value) in expression(at).items():
            full = value if np.shape(value) == shape else np.broadcast_to(value, shape)
            if kind in PER_ENTRY:
                results[name] = full.astype(PER_ENTRY[kind])
            elif kind == "most":
                results[name] = np.fmax.reduce(full, 1, initial=-np.inf).ravel()
            else:
                results[name] = np.add.reduce(full, 1).ravel()
    return results


@cache
def signature_of(expression: Expression, form: Hashable) -> Signature:
    """Found by a trial run."""
    asked: list[dict[str, Array]] = [{}, {}, {}]

    def recording(names: dict[str, Array]) -> Lookup:
        return lambda name: names.setdefault(name, np.ones(1))

    with np.errstate(all="ignore"):
        terms = expression(_Arrays(form, *map(recording, asked)))
    entries, rows, numbers = map(tuple, asked)
    return Signature(entries, rows, numbers, tuple((name, term.kind) for name, term in terms.items()))
