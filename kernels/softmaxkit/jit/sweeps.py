"""Runs a sweep's expression as generated vector code. Tiles are compact [outer, along the row, inner] arrays."""

import ctypes
import math
import struct
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from softmaxkit import dtypes
from softmaxkit.addresses import address_of
from softmaxkit.dtypes import Array, DType
from softmaxkit.jit import compiler, target
from softmaxkit.jit.builder import INDEX, POINTER, Function, Type, Value, Variable, maximum, minimum, select
from softmaxkit.jit.conversions import decode
from softmaxkit.jit.elementary import Elementary
from softmaxkit.jit.expressions import PER_ENTRY, Entries, Expression, Numbers, Room, Signature, fresh_room

BAND = 16  # entries of each row that are taken before moving across, so that totals stay in registers
IDENTITIES = {"sum": 0.0, "fine sum": 0.0, "most": -math.inf}
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class Sweep(NamedTuple):
    expression: Expression
    form: Hashable
    signature: Signature
    stored: tuple[DType, ...]  # of each operand in `signature.entries`
    across: bool  # a vector holds one entry each of several rows
    narrow: bool


def evaluate(
    expression: Expression,
    form: Hashable,
    signature: Signature,
    shape: tuple[int, int, int],
    entries: Mapping[str, Array],
    rows: Mapping[str, Array],
    numbers: Mapping[str, float],
    narrow: bool = False,
    room: Room = fresh_room,
) -> dict[str, Array]:
    """As the interpreter's. The innermost axis that is longer than 1 must hold a whole vector."""
    outer, _, inner = shape
    terms = {
        name: room(name, shape, PER_ENTRY[kind]) if kind in PER_ENTRY else np.empty(outer * inner)
        for name, kind in signature.terms
    }
    for name, kind in signature.terms if inner > 1 else ():
        if kind in IDENTITIES:
            terms[name].fill(IDENTITIES[kind])
    operands = [entries[name] for name in signature.entries]
    arrays = [*operands, *(np.ascontiguousarray(rows[name], np.float64) for name in signature.rows), *terms.values()]
    fields = (*shape, *(address_of(array) for array in arrays), *(numbers[name] for name in signature.numbers))
    sweep = Sweep(expression, form, signature, tuple(array.dtype for array in operands), inner > 1, narrow)
    _load(sweep, target.current())(struct.pack(f"{3 + len(arrays)}q{len(signature.numbers)}d", *fields))
    return terms


@cache
def _load(sweep: Sweep, cpu: target.Target) -> Callable[[bytes], None]:
    """The code itself is the key on disk, since an expression may come from anywhere."""
    function = _Generator(sweep, cpu).generate()
    return _Kernel(compiler.load(lambda text, cpu: function, str(function)))


