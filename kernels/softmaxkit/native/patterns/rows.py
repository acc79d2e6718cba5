"""Rows: vectors lie along a row, or along a few rows that interleave because the inner axis is thin."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from softmaxkit.jit import conversions
from softmaxkit.jit.axes import ramp_name
from softmaxkit.jit.builder import Type, Value, Variable, clamp, maximum, minimum, select
from softmaxkit.jit.target import LINE_BYTES
from softmaxkit.native.access import Access, Extent, prefetch
from softmaxkit.native.context import Block, Context, Turn
from softmaxkit.native.patch import PADDING, Accumulators, Patch, Rows
from softmaxkit.native.variant import STEPS


def patch_steps(interleaved: int, lanes: int) -> tuple[int, int]:
    """The steps of a narrow patch, the least that fills whole vectors, and of a wide one."""
    narrow = lanes // math.gcd(lanes, interleaved)
    vectors = narrow * interleaved // lanes
    return narrow, narrow * (STEPS if vectors == 1 else 2 if vectors <= 3 else 1)


def sweep(context: Context, turns: list[Turn]) -> None:
    """Do each turn. They share one loop as far as they can, so that reading, computing and writing overlap."""
    code, interleaved, rows = (
        context.code,
        context.variant.interleaved,
        reduce(maximum, (turn.unit.rows for turn in turns)),
    )
    even = not (_bounding_ramps(context) or context.variant.streams)  # all spans of a block have the same steps
    usual = reduce(minimum, (_ordinary_rows(context, turn) for turn in turns)) if even else code.value(0)
    if even:
        with code.loop(0, usual, interleaved) as row, context.blocks(turns) as block:
            _do_whole([Span(context, turn, block, row, code.value(1, Type("i1"))) for turn in turns])
    with code.loop(usual, rows, interleaved) as row, context.blocks(turns) as block:
        spans = [Span(context, turn, block, row, row < turn.unit.rows) for turn in turns]
        shared = code.value(0) if even else _do_together(spans)
        for span in spans:
            span.complete(shared)
    for turn in turns if context.variant.grouped else ():
        _fold_rows(context, turn)


def _unfolded(context: Context, turn: Turn, name: str, row: Value) -> Value:
    """Where a row's results wait, a whole vector of them, to be folded together with those of other rows."""
    return context.field(turn.unit, f"unfolded {name}", row * context.lanes)


def _fold_rows(context: Context, turn: Turn) -> None:
    reductions, type = context.reductions(turn), Type(context.element, context.lanes)
    with context.code.loop(0, turn.unit.rows if reductions else 0, context.lanes) as first:
        rows = (first + row for row in range(context.lanes))
        vectors = [{name: _unfolded(context, turn, name, row).load(type) for name in reductions} for row in rows]
        for name, totals in reductions.fold_each(vectors).items():
            context.field(turn.unit, name, first).store(totals)


def _ordinary_rows(context: Context, turn: Turn) -> Value:
    """All of the unit's, or 0 if any is unusual."""
    count, lanes = Variable(turn.unit.rows), context.lanes
    with context.code.loop(0, turn.unit.rows, lanes) as row:
        live = Extent(1, lanes, live_rows=turn.unit.rows - row).live_lanes()
        count.set(select(Rows(context, turn, row, lanes).are_ordinary(live), count.get(), 0))
    return count.get()


def _do_whole(spans: list[Span]) -> None:
    """Ordinary spans of one length."""
    code, first = spans[0].code, spans[0]
    with code.loop(0, first.stop, first.wide) as step:
        for span in spans:
            span.do_wide(step, ordinary=True)
    with code.loop(first.stop, first.length, first.narrow) as step:
        for span in spans:
            span.do_narrow(step, minimum(first.narrow, first.length - step), ordinary=True)
    for span in spans:
        span.record()


def _do_together(spans: list[Span]) -> Value:
    """Do the wide patches that all spans have, if their rows are ordinary. Returns how many steps that is."""
    ordinary = reduce(operator.and_, (span.values.are_ordinary() for span in spans))
    wide = select(ordinary, reduce(minimum, (span.stop - span.start for span in spans)), 0)
    with spans[0].code.loop(0, wide, spans[0].wide) as step:
        for span in spans:
            span.do_wide(span.start + step, ordinary=True)
    return wide


def _bounding_ramps(context: Context) -> tuple[str, ...]:
    """The ramps that keep one range of steps, so that loops can leave the rest out."""
    ramps = [walker for walker in context.variant.walkers if not walker.dtype and context.variant.interleaved == 1]
    return tuple(ramp.name for ramp in ramps if ramp.step in (1, -1) and ramp.name != PADDING)


