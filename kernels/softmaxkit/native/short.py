"""Short rows: one row in each lane, brought there by transposing shuffles."""

from softmaxkit.native.access import Extent
from softmaxkit.native.builder import Term, Value
from softmaxkit.native.context import Block, Context, Duty
from softmaxkit.native.patch import Accumulators, Patch
from softmaxkit.native.variant import STEPS


def sweep(context: Context, duties: list[Duty]) -> None:
    for duty in duties:
        count = duty.unit.rows
        whole = count & -context.lanes
        with context.blocks() as block:
            with context.code.loop(0, whole, context.lanes) as row:
                _do_rows(context, duty, block, row, None)
            with context.code.when(whole < count):
                _do_rows(context, duty, block, whole, count - whole)


def _do_rows(context: Context, duty: Duty, block: Block, row: Value, live_rows: Value | None) -> None:
    accumulators = Accumulators(context, duty, context.lanes)
    stash = duty.unit.stash + block.number * context["stash_block"] + row * context["stash_row"]

    def do_patch(step: Term, steps: int) -> None:
        cursor = context.advance(duty.unit.cursor, block, step, row)
        extent = Extent(steps, context.lanes, live_rows=live_rows)
        kept = stash + step * (context.lanes * context.size)
        accumulators.add(Patch(context, duty, cursor, extent, row, kept, prefetches=True).work())

    whole = block.length & -STEPS
    with context.code.loop(0, whole, STEPS) as step:
        do_patch(step, STEPS)
    if context.variant.last_steps:
        do_patch(whole, context.variant.last_steps)
    for name, result in accumulators.results(context.lanes).items():
        context.record(duty, name, block, row, result)
