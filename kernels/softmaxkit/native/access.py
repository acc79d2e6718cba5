"""Loads and stores of a patch, whatever the strides. No byte outside the tensor is ever touched.

A patch is one vector of `steps` x `rows` lanes, with rows fastest.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from softmaxkit.jit.builder import VOID, Type, Value, Variable, clamp, concatenate, intrinsic, select
from softmaxkit.jit.shuffles import transpose_squares
from softmaxkit.jit.target import LINE_BYTES
from softmaxkit.native.context import Context
from softmaxkit.native.variant import STEPS


class Extent(NamedTuple):
    """A patch's size and, at the end of a row or a unit, how much of it exists."""

    steps: int
    rows: int
    live_steps: Value | None = None
    live_rows: Value | None = None

    @property
    def lanes(self) -> int:
        return self.steps * self.rows

    @property
    def whole(self) -> bool:
        return self.live_steps is None and self.live_rows is None

    def live_lanes(self) -> Value:
        """Which lanes exist, in a patch that isn't whole."""
        live = self.live_steps or self.live_rows
        assert live is not None
        numbers = [lane // self.rows if self.live_steps else lane % self.rows for lane in range(self.lanes)]
        return live.code.vector(numbers, "i32") < live.cast("i32")

    def spread(self, value: Value, stored: Extent) -> Value:
        """A value with one step or one row, repeated to fill this extent."""
        pairs = ((step, row) for step in range(self.steps) for row in range(self.rows))
        return value.shuffle([step % stored.steps * stored.rows + row % stored.rows for step, row in pairs])


class Access:
    """One operand's part of a patch."""

    def __init__(self, context: Context, name: str, address: Value, extent: Extent) -> None:
        self.context, self.code, self.address, self.extent = context, context.code, address, extent
        self.walker = walker = context.walkers[name]
        self.element = f"i{8 * walker.size}"
        self.step_stride, self.row_stride = context.strides(name)
        steps, live_steps = (1, None) if walker.step == 0 else (extent.steps, extent.live_steps)
        rows, live_rows = (1, None) if walker.lane == 0 else (extent.rows, extent.live_rows)
        self.stored = Extent(steps, rows, live_steps, live_rows)  # a broadcast axis is read once
        # How many lanes are neighbours in memory too.
        self.piece = rows if rows == 1 or walker.lane == walker.size else 1
        if self.piece == rows and walker.step == rows * walker.size:
            self.piece *= steps
        self.transposes = self.piece == 1 and walker.step == walker.size and steps <= STEPS and rows % 4 == 0
        self.is_unmasked = self.stored.whole or (self.transposes and live_steps is None)

    def load(self, decode: Callable[[Value], Value]) -> Value:
        if self.is_unmasked:
            raw = self._load_whole()
        elif self._masks_natively():
            raw = concatenate([self._load_masked(*piece) for piece in self._masked_pieces()])
        else:
            result = Variable(self.code.value(0, Type(self.element, self.stored.lanes)))
            self.code.either(
                self._is_whole(),
                lambda: result.set(self._load_whole()),
                lambda: result.set(self._load_one_by_one()),
            )
            raw = result.get()
        # Decoded after any transposing: LLVM 22 miscompiles an f16 conversion with unused lanes in its middle.
        return self.extent.spread(decode(self._swap(raw)), self.stored)

    def store(self, encoded: Value, streams: bool) -> None:
        """`streams` bypasses the cache, and needs every piece aligned to its size or to a line."""
        raw = self._swap(encoded)
        if self.is_unmasked:
            self._store_whole(raw, streams)
        else:
            held = Variable(raw)
            self.code.either(
                self._is_whole(), lambda: self._store_whole(held.get(), False), lambda: self._store_part(held.get())
            )

    def prefetch(self, writing: bool) -> None:
        """Ask for the lines that this walker will reach soon."""
        if self.piece > 1:
            for _, address in self._pieces():
                for line in range(0, self.piece * self.walker.size, LINE_BYTES):
                    prefetch(address + self.context[f"{self.walker.name}.ahead"] + line, writing)

    def _swap(self, raw: Value) -> Value:
        return intrinsic("bswap", raw) if self.walker.swapped else raw

    def _at(self, step: Value | int, row: Value | int) -> Value:
        return self.address + self.step_stride * step + self.row_stride * row

    def _row_or(self, row: int, substitute: Value) -> Value:
        """Where a row starts, if it exists."""
        live = self.stored.live_rows
        return self._at(0, row) if live is None else select(live > row, self._at(0, row), substitute)

    def _pieces(self) -> Iterator[tuple[int, Value]]:
        for lane in range(0, self.stored.lanes, self.piece):
            yield lane, self._at(*divmod(lane, self.stored.rows))

    def _load_whole(self) -> Value:
        steps, rows = self.stored[:2]
        if self.transposes:
            starts = (self._row_or(row, self.address) for row in range(rows))
            loaded = [start.load(Type(self.element, steps)).part(0, 4) for start in starts]
            return concatenate(transpose_squares([concatenate(loaded[first::4]) for first in range(4)])[:steps])
        type = Type(self.element, self.piece if self.piece > 1 else 0)
        return concatenate([address.load(type) for _, address in self._pieces()])

    def _store_whole(self, raw: Value, streams: bool) -> None:
        steps, rows = self.stored[:2]
        if self.transposes:
            squares = transpose_squares([raw.part(step * rows, rows) for step in range(4)])
            spare = self.code.allocate(Type(self.element, 4))
            for row in range(rows):
                self._row_or(row, spare).store(squares[row % 4].part(row // 4 * 4, steps))
            return
        for lane, address in self._pieces():
            piece = raw.part(lane, self.piece) if self.piece > 1 else raw.lane(lane)
            address.stream(piece) if streams else address.store(piece)

    def _is_whole(self) -> Value:
        steps, rows, live_steps, live_rows = self.stored
        return live_steps.equals(steps) if live_steps else self.code.value(live_rows or 0).equals(rows)

    def _masks_natively(self) -> bool:
        return self.piece > 1 and self.walker.size >= self.context.target.smallest_masked

    def _masked_pieces(self) -> Iterator[tuple[Value, Value]]:
        live = self.stored.live_lanes()
        return ((address, live.part(lane, self.piece)) for lane, address in self._pieces())

    def _load_masked(self, address: Value, live: Value) -> Value:
        type = Type(self.element, self.piece)
        return self.code.call(type, f"llvm.masked.load.{type.suffix}.p0", address, live, self.code.value(0, type))

    def _load_one_by_one(self) -> Value:
        type = Type(self.element, self.stored.lanes)
        buffer = self.code.allocate(type)
        buffer.store(self.code.value(0, type))
        self._for_live_lanes(buffer, lambda lane, entry: lane.store(entry.load(Type(self.element))))
        return buffer.load(type)

    def _store_part(self, raw: Value) -> None:
        if self._masks_natively() and self.context.variant.streams and self.stored.live_steps:
            self._store_within_line(raw, self.stored.live_steps)
            return
        if self._masks_natively():
            for number, (address, live) in enumerate(self._masked_pieces()):
                piece = raw.part(number * self.piece, self.piece)
                _store_masked(piece, address, live)
            return
        buffer = self.code.allocate(raw.type)
        buffer.store(raw)
        self._for_live_lanes(buffer, lambda lane, entry: entry.store(lane.load(Type(self.element))))

    def _store_within_line(self, raw: Value, live: Value) -> None:
        """Even its masked lanes would pull the next line, which is being streamed, into the cache."""
        size, lanes = self.walker.size, raw.lanes
        beyond = self.address.view("i64") % LINE_BYTES + (lanes * size - LINE_BYTES)
        shift = clamp(beyond, 0, (lanes - live) * size) // size
        buffer = self.code.allocate(Type(self.element, 2 * lanes)) + lanes * size
        buffer.store(raw)
        steps = self.code.vector(range(lanes), "i32") - shift.cast("i32")
        back = shift * -size
        _store_masked((buffer + back).load(raw.type), self.address + back, (steps >= 0) & (steps < live.cast("i32")))

    def _for_live_lanes(self, buffer: Value, move: Callable[[Value, Value], None]) -> None:
        steps, rows, live_steps, live_rows = self.stored
        with self.code.loop(0, live_steps or steps) as step, self.code.loop(0, live_rows or rows) as row:
            move(buffer + (step * rows + row) * self.walker.size, self._at(step, row))


def _store_masked(piece: Value, address: Value, live: Value) -> None:
    address.code.call(VOID, f"llvm.masked.store.{piece.type.suffix}.p0", piece, address, live)


def prefetch(address: Value, writing: bool) -> None:
    """A hint only: it can't fault, wherever it points."""
    settings = (address.code.value(number, Type("i32")) for number in (writing, 3, 1))
    address.code.call(VOID, "llvm.prefetch.p0", address, *settings)
