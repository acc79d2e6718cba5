"""Short rows: one row in each lane, brought there by transposing shuffles."""

from functools import partial

from softmaxkit.jit.builder import Term, Value, minimum
from softmaxkit.jit.target import LINE_BYTES
from softmaxkit.native.access import Extent, prefetch
from softmaxkit.native.context import Block, Context, Turn
from softmaxkit.native.patch import Accumulators, Patch, Rows
from softmaxkit.native.variant import STEPS


def sweep(context: Context, turns: list[Turn]) -> None:
    for turn in turns:
        with context.blocks([turn]) as block, context.code.loop(0, turn.unit.rows, context.lanes) as row:
            _prefetch_part(context, turn, block, row)
            live = minimum(context.lanes, turn.unit.rows - row)
            usual = live.equals(context.lanes) & Rows(context, turn, row, context.lanes).are_ordinary()
            do_rows = partial(_do_rows, context, turn, block, row)
            context.code.either(usual, partial(do_rows, None), partial(do_rows, live))


def _prefetch_part(context: Context, turn: Turn, block: Block, row: Value) -> None:
    """Each pass asks for its part of a later unit's lines, so that memory is busy during all of them."""
    cursor = context.advance(turn.unit.cursor, block, row=row)
    for name, walker in context.walkers.items():
        if context.variant.prefetches and walker.step == walker.size > 0 and walker.lane != 0:
            start = cursor[name] + context[f"{name}.ahead"]
            span, every = context["run"] * (context.lanes * walker.size), LINE_BYTES * len(context.passes)
            with context.code.loop(turn.number * LINE_BYTES, span, every) as line:
                prefetch(start + line, writing=name == "out")


def _do_rows(context: Context, turn: Turn, block: Block, row: Value, live_rows: Value | None) -> None:
    """Without `live_rows`, a whole vector of ordinary rows."""
    accumulators, rows = Accumulators(context, turn, context.lanes), Rows(context, turn, row, context.lanes)
    stash = turn.unit.stash + block.number * context["stash_block"] + row * context["stash_row"]

    def do_patch(step: Term, steps: int) -> None:
        cursor = context.advance(turn.unit.cursor, block, step, row)
        extent = Extent(steps, context.lanes, live_rows=live_rows)
        kept = stash + step * (context.lanes * context.size)
        accumulators.add(Patch(rows, cursor, extent, kept, ordinary=extent.whole, prefetches=True).work())

    whole = block.length & -STEPS
    with context.code.loop(0, whole, STEPS) as step:
        do_patch(step, STEPS)
    if context.variant.last_steps:
        do_patch(whole, context.variant.last_steps)
    if not context.is_last(turn):
        context.record(turn, block, row, accumulators.results())
