"""The staged schedule: one pass at a time, a block to each claim, with totals in memory between passes.

It serves rows that are split over threads or over tiles. Blocks and their merge order are those of the fused
schedule, so the bits are too. Stage 2p does pass p, and stage 2p + 1 merges that pass's partial results.
"""

from softmaxkit.jit.builder import Function, Type, Value, select
from softmaxkit.jit.formula import Formula
from softmaxkit.jit.pool import Claims
from softmaxkit.jit.target import Target
from softmaxkit.native import formulas, units
from softmaxkit.native.context import Context, Turn, Unit
from softmaxkit.native.variant import Variant


def record_slots(formula: Formula) -> dict[str, int]:
    """Where in a row's record each total and carry lies, in elements."""
    return {name: position for position, name in enumerate(record_start(formula))}


def record_start(formula: Formula) -> dict[str, float]:
    passes = formulas.passes(formula, guessing=False)
    return {name: start for one in passes for name, start in one.reductions.merged_start().items()}


def generate(variant: Variant, target: Target) -> Function:
    context = Context(variant, target)
    code, count, stage = context.code, len(context.passes), context["stage"]
    claims = Claims(context.code, context.__getitem__)
    with units.floating_point_mode(context), code.repeat() as require:
        found, claim = claims.take()
        require(found)
        number, context.only_block = claim // context["blocks"], claim % context["blocks"]
        unit = Unit(
            *units.locate(context, number),
            context.scratch,
            context["shared"] + number * context["stash_unit"],
        )
        for turn in (Turn(number, unit) for number in range(count)):
            with code.when(stage.equals(2 * turn.number)):
                units.sweep(context, [turn])
                _save_partials(context, turn, context.only_block)
            if context.is_last(turn):
                with code.when(stage.equals(2 * turn.number) & context.only_block.equals(0)):
                    units.finish(context, turn)
            else:
                with code.when((stage > 2 * turn.number) & (stage % 2).equals(0)):
                    _restore_totals(context, turn)
                    units.finish(context, turn)
                with code.when(stage.equals(2 * turn.number + 1)):
                    _merge(context, turn, context.only_block)
    return code


def _in_record(context: Context, turn: Turn, records: str, name: str, row: Value) -> Value:
    offset = record_slots(context.variant.formula)[name] * context.size
    return turn.unit.cursor[records] + (context.strides(records)[1] * row + offset)


def _partial(context: Context, turn: Turn, name: str, block: Value, row: Value) -> Value:
    return _in_record(context, turn, "partials", name, row) + block * context["partials_block"]


def _save_partials(context: Context, turn: Turn, block: Value) -> None:
    with context.code.loop(0, turn.unit.rows) as row:
        for name in context.reductions(turn):
            value = context.field(turn.unit, name, row).load(Type(context.element))
            _partial(context, turn, name, block, row).store(value)


def _restore_totals(context: Context, turn: Turn) -> None:
    with context.code.loop(0, turn.unit.rows) as row:
        for name in context.reductions(turn):
            value = _in_record(context, turn, "totals", name, row).load(Type(context.element))
            context.field(turn.unit, name, row).store(value)


def _merge(context: Context, turn: Turn, block: Value) -> None:
    """Runs on one thread, which meets the blocks in order."""
    type, reductions = Type(context.element), context.reductions(turn)
    with context.code.loop(0, turn.unit.rows) as row:
        starts_afresh = context["fresh"].differs(0) & block.equals(0)
        places = {name: _in_record(context, turn, "totals", name, row) for name in reductions.merged_start()}
        totals = {
            name: select(starts_afresh, start, places[name].load(type))
            for name, start in reductions.merged_start().items()
        }
        partials = {name: _partial(context, turn, name, block, row).load(type) for name in reductions}
        for name, value in reductions.merge(totals, partials).items():
            places[name].store(value)
