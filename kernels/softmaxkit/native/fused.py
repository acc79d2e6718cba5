"""The fused schedule: a thread takes each unit through every pass while it is in the cache."""

from softmaxkit.jit.builder import Function, Value, Variable, select
from softmaxkit.jit.pool import Claims
from softmaxkit.jit.target import Target
from softmaxkit.native import units
from softmaxkit.native.context import Context, Turn, Unit
from softmaxkit.native.guessing import Guess
from softmaxkit.native.variant import STATE_BYTES, Variant

MOST_PASSES = 3
STASH_START = MOST_PASSES * STATE_BYTES  # in a thread's scratch memory, after the states


def generate(variant: Variant, target: Target) -> Function:
    context = Context(variant, target)
    with units.floating_point_mode(context):
        (_pipeline if variant.pipelined else _one_by_one)(context, Claims(context.code, context.__getitem__))
    return context.code


def _one_by_one(context: Context, claims: Claims) -> None:
    guess = Guess(context)
    with context.code.repeat() as require:
        found, number = claims.take()
        require(found)
        unit = Unit(*units.locate(context, number), context.scratch, context.scratch + STASH_START)
        first, *later = (Turn(number, unit) for number in range(len(context.passes)))
        with context.code.repeat() as again:
            guess.start(first)
            units.sweep(context, [first])
            guess.finish(first)
            again(guess.repeating.get())
        for turn in later:
            units.sweep(context, [turn])
            units.finish(context, turn)


def _pipeline(context: Context, claims: Claims) -> None:
    """In each round every pass works on a different unit, and then the units move up by one pass."""
    code, depth, guess = context.code, len(context.passes), Guess(context)
    idle = Unit({name: context[name] for name in context.walkers}, code.value(0), context.scratch, context.scratch)
    waiting = [[Variable(value) for value in _flatten(idle)] for _ in range(depth)]
    slot, draining = Variable(code.value(0)), Variable(code.value(0))
    with code.repeat() as require:
        with code.when(~guess.repeating.get()):
            found, number = claims.take()
            draining.set(select(found, 0, draining.get() + 1))
            slot.set(select(slot.get().equals(depth - 1), 0, slot.get() + 1))
            cursor, count = units.locate(context, select(found, number, 0))
            stash = context.scratch + STASH_START + slot.get() * context["stash_unit"]
            _put(waiting[0], Unit(cursor, select(found, count, 0), context.scratch + slot.get() * STATE_BYTES, stash))
        require(draining.get() < depth)
        line = [_unflatten(context, [variable.get() for variable in held]) for held in waiting]
        turns = [Turn(number, unit) for number, unit in enumerate(line)]
        guess.start(turns[0])
        units.sweep(context, turns[::-1])  # they may have one stash, which must be read before it is refilled
        guess.finish(turns[0])
        for turn in turns[1:]:
            units.finish(context, turn)
        line[0] = line[0]._replace(rows=select(guess.repeating.get(), 0, line[0].rows))
        for held, unit in zip(waiting[1:], line, strict=False):
            _put(held, unit)


def _put(held: list[Variable], unit: Unit) -> None:
    for variable, value in zip(held, _flatten(unit), strict=True):
        variable.set(value)


def _flatten(unit: Unit) -> list[Value]:
    return [unit.rows, unit.state, unit.stash, *unit.cursor.values()]


def _unflatten(context: Context, values: list[Value]) -> Unit:
    return Unit(dict(zip(context.walkers, values[3:], strict=True)), *values[:3])
