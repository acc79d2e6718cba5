"""Columns: rows lie across the vectors, and a strip of them is walked in memory order. Nothing is transposed."""

from functools import reduce

from softmaxkit.native.access import Extent
from softmaxkit.native.builder import Type, Value, Variable, minimum, select
from softmaxkit.native.context import Block, Context, Duty
from softmaxkit.native.patch import Patch, Rows
from softmaxkit.native.variant import LINE_BYTES, STEPS


def sweep(context: Context, duties: list[Duty]) -> None:
    code, type = context.code, Type(context.element, context.lanes)
    shared = reduce(minimum, [_usual_rows(context, duty) for duty in duties])
    with context.blocks() as block:
        for duty in duties:
            with code.loop(0, duty.unit.rows, context.lanes) as row:
                for name, reduction in context.reductions(duty).items():
                    for address in _running(context, duty, name, row):
                        address.store(code.value(reduction.identity, type))
        whole = block.length & -STEPS
        with code.loop(0, whole, STEPS) as step:
            _cross_strip(context, duties, block, step, STEPS, shared)
        with code.loop(whole, block.length) as step:
            _cross_strip(context, duties, block, step, 1, shared)
        for duty in duties:
            with code.loop(0, duty.unit.rows, context.lanes) as row:
                for name, reduction in context.reductions(duty).items():
                    state = [address.load(type) for address in _running(context, duty, name, row)]
                    context.record(duty, name, block, row, reduction.value(state))


def _running(context: Context, duty: Duty, name: str, row: Value) -> list[Value]:
    """Where a reduction's state is held: a strip has too many rows for registers."""
    parts = context.reductions(duty)[name].parts
    return [context.field(duty.unit, f"{name} part {part}", row) for part in range(parts)]


def _cross_strip(context: Context, duties: list[Duty], block: Block, step: Value, steps: int, shared: Value) -> None:
    """Do `steps` steps of every row. The duties do the first `shared` in one loop."""
    code, lanes = context.code, context.lanes
    with code.loop(0, shared, lanes) as row:
        for duty in duties:
            _do_patch(context, duty, block, step, row, Extent(steps, lanes))
    for duty in duties:
        with code.loop(shared, duty.unit.rows, lanes) as row:
            extent = Extent(steps, lanes, live_rows=minimum(lanes, duty.unit.rows - row))
            _do_patch(context, duty, block, step, row, extent)


def _usual_rows(context: Context, duty: Duty) -> Value:
    """The rows that fill whole vectors, if all are ordinary and, where results stream, start on a cache line."""
    usual = Variable(duty.unit.rows & -context.lanes)
    with context.code.loop(0, usual.get(), context.lanes) as row:
        usual.set(select(Rows(context, duty, row, context.lanes).are_ordinary(), usual.get(), 0))
    whole = usual.get()
    if context.variant.streams and context.is_last(duty):
        return select((duty.unit.cursor["out"].view("i64") % LINE_BYTES).equals(0), whole, 0)
    return whole


def _do_patch(context: Context, duty: Duty, block: Block, step: Value, row: Value, extent: Extent) -> None:
    cursor = context.advance(duty.unit.cursor, block, step, row)
    stash = duty.unit.stash + block.number * context["stash_block"] + step * context["stash_row"]
    stash = stash + row * (extent.steps * context.size)
    streams = context.variant.streams and extent.whole
    rows = Rows(context, duty, row, context.lanes)
    terms = Patch(rows, cursor, extent, stash, ordinary=extent.whole, prefetches=True, streams=streams).work()
    for name, reduction in context.reductions(duty).items():
        addresses = _running(context, duty, name, row)
        state = [address.load(Type(context.element, context.lanes)) for address in addresses]
        for address, part in zip(addresses, reduction.add(state, terms[name]), strict=True):
            address.store(part)