class Span:
    """One turn's work on one block of one row. Wide patches cover [start, stop), within the kept [low, high)."""

    def __init__(self, context: Context, turn: Turn, block: Block, row: Value, exists: Value) -> None:
        self.context, self.code, self.turn, self.block, self.row = context, context.code, turn, block, row
        self.rows = context.variant.interleaved
        self.narrow, self.wide = patch_steps(self.rows, context.lanes)
        self.length = select(exists, block.length, 0)
        self.cursor = context.advance(turn.unit.cursor, block, row=select(exists, row, 0))
        self.stash = turn.unit.stash + block.number * context["stash_block"] + row * context["stash_row"]
        self.values = Rows(context, turn, row, self.rows)
        self.bounds = _bounding_ramps(context)
        self.low, self.high = self._kept_range()
        self.streams = context.variant.streams and context.is_last(turn)
        self.start = minimum(self._next_line(self.low), self.high) if self.streams else self.low
        self.stop = self.start + ((self.high - self.start) & -self.wide)
        self.accumulators = Accumulators(context, turn, self.narrow * self.rows)
        if self.streams:
            self._prefetch_edge()

    def do_wide(self, step: Value, ordinary: bool = False) -> None:
        extent = Extent(self.wide, self.rows)
        patch = self._patch(step, extent, self.bounds, ordinary=ordinary, prefetches=True, streams=self.streams)
        self.accumulators.add(patch.work())

    def do_narrow(self, step: Value, live: Value, ordinary: bool = False) -> None:
        extent = Extent(self.narrow, self.rows, live_steps=live)
        self.accumulators.add(self._patch(step, extent, self.bounds, ordinary=ordinary, prefetches=True).work())

    def complete(self, done: Value) -> None:
        """Do all that is left after the first `done` steps from `start`."""
        with self.code.loop(self.start + done, self.stop, self.wide) as step:
            self.do_wide(step)
        tail = maximum(self.stop, self.start + done)
        if self.context.is_last(self.turn):
            self._write_edges(tail)
            return
        with self.code.loop(tail, self.high, self.narrow) as step:
            self.do_narrow(step, minimum(self.narrow, self.high - step))
        self.record()

    def record(self) -> None:
        results = self.accumulators.results()
        if self.context.variant.grouped:
            for name, vector in results.items():
                _unfolded(self.context, self.turn, name, self.row).store(vector)
        elif results:
            self.context.record(self.turn, self.block, self.row, self.accumulators.reductions.fold(results, self.rows))

    def _patch(self, step: Value, extent: Extent, satisfied: tuple[str, ...] = (), **manner: bool) -> Patch:
        context = self.context
        cursor = {name: start + context.strides(name)[0] * step for name, start in self.cursor.items()}
        stash = self.stash + step * (self.rows * context.size)
        return Patch(self.values, cursor, extent, stash, satisfied=satisfied, **manner)

    def _kept_range(self) -> tuple[Value, Value]:
        low, high = self.code.value(0), self.length
        for name in self.bounds:
            room = self._limit(name) - self.cursor[name]
            if self.context.walkers[name].step == 1:
                high = clamp(room, 0, high)
            else:
                low = maximum(low, 1 - room)
        return minimum(low, high), high

    def _limit(self, ramp: str) -> Value:
        if ramp != ramp_name("lengths"):
            return self.code.value(0)
        dtype = self.context.walkers["lengths"].dtype
        access = Access(self.context, "lengths", self.cursor["lengths"], Extent(1, 1))
        return access.load(lambda raw: conversions.decode_length(raw, dtype, "i64")).lane(0)

    def _next_line(self, step: Value) -> Value:
        """The first step from `step` on whose result starts a cache line; none, if elements are misaligned."""
        size = self.context.walkers["out"].size
        gap = -(self.cursor["out"].view("i64") + step * size) & (LINE_BYTES - 1)
        return select((gap % size).equals(0), step + gap // size, self.length)

    def _prefetch_edge(self) -> None:
        """A line that two rows share gets ordinary stores, which would stall the streaming ones behind them."""
        end = self.cursor["out"] + self.length * self.context.walkers["out"].size
        end = end + select(self.context["out.ahead"] > self.context["out.lane"], self.context["out.ahead"], 0)
        prefetch(select((end.view("i64") % LINE_BYTES).equals(0), self.stash, end), writing=True)

    def _write_edges(self, tail: Value) -> None:
        """Write the steps before `start` and from `tail` on."""
        leads = self.streams or any(self.context.walkers[name].step == -1 for name in self.bounds)
        position = Variable(self.code.value(0) if leads else tail)
        with self.code.repeat() as require:
            step = select(position.get().equals(self.start), tail, position.get())
            require(step < self.length)
            end = select(step < self.start, self.start, self.length)
            aligned = self._next_line(step) if self.streams else step

            line = max(self.narrow, LINE_BYTES // self.context.walkers["out"].size)

            def write_narrow() -> None:
                live = minimum(self.narrow, select(aligned > step, minimum(aligned, end), end) - step)
                self._patch(step, Extent(self.narrow, self.rows, live_steps=live), prefetches=True).work()
                position.set(step + live)

            def stream_line() -> None:
                self._patch(step, Extent(line, self.rows), prefetches=True, streams=True).work()
                position.set(step + line)

            def write_dropped() -> None:
                stop = select(step < self.low, self.low, end)
                stop = step + ((stop - step) & -self.wide)
                with self.code.loop(step, stop, self.wide) as inner:
                    self._patch(inner, Extent(self.wide, self.rows), all_dropped=True, streams=self.streams).work()
                position.set(stop)

            write: Callable[[], None] = write_narrow
            if self.streams:
                write = partial(self.code.either, aligned.equals(step) & (step + line <= end), stream_line, write)
            if self.bounds:
                dropped = (step + self.wide <= self.low) | ((step >= self.high) & (step + self.wide <= end))
                write = partial(self.code.either, dropped & aligned.equals(step), write_dropped, write)
            write()
