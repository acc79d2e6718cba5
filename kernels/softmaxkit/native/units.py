"""What the fused and the staged schedule both do with a unit: find it, sweep it and finish a pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from softmaxkit.jit.builder import VOID, Type, Value, clamp, minimum
from softmaxkit.jit.reductions import Named
from softmaxkit.jit.target import LINE_BYTES
from softmaxkit.native.access import Extent
from softmaxkit.native.context import Block, Context, Cursor, Turn
from softmaxkit.native.patch import Patch, Rows
from softmaxkit.native.patterns import columns, rows, short

SWEEPS = {"rows": rows.sweep, "short": short.sweep, "columns": columns.sweep}
FLUSH_TO_ZERO = 1 << 15  # in x86's MXCSR


def locate(context: Context, number: Value) -> tuple[Cursor, Value]:
    """Where a unit starts, and how many rows it has."""
    variant, code = context.variant, context.code
    index = context.unravel(number, "unit", variant.unit_axes)
    start, index[variant.lane_axis] = index[variant.lane_axis] * context["capacity"], code.value(0)
    if variant.streams and variant.pattern == "columns":
        # Every strip but the first then starts on a cache line of the result.
        start = start - context["out"].view("i64") % LINE_BYTES // context.walkers["out"].size
    first, last = (clamp(edge, 0, context["rows"]) for edge in (start, start + context["capacity"]))
    cursor = {
        name: context[name] + (context.offset(name, "unit", index) + context.strides(name)[1] * first)
        for name in context.walkers
    }
    return cursor, last - first


def sweep(context: Context, turns: list[Turn]) -> None:
    if visiting := [turn for turn in turns if context.passes[turn.number].terms]:
        SWEEPS[context.variant.pattern](context, visiting)


def finish(context: Context, turn: Turn) -> None:
    """Work out the values that later passes need."""
    for_rows(context, turn, context.passes[turn.number].finish)


def for_rows(context: Context, turn: Turn, values_of: Callable[[Patch], Named]) -> None:
    """Give each of a unit's rows some values, a vector of rows at a time. `out` goes to the result."""
    unit, lanes = turn.unit, context.lanes
    with context.code.loop(0, unit.rows, lanes) as row:
        cursor = context.advance(unit.cursor, Block(row, row, {}), row=row)
        extent = Extent(1, lanes, live_rows=minimum(lanes, unit.rows - row))
        patch = Patch(Rows(context, turn, row, lanes), cursor, extent, unit.stash)
        for name, value in values_of(patch).items():
            patch.write(value) if name == "out" else context.field(unit, name, row).store(value)


@contextmanager
def floating_point_mode(context: Context) -> Iterator[None]:
    """Flush subnormal results where exponentials are taken: some x86 chips take 100 cycles for each."""
    code, flushes = context.code, context.flushes
    if flushes:
        saved, flushing = code.allocate(Type("i32")), code.allocate(Type("i32"))
        code.call(VOID, "llvm.x86.sse.stmxcsr", saved)
        flushing.store(saved.load(Type("i32")) | FLUSH_TO_ZERO)
        code.call(VOID, "llvm.x86.sse.ldmxcsr", flushing)
    yield
    if flushes:
        code.call(VOID, "llvm.x86.sse.ldmxcsr", saved)
    if context.variant.streams and context.target.is_x86:
        code.call(VOID, "llvm.x86.sse.sfence")
