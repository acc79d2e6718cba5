"""Columns: rows lie across the vectors, and a strip of them is walked in memory order. Nothing is transposed."""

from functools import reduce

from softmaxkit.jit.builder import Type, Value, Variable, minimum, select
from softmaxkit.jit.reductions import Named
from softmaxkit.jit.target import LINE_BYTES
from softmaxkit.native.access import Extent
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
    with code.loop(0, shared, lanes) as row:
        for turn in turns:
            _do_patch(context, turn, block, step, row, Extent(steps, lanes))
    for turn in turns:
        with code.loop(shared, turn.unit.rows, lanes) as row:
            extent = Extent(steps, lanes, live_rows=minimum(lanes, turn.unit.rows - row))
            _do_patch(context, turn, block, step, row, extent)


def _usual_rows(context: Context, turn: Turn) -> Value:
    """The rows that fill whole vectors, if all are ordinary and, where results stream, start on a cache line."""
    usual = Variable(turn.unit.rows & -context.lanes)
    with context.code.loop(0, usual.get(), context.lanes) as row:
        usual.set(select(Rows(context, turn, row, context.lanes).are_ordinary(), usual.get(), 0))
    whole = usual.get()
    if context.variant.streams and context.is_last(turn):
        return select((turn.unit.cursor["out"].view("i64") % LINE_BYTES).equals(0), whole, 0)
    return whole


def _do_patch(context: Context, turn: Turn, block: Block, step: Value, row: Value, extent: Extent) -> None:
    cursor = context.advance(turn.unit.cursor, block, step, row)
    stash = turn.unit.stash + block.number * context["stash_block"] + step * context["stash_row"]
    stash = stash + row * (extent.steps * context.size)
    streams = context.variant.streams and extent.whole
    rows = Rows(context, turn, row, context.lanes)
    terms = Patch(rows, cursor, extent, stash, ordinary=extent.whole, prefetches=True, streams=streams).work()
    for name, value in context.reductions(turn).add(_state(context, turn, row), terms).items() if terms else ():
        _running(context, turn, name, row).store(value)
