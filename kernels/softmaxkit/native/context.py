"""What every part of one kernel's generator shares: the function, its frame, and the state of its rows.

A *run* is the innermost stretch of a row with one stride, and a *block* is a piece of a run. A *unit* is a
group of whole rows that one thread takes through every pass. A *patch* is some *steps* along some rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from softmaxkit.jit.builder import INDEX, POINTER, Function, Term, Type, Value, minimum, select
from softmaxkit.jit.conversions import ELEMENTS
from softmaxkit.jit.elementary import Elementary
from softmaxkit.jit.formula import FLOAT_FIELDS
from softmaxkit.jit.pool import CALL_FIELDS
from softmaxkit.jit.reductions import Named, Reductions
from softmaxkit.jit.target import Target
from softmaxkit.native import formulas
from softmaxkit.native.variant import FIELD_BYTES, STATE_BYTES, Variant

Cursor = dict[str, Value]  # where each walker stands


def vector_lanes(compute: str, target: Target) -> int:
    """At least 4, the size of the squares that patches are transposed in."""
    return max(4, 8 * target.vector_bytes // Type(ELEMENTS[compute]).bits)


class Unit(NamedTuple):
    cursor: Cursor
    rows: Value  # 0 while a pipeline fills or drains
    state: Value
    stash: Value


class Turn(NamedTuple):
    """One pass over one unit."""

    number: int
    unit: Unit


class Block(NamedTuple):
    number: Value
    length: Value
    offsets: dict[str, Term]


class Context:
    def __init__(self, variant: Variant, target: Target) -> None:
        self.variant, self.target = variant, target
        self.code = Function("kernel", POINTER, POINTER, POINTER, INDEX)
        self.frame, self.scratch = self.code.arguments[:2]
        self.passes = formulas.passes(variant.formula, variant.guesses)
        self.walkers = {walker.name: walker for walker in variant.walkers}
        self.element = ELEMENTS[variant.formula.compute]
        self.size = Type(self.element).bits // 8
        self.lanes = vector_lanes(variant.formula.compute, target)
        self.math = Elementary(self.element, variant.formula.precision, target)
        self.flushes = target.is_x86 and (variant.formula.takes_logits or variant.formula.operation.logarithmic)
        self.only_block: Value | None = None  # a stage works on one block at a time
        self._frame_fields = [*CALL_FIELDS, *self.walkers, *FLOAT_FIELDS, *variant.constant_fields()]
        self._loaded: dict[str, Value] = {}
        self._state_fields: dict[str, int] = {}

    def __getitem__(self, name: str) -> Value:
        """A number or address from the frame."""
        if name not in self._loaded:
            is_address = name == "shared" or (name in self.walkers and self.walkers[name].dtype != "")
            type = POINTER if is_address else Type("double") if name in FLOAT_FIELDS else INDEX
            with self.code.at(self.code.entry):
                value = (self.frame + 8 * self._frame_fields.index(name)).load(type)
                self._loaded[name] = value.cast(self.element) if type.is_float else value
        return self._loaded[name]

    def is_last(self, turn: Turn) -> bool:
        return turn.number == len(self.passes) - 1

    def first_pass_with(self, name: str) -> int:
        """The pass that brings an operand into the cache, or that first has a value for the stash."""
        formula = self.variant.formula
        summing = int(formula.takes_logits and not self.variant.guesses)  # the pass that takes the exponentials
        last = len(self.passes) - 1
        return {"term": summing, "dy": summing + formula.takes_logits, "add_to": last, "out": last}.get(name, 0)

    def reductions(self, turn: Turn) -> Reductions:
        return self.passes[turn.number].reductions

    def strides(self, name: str) -> tuple[Value, Value]:
        """A walker's strides along a row and across rows."""
        walker = self.walkers[name]
        step = self[f"{name}.step"] if walker.step is None else self.code.value(walker.step)
        return step, self[f"{name}.lane"] if walker.lane is None else self.code.value(walker.lane)

    def advance(self, cursor: Cursor, block: Block, step: Term = 0, row: Term = 0) -> Cursor:
        """From a unit's first entry to a step of a block, in one of its rows."""
        moved = {}
        for name, start in cursor.items():
            along, across = self.strides(name)
            moved[name] = start + (across * row + block.offsets.get(name, 0)) + along * step
        return moved

    def unravel(self, number: Value, kind: str, count: int) -> list[Value]:
        """`number` as an index on the frame's axes `kind`0, `kind`1, ..., of which the last is fastest."""
        index = []
        for axis in reversed(range(count)):
            index.append(number % self[f"{kind}{axis}"] if axis else number)
            number = number // self[f"{kind}{axis}"]
        return index[::-1]

    def offset(self, name: str, kind: str, index: list[Value]) -> Value:
        terms = (position * self[f"{name}.{kind}{axis}"] for axis, position in enumerate(index))
        return sum(terms, start=self.code.value(0))

    @contextmanager
    def blocks(self, turns: list[Turn]) -> Iterator[Block]:
        """A loop over a row's blocks, in the order of merging. Writing alone starts with those still cached."""
        backwards = all(map(self.is_last, turns))
        if self.only_block is not None:
            yield self._block(self.only_block)
        elif not self.variant.blocked:
            yield Block(self.code.value(0), self["run"], {})
        else:
            with self.code.loop(0, self["blocks"]) as number:
                yield self._block(self["blocks"] - 1 - number if backwards else number)

    def _block(self, number: Value) -> Block:
        segment = self.unravel(number // self["blocks_per_run"], "segment", self.variant.segment_axes)
        start = (number % self["blocks_per_run"] if segment else number) * self["block"]
        offsets: dict[str, Term] = {
            name: start * self.strides(name)[0] + self.offset(name, "segment", segment) for name in self.walkers
        }
        return Block(number, minimum(self["block"], self["run"] - start), offsets)

    def field(self, unit: Unit, name: str, row: Term) -> Value:
        """The address of a row's value in the unit's state."""
        offset = FIELD_BYTES * self._state_fields.setdefault(name, len(self._state_fields))
        assert offset < STATE_BYTES
        return unit.state + (self.code.value(row) * self.size + offset)

    def record(self, turn: Turn, block: Block, row: Term, partials: Named) -> None:
        """Merge a block's results for some rows into their totals."""
        if self.variant.blocked and not self.variant.staged:
            reductions, type, first = self.reductions(turn), next(iter(partials.values())).type, block.number.equals(0)
            starts = reductions.merged_start().items()
            totals = {name: select(first, start, self.field(turn.unit, name, row).load(type)) for name, start in starts}
            partials = reductions.merge(totals, partials)
        for name, value in partials.items():
            self.field(turn.unit, name, row).store(value)
