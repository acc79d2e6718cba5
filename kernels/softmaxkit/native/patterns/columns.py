"""Columns: rows lie across the vectors, and a strip of them is walked in memory order. Nothing is transposed."""

from functools import reduce

from softmaxkit.jit.builder import Type, Value, Variable, concatenate, minimum, select
from softmaxkit.jit.reductions import Named
from softmaxkit.jit.target import LINE_BYTES
from softmaxkit.native.access import Access, Extent
from softmaxkit.native.context import Block, Context, Turn
from softmaxkit.native.patch import Patch, Rows
from softmaxkit.native.variant import STEPS


def sweep(context: Context, turns: list[Turn]) -> None:
    code, type = context.code, Type(context.element, context.lanes)
    shared = reduce(minimum, [_usual_rows(context, turn) for turn in turns])
    with context.blocks(turns) as block:
        for turn in turns:
            with code.loop(0, turn.unit.rows, context.lanes) as row:
                for name, start in context.reductions(turn).start().items():
                    _running(context, turn, name, row).store(code.value(start, type))
        whole = block.length & -STEPS
        with code.loop(0, whole, STEPS) as step:
            _cross_strip(context, turns, block, step, STEPS, shared)
        with code.loop(whole, block.length) as step:
            _cross_strip(context, turns, block, step, 1, shared)
        for turn in (turn for turn in turns if not context.is_last(turn)):
            with code.loop(0, turn.unit.rows, context.lanes) as row:
                context.record(turn, block, row, context.reductions(turn).results(_state(context, turn, row)))


def _running(context: Context, turn: Turn, name: str, row: Value) -> Value:
    """Where a reduction's state is held: a strip has too many rows for registers."""
    return context.field(turn.unit, f"running {name}", row)


def _state(context: Context, turn: Turn, row: Value) -> Named:
    type = Type(context.element, context.lanes)
    return {name: _running(context, turn, name, row).load(type) for name in context.reductions(turn).start()}


def _cross_strip(context: Context, turns: list[Turn], block: Block, step: Value, steps: int, shared: Value) -> None:
    """Do `steps` steps of every row. The turns do the first `shared` in one loop."""
    code, lanes = context.code, context.lanes
    width = _rows_at_once(context)
    with code.loop(0, shared, width) as row:
        for turn in turns:
            starts = [row + offset for offset in range(0, width, lanes)]
            patches = [_patch(context, turn, block, step, start, Extent(steps, lanes)) for start in starts]
            if context.variant.streams and context.is_last(turn):
                _stream(context, patches)
                continue
            for patch in patches:
                _work(context, patch)
    for turn in turns:
        with code.loop(shared, turn.unit.rows, lanes) as row:
            extent = Extent(steps, lanes, live_rows=minimum(lanes, turn.unit.rows - row))
            _work(context, _patch(context, turn, block, step, row, extent))


def _rows_at_once(context: Context) -> int:
    """Return the rows in a vector or, where results stream, in a cache line if that holds more."""
    in_a_line = LINE_BYTES // context.walkers["out"].size if context.variant.streams else 0
    return max(context.lanes, in_a_line)


def _usual_rows(context: Context, turn: Turn) -> Value:
    """The rows that can be taken at once, if all are ordinary and, where results stream, start on a cache line."""
    usual = Variable(turn.unit.rows & -_rows_at_once(context))
    with context.code.loop(0, usual.get(), context.lanes) as row:
        usual.set(select(Rows(context, turn, row, context.lanes).are_ordinary(), usual.get(), 0))
    whole = usual.get()
    if context.variant.streams and context.is_last(turn):
        return select((turn.unit.cursor["out"].view("i64") % LINE_BYTES).equals(0), whole, 0)
    return whole


def _patch(context: Context, turn: Turn, block: Block, step: Value, row: Value, extent: Extent) -> Patch:
    cursor = context.advance(turn.unit.cursor, block, step, row)
    stash = turn.unit.stash + block.number * context["stash_block"] + step * context["stash_row"]
    stash = stash + row * (extent.steps * context.size)
    return Patch(Rows(context, turn, row, context.lanes), cursor, extent, stash, ordinary=extent.whole, prefetches=True)


def _work(context: Context, patch: Patch) -> None:
    turn, row, terms = patch.turn, context.code.value(patch.rows.first), patch.work()
    for name, value in context.reductions(turn).add(_state(context, turn, row), terms).items() if terms else ():
        _running(context, turn, name, row).store(value)


def _stream(context: Context, patches: list[Patch]) -> None:
    """Write neighbouring patches a whole cache line at a time, since each step goes to another line.

    A CPU may send a half-written line to memory when the next one is begun. On Zen 3 that made a kernel up to four
    times slower than one with ordinary stores.
    """
    steps, lanes = patches[0].extent[:2]
    results = [patch.result() for patch in patches]
    lines = concatenate([result.part(step * lanes, lanes) for step in range(steps) for result in results])
    Access(context, "out", patches[0].cursor["out"], Extent(steps, lanes * len(patches))).store(lines, streams=True)
