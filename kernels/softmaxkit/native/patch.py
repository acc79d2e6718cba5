"""A patch of entries, as the formulas see it."""

import operator
from collections.abc import Callable
from functools import cached_property, reduce

from softmaxkit.jit import conversions
from softmaxkit.jit.axes import ramp_name
from softmaxkit.jit.builder import Term, Type, Value, Variable, select
from softmaxkit.jit.reductions import Named
from softmaxkit.native.access import Access, Extent
from softmaxkit.native.context import Context, Cursor, Turn
from softmaxkit.native.formulas import STASH_LAYERS, UNUSUAL

PADDING = ramp_name("padding")


class Rows:
    """The values of a few rows. Each is loaded once, at the place where this is made, ahead of any loop."""

    def __init__(self, context: Context, turn: Turn, first: Term, count: int) -> None:
        self.context, self.turn, self.first, self.count = context, turn, first, count
        self._place, self._values = context.code.here(), dict[tuple[str, int], Variable]()

    def spread(self, name: str, steps: int) -> Value:
        if (name, steps) not in self._values:
            with self.context.code.at(self._place):
                address = self.context.field(self.turn.unit, name, self.first)
                value = address.load(Type(self.context.element, self.count))
                self._values[name, steps] = Variable(Extent(steps, self.count).spread(value, Extent(1, self.count)))
        return self._values[name, steps].get()

    def are_ordinary(self, live: Value | None = None) -> Value:
        if not (self.turn.number or self.context.variant.guesses):
            return self.context.code.value(1, Type("i1"))
        unusual = self.spread(UNUSUAL, 1).differs(0.0)
        return ~(unusual if live is None else unusual & live).any()


class Patch:
    def __init__(
        self,
        rows: Rows,
        cursor: Cursor,
        extent: Extent,
        stash: Value,
        *,
        ordinary: bool = False,  # no row is unusual
        satisfied: tuple[str, ...] = (),  # ramps that are known to keep the whole patch
        all_dropped: bool = False,
        prefetches: bool = False,
        streams: bool = False,
    ) -> None:
        self.context = context = rows.context
        self.rows, self.turn, self.cursor, self.extent, self.stash = rows, rows.turn, cursor, extent, stash
        self.ordinary, self.satisfied, self.all_dropped = ordinary, satisfied, all_dropped
        self.prefetches, self.streams = prefetches and context.variant.prefetches, streams
        self.formula, self.math, self.flushes = context.variant.formula, context.math, context.flushes
        self._type = Type(context.element, extent.lanes)
        self._index = "i64" if context.variant.wide_ramps else "i32"
        self._values: Named = {}

    def number(self, name: str) -> Value:
        return self.context[name]

    def constant(self, number: float) -> Value:
        return self.context.code.value(number, self._type)

    def row(self, name: str) -> Value:
        """For each entry, its row's value of that name."""
        return self.rows.spread(name, self.extent.steps)

    def load(self, name: str) -> Value:
        dtype, context = self.context.walkers[name].dtype, self.context
        return self._read(name, lambda raw: conversions.decode(raw, dtype, context.element, context.target))

    def remember(self, name: str, compute: Callable[[], Value]) -> Value:
        """A value that later passes take from the stash, if there is room for it, or else compute again."""

        def recall() -> Value:
            context = self.context
            if name not in context.variant.stashed:
                return compute()
            address = self.stash + STASH_LAYERS[name] * context["stash_layer"]
            if self.turn.number > context.first_pass_with(name):
                return address.load(self._type)
            address.store(value := compute())
            return value

        return self._once(f"remembered {name}", recall)

    def where_kept(self, value: Value, otherwise: float) -> Value:
        return value if self._kept is None else select(self._kept, value, otherwise)

    def outside_padding(self, value: Value) -> Value:
        return select(self._keeps(PADDING), value, 0.0) if PADDING in self.cursor else value

    def work(self) -> Named:
        """Do the pass here. Returns what its reductions take in."""
        terms = self._terms()
        if self.context.is_last(self.turn):
            self.write(terms.pop("out"))
        if self.extent.live_steps is None:
            return terms
        live, reductions = self.extent.live_lanes(), self.context.reductions(self.turn)
        return {name: select(live, term, reductions[name].identity) for name, term in terms.items()}

    def result(self) -> Value:
        """Do the last pass here, and return the encoded result instead of storing it."""
        return self._encode(self._terms()["out"])

    def _terms(self) -> Named:
        terms_of = self.context.passes[self.turn.number].terms
        return terms_of(self) if terms_of else {}

    @cached_property
    def _kept(self) -> Value | None:
        walkers = self.context.walkers
        tests = [self._keeps(name) for name in walkers if not walkers[name].dtype and name not in self.satisfied]
        if "mask" in walkers:
            tests.append(self._read("mask", lambda raw: raw.cast(f"i{self._type.bits}", signed=False)).differs(0))
        return reduce(operator.and_, tests) if tests else None

    def _keeps(self, ramp: str) -> Value:
        code, lanes, rows = self.context.code, range(self.extent.lanes), self.extent.rows
        along, across = (stride.cast(self._index) for stride in self.context.strides(ramp))
        climb = code.vector([lane // rows for lane in lanes], self._index) * along
        climb = climb + code.vector([lane % rows for lane in lanes], self._index) * across
        limit: Term = 0
        if ramp == ramp_name("lengths"):
            dtype = self.context.walkers["lengths"].dtype
            limit = self._read("lengths", lambda raw: conversions.decode_length(raw, dtype, self._index))
        return climb < limit - self.cursor[ramp].cast(self._index)

    def _once(self, name: str, compute: Callable[[], Value]) -> Value:
        if name not in self._values:
            self._values[name] = compute()
        return self._values[name]

    def _read(self, name: str, decode: Callable[[Value], Value]) -> Value:
        def read() -> Value:
            access = Access(self.context, name, self.cursor[name], self.extent)
            if self.prefetches and self._is_first_with(name):
                access.prefetch(writing=False)
            return access.load(decode)

        return self._once(name, read)

    def _is_first_with(self, name: str) -> bool:
        return self.context.first_pass_with(name) == self.turn.number

    def write(self, value: Value) -> None:
        access = Access(self.context, "out", self.cursor["out"], self.extent)
        if self.prefetches and not self.context.variant.streams and self._is_first_with("out"):
            access.prefetch(writing=True)
        access.store(self._encode(value), self.streams)

    def _encode(self, value: Value) -> Value:
        walkers = self.context.walkers
        plain_nans = not any(walker.dtype in ("f16", "f32", "f64") for walker in walkers.values())
        return conversions.encode(value, walkers["out"].dtype, self.context.target, plain_nans)


class Accumulators:
    """A pass's reductions over one block, held in registers."""

    def __init__(self, context: Context, turn: Turn, lanes: int) -> None:
        self.reductions, type = context.reductions(turn), Type(context.element, lanes)
        self.state = {
            name: Variable(context.code.value(start, type)) for name, start in self.reductions.start().items()
        }

    def add(self, terms: Named) -> None:
        for name, value in self.reductions.add(self._values(), terms).items() if terms else ():
            self.state[name].set(value)

    def results(self) -> Named:
        """One for each lane."""
        return self.reductions.results(self._values())

    def _values(self) -> Named:
        return {name: variable.get() for name, variable in self.state.items()}