class _Generator(Entries[Any]):
    def __init__(self, sweep: Sweep, cpu: target.Target) -> None:
        super().__init__(sweep.form)
        self.sweep, self.cpu, signature = sweep, cpu, sweep.signature
        self.code = Function("sweep", POINTER)
        self.element = "float" if sweep.narrow else "double"
        self.lanes = cpu.vector_bytes * 8 // Type(self.element).bits
        self.wide = Type("double", self.lanes)
        self.elementary = Elementary(self.element, "f32" if sweep.narrow else "f64", cpu)
        self.kinds = dict(signature.terms)
        self.reduced = [name for name, kind in signature.terms if kind not in PER_ENTRY]
        self._offset = 0
        self.outer, self.along, self.inner = (self._field(INDEX) for _ in range(3))
        self.entries, self.rows, self.terms = (
            {name: self._field(POINTER) for name in names} for names in (signature.entries, signature.rows, self.kinds)
        )
        self.numbers = {name: self._spread(self._field(Type("double"))) for name in signature.numbers}
        self._entries: dict[str, Value] = {}
        self._rows: dict[str, Value] = {}

    def generate(self) -> Function:
        with self.code.loop(0, self.outer) as plane:
            (self._across if self.sweep.across else self._along)(plane)
        return self.code

    def _along(self, row: Value) -> None:
        self._rows = {name: self._spread((at + row * 8).load(Type("double"))) for name, at in self.rows.items()}
        totals = self._fresh_totals()
        whole = self.along - self.along % self.lanes
        with self.code.loop(0, whole, self.lanes) as position:
            self._step(row * self.along + position, totals)
        with self.code.when(whole < self.along):
            start = self.along - self.lanes
            self._step(row * self.along + start, totals, self._lanes_from(whole - start))
        for name, total in totals.items():
            value = total.get().cast("double")
            while (half := value.lanes // 2) > 0:
                value = self._combine(name, value.part(0, half), value.part(half, half))
            (self.terms[name] + row * 8).store(value)

    def _across(self, plane: Value) -> None:
        with self.code.loop(0, self.along, BAND) as band, self.code.loop(0, self.inner, self.lanes) as column:
            start = minimum(column, self.inner - self.lanes)
            offset = (plane * self.inner + start) * 8
            self._rows = {name: (at + offset).load(self.wide).cast(self.element) for name, at in self.rows.items()}
            totals = self._fresh_totals()
            with self.code.loop(band, minimum(band + BAND, self.along)) as position:
                self._step((plane * self.along + position) * self.inner + start, totals)
            fresh = self._lanes_from(column - start)
            for name, total in totals.items():
                before = (self.terms[name] + offset).load(self.wide)
                after = self._combine(name, total.get().cast("double"), before)
                (self.terms[name] + offset).store(select(fresh, after, before))

    def _fresh_totals(self) -> dict[str, Variable]:
        return {
            name: Variable(self._as_kept(name, self._vector(IDENTITIES[self.kinds[name]]))) for name in self.reduced
        }

    def _as_kept(self, name: str, value: Value) -> Value:
        return value.cast("double") if self.kinds[name] == "fine sum" else value

    def _step(self, place: Value, totals: Mapping[str, Variable], fresh: Value | None = None) -> None:
        """One vector. The last overlaps the one before, and only its `fresh` lanes count."""
        for (name, address), dtype in zip(self.entries.items(), self.sweep.stored, strict=True):
            raw = (address + place * dtype.itemsize).load(Type(f"i{8 * dtype.itemsize}", self.lanes))
            element = "double" if dtype == dtypes.F64 else self.element
            self._entries[name] = decode(raw, dtypes.name_of(dtype).replace("bool", "u8"), element, self.cpu)
        for name, (kind, term) in self.sweep.expression(self).items():
            value = self._vector(term)
            if kind in PER_ENTRY:
                size = PER_ENTRY[kind].itemsize
                (self.terms[name] + place * size).store(value.cast("float" if size == 4 else "double"))
            else:
                counted = value if fresh is None else select(fresh, value, IDENTITIES[kind])
                totals[name].set(self._combine(name, self._as_kept(name, counted), totals[name].get()))

    def _combine(self, name: str, value: Value, total: Value) -> Value:
        return maximum(value, total) if self.kinds[name] == "most" else value + total

    def _lanes_from(self, first: Value) -> Value:
        return self.code.vector(range(self.lanes), "i64") >= first

    def _field(self, type: Type) -> Value:
        self._offset += 8
        return (self.code.arguments[0] + (self._offset - 8)).load(type)

    def _vector(self, term: Numbers) -> Value:
        return self.code.value(term, Type(self.element, self.lanes))

    def _spread(self, number: Value) -> Value:
        return number.cast(self.element).splat(self.lanes)

    def entry(self, name: str) -> Value:
        return self._entries[name].cast(self.element)

    def difference(self, first: str, second: str) -> Value:
        pair = self._entries[first], self._entries[second]
        element = max(pair, key=lambda value: value.type.bits).type.element
        return (pair[0].cast(element) - pair[1].cast(element)).cast(self.element)

    def row(self, name: str) -> Value:
        return self._rows[name]

    def number(self, name: str) -> Value:
        return self.numbers[name]

    def where(self, condition: Numbers, if_true: Numbers, if_false: Numbers) -> Value:
        return select(condition, self._vector(if_true), self._vector(if_false))

    def equal(self, first: Numbers, second: Numbers) -> Value:
        return self._vector(first).equals(second)

    def exp(self, value: Numbers) -> Value:
        return self.elementary.bounded_exp(value, 0) * (1 / self.elementary.polynomial[0])

    def tanh(self, value: Numbers) -> Value:
        return self.elementary.tanh(value)

    def log1p(self, value: Numbers) -> Value:
        return self.elementary.log1p(value)

    def binade(self, value: Numbers) -> Value:
        return (self._vector(value).bits() & self._vector(math.inf).bits()).view(self.element)
