"""Chooses a problem's memory pattern, patch and programs. Pure arithmetic: nothing here touches a device."""

import math
from typing import NamedTuple

import triton.language as tl

from softmaxkit import dtypes
from softmaxkit.cuda.configuration import RAMPS, Configuration, Count, Job, Operands, Walk
from softmaxkit.jit.axes import Pattern, coalesce, extent, ramp_name, strides_of
from softmaxkit.jit.formula import formula_of
from softmaxkit.operands import OPERANDS
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape


class Thresholds(NamedTuple):
    """In registers, summed over a program's threads, for the values that a patch keeps alive."""

    least: int  # in a patch
    resident: int  # the most, for rows that stay on chip
    online: int  # in a patch of longer rows


# Triton spreads warps along a row before it spreads them over rows. So a patch of ordinary rows starts at
# one warp, whose sums need no shared memory. An SM has 65,536 registers.
THRESHOLDS: dict[Pattern, Thresholds] = {
    "short": Thresholds(2048, 2048, 2048),
    "rows": Thresholds(1024, 32768, 8192),
    "columns": Thresholds(4096, 16384, 8192),
}
THREAD_REGISTERS: dict[Pattern, int] = {"short": 16, "rows": 32, "columns": 32}  # of a patch
WARP, MOST_WARPS = 32, 16
VECTOR_BYTES = 16
LONGEST_SHORT_ROW = 32  # one warp spans it, vectors or not
LEAST_STRIP_BYTES = 64  # of neighbouring columns that stay on chip: two sectors
STRIP_BYTES = 128  # of longer ones: a cache line
FEW_PROGRAMS = 384  # about three for each SM of an H100; with fewer, programs share rows
SPLIT_PROGRAMS = 1024
SMALL_ENTRIES = 1 << 17  # take less time than their launch, so fewer kernels matter more than vectors do
LARGEST_NARROW = 1 << 30  # leaves 32-bit indices room for padding


class Plan(NamedTuple):
    pattern: Pattern
    jobs: tuple[Job, ...]
    fixed: Configuration
    rows: Walk
    steps: Walk
    row_extents: tuple[int, int]  # of the fastest axis of `rows`, as it is and padded
    programs: int  # for each part
    parts: int
    part_patches: int
    patches: int  # along a whole row
    warps: int


class _Axes:
    """One of a problem's two walks, while it is planned."""

    def __init__(self, problem: Problem, strides: dict[str, Shape], reduced: bool) -> None:
        axes = [axis for axis in problem.order if problem.shape[axis] > 1 and (axis in problem.axes) == reduced]
        self.groups = coalesce(axes, problem.shape, strides.values())[::-1] or [()]
        self.extents = [extent(group, problem.shape) for group in self.groups]
        self.strides, self.vector = strides, 1

    @property
    def padded(self) -> int:
        return _covering(self.extents[0], self.vector) * self.vector

    @property
    def length(self) -> int:
        return self.padded * math.prod(self.extents[1:])

    def walk(self, vector: int) -> Walk:
        """`vector` is the length of the patch's vectors, whichever way they lie."""

        def counts(name: str) -> tuple[Count, ...]:
            strides = self.strides.get(name)
            return tuple(_count(strides[group[-1]] if strides and group else 0, vector) for group in self.groups)

        walked = Operands(**{name: counts(name) for name in Operands._fields if name in self.strides})
        ramps = tuple(counts(ramp_name(name)) for name in RAMPS)
        extents = tuple(_count(length, self.vector) for length in self.extents)
        return Walk(extents, _count(self.padded, self.vector), walked, ramps)


