"""The staged schedule: one pass at a time, a block to each claim, with totals in memory between passes.

It serves rows that are split over threads or over tiles. Blocks and their merge order are those of the fused
schedule, so the bits are too. Stage 2p does pass p, and stage 2p + 1 merges that pass's partial results.
"""

from softmaxkit.native import formulas, units
from softmaxkit.native.builder import Function, Type, Value
from softmaxkit.native.context import Context, Duty, Unit
from softmaxkit.native.pool import Claims
from softmaxkit.native.target import Target
from softmaxkit.native.variant import Formula, Variant


def record_slots(formula: Formula) -> dict[str, int]:
    """Where in a row's record each reduction's total lies, in elements. Its carry comes next."""
    names = [name for one_pass in formulas.passes(formula) for name in one_pass.reductions]
    return {name: 2 * position for position, name in enumerate(names)}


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
        for duty in (Duty(number, unit) for number in range(count)):
            with code.when(stage.equals(2 * duty.number)):
                units.sweep(context, [duty])
                _save_partials(context, duty, context.only_block)
            if not context.is_last(duty):
                with code.when((stage > 2 * duty.number) & (stage % 2).equals(0)):
                    _restore_totals(context, duty)
                    units.finish(context, duty)
                with code.when(stage.equals(2 * duty.number + 1)):
                    _merge(context, duty, context.only_block)
    return code


def _in_record(context: Context, duty: Duty, records: str, name: str, row: Value) -> Value:
    offset = record_slots(context.variant.formula)[name] * context.size
    return duty.unit.cursor[records] + (context.strides(records)[1] * row + offset)


def _partial(context: Context, duty: Duty, name: str, block: Value, row: Value) -> Value:
    return _in_record(context, duty, "partials", name, row) + block * context["partials_block"]


def _save_partials(context: Context, duty: Duty, block: Value) -> None:
    with context.code.loop(0, duty.unit.rows) as row:
        for name in context.reductions(duty):
            value = context.field(duty.unit, name, row).load(Type(context.element))
            _partial(context, duty, name, block, row).store(value)


def _restore_totals(context: Context, duty: Duty) -> None:
    with context.code.loop(0, duty.unit.rows) as row:
        for name in context.reductions(duty):
            value = _in_record(context, duty, "totals", name, row).load(Type(context.element))
            context.field(duty.unit, name, row).store(value)


def _merge(context: Context, duty: Duty, block: Value) -> None:
    """Runs on one thread, which meets the blocks in order."""
    type = Type(context.element)
    with context.code.loop(0, duty.unit.rows) as row:
        for name, reduction in context.reductions(duty).items():
            total = _in_record(context, duty, "totals", name, row)
            carry = total + context.size
            partial = _partial(context, duty, name, block, row).load(type)
            merged, left = reduction.merge(total.load(type), carry.load(type), partial)
            total.store(merged)
            carry.store(left)
