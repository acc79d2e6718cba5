"""Rows: vectors lie along a row, or along a few rows that interleave because the inner axis is thin."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from softmaxkit.jit import conversions
from softmaxkit.jit.axes import ramp_name
from softmaxkit.jit.builder import Value, Variable, clamp, maximum, minimum, select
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
    code, rows = context.code, reduce(maximum, (turn.unit.rows for turn in turns))
    with code.loop(0, rows, context.variant.interleaved) as row, context.blocks() as block:
        spans = [Span(context, turn, block, row) for turn in turns]
        shared = _do_together(spans) if len(spans) > 1 else code.value(0)
        for span in spans:
            span.complete(shared)


def _do_together(spans: list["Span"]) -> Value:
    """Do the steps that all spans have, if their rows are ordinary. Returns how many that is."""
    code, first = spans[0].code, spans[0]
    ordinary = reduce(operator.and_, (span.values.are_ordinary() for span in spans))
    wide = select(ordinary, reduce(minimum, (span.stop - span.start for span in spans)), 0)
    with code.loop(0, wide, first.wide) as step:
        for span in spans:
            span.do_wide(span.start + step, ordinary=True)
    if first.bounds or first.context.variant.streams:
        return wide
    whole = select(ordinary, reduce(minimum, (span.length for span in spans)), 0)
    with code.loop(wide, whole, first.narrow) as step:
        live = minimum(first.narrow, whole - step)
        for span in spans:
            span.do_narrow(step, live, ordinary=True)
    return whole


class Span:
    """One turn's work on one block of one row. Wide patches cover [start, stop), within the kept [low, high)."""

    def __init__(self, context: Context, turn: Turn, block: Block, row: Value) -> None:
        self.context, self.code, self.turn, self.block, self.row = context, context.code, turn, block, row
        self.rows = context.variant.interleaved
        self.narrow, self.wide = patch_steps(self.rows, context.lanes)
        exists = row < turn.unit.rows
        self.length = select(exists, block.length, 0)
        self.cursor = context.advance(turn.unit.cursor, block, row=select(exists, row, 0))
        self.stash = turn.unit.stash + block.number * context["stash_block"] + row * context["stash_row"]
        self.values = Rows(context, turn, row, self.rows)
        self.bounds = self._bounding_ramps()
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
        results = self.accumulators.reductions.fold(self.accumulators.results(), self.rows)
        self.context.record(self.turn, self.block, self.row, results)

    def _patch(self, step: Value, extent: Extent, satisfied: tuple[str, ...] = (), **manner: bool) -> Patch:
        context = self.context
        cursor = {name: start + context.strides(name)[0] * step for name, start in self.cursor.items()}
        stash = self.stash + step * (self.rows * context.size)
        return Patch(self.values, cursor, extent, stash, satisfied=satisfied, **manner)

    def _bounding_ramps(self) -> tuple[str, ...]:
        """The ramps that keep one range of steps, so that loops can leave the rest out."""
        ramps = [walker for walker in self.context.variant.walkers if not walker.dtype and self.rows == 1]
        return tuple(ramp.name for ramp in ramps if ramp.step in (1, -1) and ramp.name != PADDING)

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