def plan(problem: Problem, staged: bool = False) -> Plan:
    """A `staged` problem is a tile of longer rows, so that reducing and applying are always apart."""
    strides = _element_strides(problem)
    rows, steps = _Axes(problem, strides, reduced=False), _Axes(problem, strides, reduced=True)
    pattern = _pattern(problem, steps)
    along = rows if pattern == "columns" else steps
    if problem.size > SMALL_ENTRIES:
        along.vector = min(VECTOR_BYTES // _widest_item(problem), _power_above(along.extents[0]))
    held = _registers_per_entry(problem)
    patch_rows, patch_steps = _patch(problem, pattern, rows, steps, held)
    programs, patches = _covering(rows.length, patch_rows), _covering(steps.length, patch_steps)
    wanted = _covering(SPLIT_PROGRAMS, programs) if programs < FEW_PROGRAMS else 1
    part_patches = _covering(patches, min(wanted, max(1, THRESHOLDS[pattern].least // patch_rows)))
    parts = _covering(patches, part_patches)
    jobs: tuple[Job, ...] = ("reduce", "apply") if staged or parts > 1 else ("online" if patches > 1 else "resident",)
    warps = min(MOST_WARPS, max(1, patch_rows * patch_steps * held // (WARP * THREAD_REGISTERS[pattern])))
    threads_along = max(1, WARP * warps // (patch_rows // rows.vector if pattern == "columns" else 1))
    fixed = Configuration(
        formula=formula_of(problem),
        rows=patch_rows,
        steps=patch_steps,
        row_vector=rows.vector,
        step_vector=steps.vector,
        folds=max(1, patch_steps // (threads_along * steps.vector)).bit_length() - 1,
        # With fewer parts than threads, Triton gives every thread a copy of all, and then of the patch.
        parts=max(_power_above(parts), WARP * warps // patch_rows) if len(jobs) > 1 else 1,
        masked="mask" in problem.operands,
        ramps=tuple(name in problem.ramps for name in RAMPS),
        skips=pattern == "rows" and len(steps.groups) == 1,
        bytewise=tuple(_fp8_format(problem, name) for name in Operands._fields),
        wide_indices=max(rows.length, steps.length) >= LARGEST_NARROW,
        wide_offsets=_reach(problem, strides) >= LARGEST_NARROW,
    )
    return Plan(
        pattern,
        jobs,
        fixed,
        rows.walk(along.vector),
        steps.walk(along.vector),
        (rows.extents[0], rows.padded),
        programs,
        parts,
        part_patches,
        patches,
        warps,
    )


def _element_strides(problem: Problem) -> dict[str, Shape]:
    sizes = {name: operand.dtype.itemsize for name, operand in problem.operands.items()}
    return {name: tuple(step // sizes.get(name, 1) for step in own) for name, own in strides_of(problem).items()}


def _pattern(problem: Problem, steps: _Axes) -> Pattern:
    moving = [axis for axis in problem.order if problem.shape[axis] > 1]
    if moving and moving[-1] not in problem.axes:
        return "columns"
    return "short" if steps.length <= LONGEST_SHORT_ROW else "rows"


def _widest_item(problem: Problem) -> int:
    """Every operand gets the vector of the widest, or Triton would move values between threads to match them."""
    per_row = [name for name, operand in OPERANDS.items() if operand.extent == "row"]
    walked = [one for name, one in problem.operands.items() if name not in per_row and one.shape != problem.row_shape]
    return max(one.dtype.itemsize for one in (problem.operands["x"], *walked))


def _registers_per_entry(problem: Problem) -> int:
    """A power of two: the values that live from a patch's loads to its store."""
    formula = formula_of(problem)
    values = 1 + (formula.backward or formula.biased) + (formula.backward and (formula.capped or formula.biased))
    return _power_above(values) * problem.compute_dtype.itemsize // 4


def _patch(problem: Problem, pattern: Pattern, rows: _Axes, steps: _Axes, held: int) -> tuple[int, int]:
    """Its rows and steps."""
    least, resident, online = (registers // held for registers in THRESHOLDS[pattern])
    least_strip = strip = 1
    if pattern == "columns":
        size, width = problem.operands["x"].dtype.itemsize, _power_above(rows.extents[0])
        least_strip, strip = (min(width, wanted // size) for wanted in (LEAST_STRIP_BYTES, STRIP_BYTES))
    whole = max(_power_above(steps.length), LONGEST_SHORT_ROW if problem.size <= SMALL_ENTRIES else 1)
    if whole * least_strip > resident:
        return strip, online // strip
    return min(_power_above(rows.length), max(least_strip, least // whole)), whole


def _reach(problem: Problem, strides: dict[str, Shape]) -> int:
    """The largest offset into any tensor, or value of any ramp in any tile."""
    shape = (problem.parent or problem).shape
    ramps = [abs(ramp.start) + _spread(ramp.steps, shape) for ramp in problem.ramps.values()]
    return max(ramps + [_spread(own, problem.shape) for own in strides.values()])


def _spread(strides: Shape, shape: Shape) -> int:
    return sum(abs(stride) * (length - 1) for stride, length in zip(strides, shape, strict=True))


def _fp8_format(problem: Problem, name: str) -> str:
    dtype = dtypes.name_of(problem.operands[name].dtype) if name in problem.operands else ""
    return dtype if dtype.startswith("f8") else ""


def _count(number: int, vector: int) -> Count:
    """Triton alone notices only 1 and multiples of 16, and would give rows of 1,000 scalar loads."""
    if abs(number) <= 1:
        return tl.constexpr(3), tl.constexpr(number)
    factor = math.gcd(number, vector)
    return 2 * (number // factor) + 1, tl.constexpr(factor)


def _covering(length: int, step: int) -> int:
    return -(-length // step)


def _power_above(number: int) -> int:
    return 1 << (number - 1).bit_length()
