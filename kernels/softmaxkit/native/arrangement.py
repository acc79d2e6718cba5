"""Chooses a problem's memory pattern and blocks. These fix the order of every sum, so tiles inherit them."""

import operator
from typing import NamedTuple

from softmaxkit.jit.axes import Pattern, coalesce, extent, strides_of
from softmaxkit.native.patterns.rows import patch_steps
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape
from softmaxkit.tracing import least

MOST_INTERLEAVED = 15
# Patches that repay the fixed cost of interleaved rows, where columns would fill half a vector or less, and more.
LEAST_INTERLEAVED_PATCHES = (6, 32)
LONGEST_GATHERED_ROW = 127
BLOCK_STEPS: dict[Pattern, int] = {"rows": 16384, "short": 16384, "columns": 512}


class Arrangement(NamedTuple):
    pattern: Pattern
    run_axes: Shape  # reduced axes that make one stretch with one stride
    segment_axes: Shape  # the other reduced axes
    thin_axes: Shape  # axes inside the run, whose rows interleave
    block: int  # steps
    grain: Shape  # the shape of a block, across all rows that interleave


def arrange(problem: Problem, lanes: int) -> Arrangement:
    """Ignores `out`, so that where the result goes can't change its bits."""
    shape = problem.shape
    strides = [own for name, own in strides_of(problem).items() if name not in ("out", "totals", "partials")]
    moving = [axis for axis in problem.order if shape[axis] > 1]
    reduced = [axis for axis in moving if axis in problem.axes]
    run = coalesce(reduced, shape, strides)[-1] if reduced else ()
    inside = coalesce(moving[moving.index(run[-1]) + 1 :], shape, strides) if run else []
    pattern, thin = _choose_pattern(problem, run, inside, lanes)
    run, grain = _cut_blocks(run, shape, BLOCK_STEPS[pattern] // operator.index(extent(thin, shape)))
    block = extent(run, grain)
    grain = tuple(shape[axis] if axis in thin else length for axis, length in enumerate(grain))
    return Arrangement(pattern, run, tuple(axis for axis in reduced if axis not in run), thin, block, grain)


def _choose_pattern(problem: Problem, run: Shape, inside: list[Shape], lanes: int) -> tuple[Pattern, Shape]:
    steps = extent(run, problem.shape)
    if not inside:
        return ("short" if steps < _least_row_vectors(problem) * lanes else "rows"), ()
    width, x = extent(inside[-1], problem.shape), problem.operands["x"]
    dense = len(inside) == 1 and x.strides[run[-1]] == width * x.strides[inside[-1][-1]]
    fills_vectors = 2 * width > lanes
    if dense and width <= MOST_INTERLEAVED:
        patch, _ = patch_steps(operator.index(width), lanes)
        if steps >= patch * LEAST_INTERLEAVED_PATCHES[fills_vectors]:
            return "rows", inside[-1]
    if fills_vectors:
        return "columns", ()
    return ("short" if steps <= LONGEST_GATHERED_ROW else "rows"), ()


def _least_row_vectors(problem: Problem) -> int:
    """From this length on, each row's fixed cost is less than that of transposing."""
    if "window" in problem.ramps:
        return 10  # both ends of a row are ragged
    return 4


def _cut_blocks(run: Shape, shape: Shape, steps: int) -> tuple[Shape, Shape]:
    """The run's axes from the one that blocks cut, and a block's shape. A box, so that a tile can hold it."""
    grain, room = [1] * len(shape), 1 << steps.bit_length() - 1
    for position, axis in reversed(list(enumerate(run))):
        grain[axis] = least(shape[axis], room)
        if shape[axis] > room:
            return run[position:], tuple(grain)
        room //= shape[axis]
    return run, tuple(grain)
