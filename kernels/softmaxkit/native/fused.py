"""The fused schedule: a thread takes each unit through every pass while it is in the cache."""

from softmaxkit.jit.builder import Function, Value, Variable, select
from softmaxkit.jit.pool import Claims
from softmaxkit.jit.target import Target
from softmaxkit.native import units
from softmaxkit.native.context import Context, Turn, Unit
from softmaxkit.native.formulas import STASHES
from softmaxkit.native.variant import STATE_BYTES, Variant

MOST_PASSES = 4
STASH_START = MOST_PASSES * STATE_BYTES  # in a thread's scratch memory, after the states


def stash_copies(passes: int, stashed: tuple[str, ...]) -> int:
    """How many units of a pipeline hold a stash at once."""
    return passes - min((STASHES[name].writer for name in stashed), default=passes - 1)


def generate(variant: Variant, target: Target) -> Function:
    context = Context(variant, target)
    with units.floating_point_mode(context):
        (_pipeline if variant.pipelined else _one_by_one)(context, Claims(context.code, context.__getitem__))
    return context.code


def _one_by_one(context: Context, claims: Claims) -> None:
    with context.code.repeat() as require:
        found, number = claims.take()
        require(found)
        unit = Unit(*units.locate(context, number), context.scratch, context.scratch + STASH_START)
        for turn in (Turn(number, unit) for number in range(len(context.passes))):
            units.sweep(context, [turn])
            units.finish(context, turn)


def _pipeline(context: Context, claims: Claims) -> None:
    """In each round every pass works on a different unit, and then the units move up by one pass."""
    code, depth = context.code, len(context.passes)
    idle = Unit({name: context[name] for name in context.walkers}, code.value(0), context.scratch, context.scratch)
    waiting = [[Variable(value) for value in _flatten(idle)] for _ in range(depth - 1)]
    rounds, draining = Variable(code.value(0)), Variable(code.value(0))
    with code.repeat() as require:
        found, number = claims.take()
        draining.set(select(found, 0, draining.get() + 1))
        require(draining.get() < depth)
        cursor, count = units.locate(context, select(found, number, 0))
        state = context.scratch + rounds.get() % depth * STATE_BYTES
        copy = rounds.get() % stash_copies(depth, context.variant.stashed)
        line = [
            Unit(
                cursor,
                select(found, count, 0),
                state,
                context.scratch + STASH_START + copy * context["stash_unit"],
            )
        ]
        line += [_unflatten(context, [variable.get() for variable in held]) for held in waiting]
        turns = [Turn(number, unit) for number, unit in enumerate(line)]
        units.sweep(context, turns)
        for turn in turns:
            units.finish(context, turn)
        for held, unit in zip(waiting, line, strict=False):
            for variable, value in zip(held, _flatten(unit), strict=True):
                variable.set(value)
        rounds.set(rounds.get() + 1)


def _flatten(unit: Unit) -> list[Value]:
    return [unit.rows, unit.state, unit.stash, *unit.cursor.values()]


def _unflatten(context: Context, values: list[Value]) -> Unit:
    return Unit(dict(zip(context.walkers, values[3:], strict=True)), *values[:3])
