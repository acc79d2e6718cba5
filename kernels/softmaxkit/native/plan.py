"""Turns a problem into a variant to compile and the constants to call it with. Nothing here changes bits."""

import math
import operator
from typing import Any, NamedTuple

from softmaxkit import dtypes, system
from softmaxkit.jit import pool
from softmaxkit.jit.axes import coalesce, extent, strides_of
from softmaxkit.jit.formula import FLOAT_FIELDS, float_fields, formula_of
from softmaxkit.jit.target import LINE_BYTES
from softmaxkit.native import formulas
from softmaxkit.native.arrangement import Arrangement
from softmaxkit.native.fused import STASH_START
from softmaxkit.native.patterns import rows
from softmaxkit.native.variant import MOST_ROWS, RECORD_BYTES, STEPS, Variant, Walker
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape
from softmaxkit.tracing import least, most

KIB, MIB = 1 << 10, 1 << 20


CACHES = system.cache_sizes()


class Thresholds(NamedTuple):
    unit_bytes: int  # of a unit, in the compute type
    least_rows: int  # in a unit
    prefetch_from: float  # bytes of the result
    pipeline_from: float
    stream_from: float  # twice the result's bytes count in a backward pass, which reads as many
    least_streamed: int  # bytes of the result that lie together: its edges can't stream


# A unit, its result and its stash stay in the first cache. Streaming pays once the operands outgrow the last.
THRESHOLDS = {
    "rows": Thresholds(CACHES.first // 6, 1, CACHES.last // 4, CACHES.second // 8, CACHES.last * 9 // 16, 1 * KIB),
    "short": Thresholds(CACHES.first // 6, 16, CACHES.last // 4, math.inf, math.inf, 0),
    "short, bound by memory": Thresholds(CACHES.first // 24, 16, 0, 0, math.inf, 0),
    "columns": Thresholds(CACHES.first // 6, 64, CACHES.last // 8, CACHES.second // 8, CACHES.last * 3 // 8, 2 * KIB),
    "long columns": Thresholds(CACHES.second // 2, 64, CACHES.last // 8, math.inf, CACHES.last * 9 // 16, 1 * KIB),
}
LONGEST_SHORT_COLUMN_BYTES = CACHES.first // 128  # so that the narrowest strip takes half of the first cache
WHOLE_PLANE_BYTES = CACHES.second // 8  # up to this, all columns make one unit, which is read in one stretch
STASHED_STRIP = 256  # rows
LEAST_GROUP, MOST_GROUP = 8, 128  # rows in a unit whose sums are finished together
ENTRIES_PER_THREAD = 12_000  # less isn't worth a hand-off
LEAST_UNITS_PER_THREAD = 4  # with fewer, threads split rows
LEAST_SPLIT_BLOCK = 256  # steps
CLAIM_ENTRIES = 65_536
PREFETCH_BYTES = 8 * KIB
LEAST_STRETCH_BYTES = 2 * KIB  # that a unit reads in one place, if its rows lie in several
ALIASING_BYTES = 4 * KIB  # addresses this far apart compete for one set of the first cache
RECORDS_BYTES = 1 * MIB  # at the end of the scratch memory
STASH_BYTES = pool.SCRATCH_BYTES - STASH_START - RECORDS_BYTES


class Plan(NamedTuple):
    variant: Variant
    constants: list[Any]  # the numbers of `FLOAT_FIELDS`, and then of the variant's `constant_fields`
    units: int
    blocks: int


def useful_threads(problem: Problem, threads: int) -> int:
    return most(1, least(threads, pool.MOST_THREADS, problem.size // ENTRIES_PER_THREAD))


class Planner:
    """A problem with records as operands is planned for stages. `whole` says it is no tile of a larger row."""

    def __init__(
        self, problem: Problem, arrangement: Arrangement, lanes: int, threads: int, whole: bool = True
    ) -> None:
        self.problem, self.arrangement, self.lanes, self.threads = problem, arrangement, lanes, threads
        self.pattern, self.out_bytes = arrangement.pattern, problem.size * problem.out_dtype.itemsize
        self.shape, self.strides, self.formula = problem.shape, strides_of(problem), formula_of(problem)
        self.staged, self.size = "totals" in problem.operands, problem.compute_dtype.itemsize
        self.run = extent(arrangement.run_axes, self.shape)
        self.block = least(arrangement.block, self.run)
        self.blocks_per_run = -(-self.run // self.block)
        self.blocks = self.blocks_per_run * extent(arrangement.segment_axes, self.shape)
        self.length = extent(problem.axes, self.shape)
        self.is_long = self.pattern == "columns" and self.length * self.size > LONGEST_SHORT_COLUMN_BYTES
        self.thresholds = self._thresholds()
        self.groups, self.lane_axis = self._row_groups()
        self.rows = extent(self.groups[self.lane_axis], self.shape)
        self.interleaved = operator.index(extent(arrangement.thin_axes, self.shape))
        self.capacity = self._capacity()
        self.streams = whole and not problem.per_row and self._streams()
        self.unit_extents = [extent(group, self.shape) for group in self.groups]
        slack = LINE_BYTES // 2 if self.streams and self.pattern == "columns" else 0
        self.unit_extents[self.lane_axis] = -(-(self.rows + slack) // self.capacity)
        self.units = math.prod(self.unit_extents)
        self.pipelined = self._pipelines()
        self.stashed = self._stashed() if whole else ()

    @property
    def splits_rows(self) -> bool:
        """Whether the rows are too few to keep every thread busy, and long enough to split."""
        few = self.units < LEAST_UNITS_PER_THREAD * self.threads and self.units % self.threads != 0
        return few and self._can_split()

    def plan(self) -> Plan:
        variant = self._variant()
        numbers, fields = self._numbers(), variant.constant_fields()
        floats = float_fields(self.problem)
        constants = [*map(floats.get, FLOAT_FIELDS), *map(numbers.get, fields)]
        return Plan(variant, constants, self.units, self.blocks)

    def _thresholds(self) -> Thresholds:
        usual = THRESHOLDS["long columns" if self.is_long else self.pattern]
        bound = self.pattern == "short" and not self.problem.takes_logits and self.out_bytes >= usual.prefetch_from
        return THRESHOLDS["short, bound by memory"] if bound else usual

    def _row_groups(self) -> tuple[list[Shape], int]:
        """The axes that count rows, coalesced, and which group of them a unit extends along."""
        skipped = (*self.problem.axes, *self.arrangement.thin_axes)
        axes = [axis for axis in self.problem.order if self.shape[axis] > 1 and axis not in skipped]
        groups = coalesce(axes, self.shape, self.strides.values())
        if self.arrangement.thin_axes or not groups:
            return [*groups, self.arrangement.thin_axes], len(groups)
        extents = [extent(group, self.shape) for group in groups]
        if self.pattern == "short" and extents[-1] < self.lanes:
            return groups, extents.index(max(extents))
        return groups, len(groups) - 1

    def _capacity(self) -> int:
        """The rows in a unit."""
        if self.interleaved > 1:
            return self.interleaved
        fewest, limit = self.thresholds.least_rows, MOST_GROUP if self.pattern == "rows" else MOST_ROWS
        fitting = self.thresholds.unit_bytes // (self.length * self.size)
        if self.pattern == "short":
            fitting = most(fitting, LEAST_STRETCH_BYTES // (self.run * self.size))
        elif self.is_long:
            fitting = self._strip(fitting)
        elif self.pattern == "columns" and self.rows * self.length * self.size <= WHOLE_PLANE_BYTES:
            fitting = self.rows + fewest - 1
        elif self.pattern == "columns" and self.out_bytes >= self.thresholds.stream_from:
            fitting = most(fitting, 2 * fewest)
        wanted_units = self.threads * (1 if self.is_long else LEAST_UNITS_PER_THREAD)
        if self.threads > 1 and not (self.is_long and self._can_split()):
            fitting = least(fitting, self.problem.size // (self.length * wanted_units) + fewest - 1)
        return most(fewest, least(fitting, limit, self.rows + fewest - 1) // fewest * fewest)

    def _strip(self, stashed: int) -> int:
        """Rows in a strip of long columns. Narrow ones read slowly, so one without a stash may as well be wide."""
        return STASHED_STRIP if self.formula.takes_logits and stashed >= STASHED_STRIP else MOST_ROWS

    def _can_split(self) -> bool:
        return self.blocks >= 2 * self.threads and self.block >= LEAST_SPLIT_BLOCK

    def _streams(self) -> bool:
        size, strides = self.problem.out_dtype.itemsize, self.strides["out"]
        together = self.groups[self.lane_axis] if self.pattern == "columns" else self.arrangement.run_axes
        if (
            self.out_bytes * (1 + self.formula.backward) < self.thresholds.stream_from
            or _stride(strides, together) != size
        ):
            return False
        if extent(together, self.shape) * size < self.thresholds.least_streamed:
            return False
        if self.pattern == "columns":
            return all(stride % LINE_BYTES == 0 for axis, stride in enumerate(strides) if axis not in together)
        return self.interleaved == 1 and STEPS * self.lanes * size % LINE_BYTES == 0

    def _pipelines(self) -> bool:
        if not self.formula.takes_logits and self.pattern != "short":
            return False  # there is little arithmetic to overlap, and a second unit would crowd the cache
        enough = self.units >= LEAST_UNITS_PER_THREAD * self.threads
        return enough and not self.staged and self.out_bytes >= self.thresholds.pipeline_from

    def _stash_row(self) -> int:
        """Bytes from one row of a block to the next or, for columns, from one step to the next."""
        if self.pattern == "columns":
            return self.capacity * self.size
        if self.pattern == "short":
            return self.block * self.size
        narrow, _ = rows.patch_steps(self.interleaved, self.lanes)
        return (-(-self.block // narrow) + 1) * narrow * self.size  # a patch may start at any step

    def _stash_block(self) -> int:
        return self._stash_row() * (self.block if self.pattern == "columns" else self.capacity)

    def _stashed(self) -> tuple[str, ...]:
        """What later passes get from a compact copy, if the copies fit the cache."""
        names = self._worth_keeping()
        copies = self._stash_copies()
        needed = self._stash_unit(names) * (self.units if self.staged else copies)
        redone_cheaply = self.formula.compute == "f32" and not (self.formula.saturates or self.staged)
        return (
            names if needed <= (least(CACHES.second * 3 // 4, STASH_BYTES) if redone_cheaply else STASH_BYTES) else ()
        )

    def _stash_copies(self) -> int:
        """Two passes that stay in step need only one: each place is read just before it is filled again."""
        passes = len(formulas.passes(self.formula, guessing=True))
        in_step = passes == 2 and (self.pattern != "rows" or not (self.streams or self.problem.ramps))
        return passes if self.pipelined and not in_step else 1

    def _worth_keeping(self) -> tuple[str, ...]:
        """Terms, and inputs that take more than a load to get again."""
        formula, x = self.formula, self.problem.operands["x"]
        step = _stride(x.strides, self.arrangement.run_axes)
        if self.pattern == "columns":
            evicts = step % ALIASING_BYTES == 0 and self._stash_block() <= self.thresholds.unit_bytes
            direct = not (formula.takes_logits or evicts)
        else:
            direct = self.pattern == "rows" and step == self.interleaved * x.dtype.itemsize
        direct = direct and x.dtype.isnative and dtypes.name_of(x.dtype) in dtypes.OUTPUTS
        if not formula.takes_logits:
            return () if direct else ("y", "dy")
        cheap = direct and not formula.saturates and "mask" not in self.strides
        if formula.backward or formula.op == "softmax":
            return ("term",)
        return ("z",) * (not cheap and not formula.per_row)

    def _stash_unit(self, names: tuple[str, ...]) -> int:
        layers = 1 + max((formulas.STASH_LAYERS[name] for name in names), default=0)
        return self._stash_block() * self.blocks * layers

    def _variant(self) -> Variant:
        whole = self.problem.parent or self.problem
        return Variant(
            formula=self.formula,
            walkers=tuple(self._walker(name, strides) for name, strides in self.strides.items()),
            pattern=self.pattern,
            interleaved=self.interleaved,
            last_steps=operator.index(self.run % STEPS) if self.pattern == "short" else 0,
            unit_axes=len(self.groups),
            lane_axis=self.lane_axis,
            segment_axes=len(self.arrangement.segment_axes),
            blocked=self.blocks > 1 or self.staged,
            stashed=self.stashed,
            grouped=self.pattern == "rows"
            and self.interleaved == 1
            and self.blocks == 1
            and not self.staged
            and self.capacity >= LEAST_GROUP,
            pipelined=self.pipelined,
            staged=self.staged,
            prefetches=self.out_bytes >= self.thresholds.prefetch_from,
            streams=self.streams,
            wide_ramps=bool(whole.ramps) and most(whole.row_length, *whole.shape) >= 1 << 28,
        )

    def _walker(self, name: str, strides: Shape) -> Walker:
        step, lane = (
            _stride(strides, self.arrangement.run_axes),
            _stride(strides, self.groups[self.lane_axis]),
        )
        across = self.pattern != "rows" or self.interleaved > 1
        if name not in self.problem.operands:
            return Walker(name, "", 0, False, _among(step, 0, 1, -1), _among(lane, 0, 1, -1) if across else None)
        dtype = self.problem.operands[name].dtype
        known = (dtype.itemsize,) if name == "out" and not self.problem.per_row else (dtype.itemsize, 0)
        step_kind = _among(step, *known, self.interleaved * dtype.itemsize)
        lane_kind = _among(lane, *known[: 1 if name == "out" else 2]) if across else None
        return Walker(name, dtypes.name_of(dtype), dtype.itemsize, not dtype.isnative, step_kind, lane_kind)

    def _numbers(self) -> dict[str, int]:
        segments = self.arrangement.segment_axes
        entries = (self.block if self.staged else self.length) * least(self.capacity, self.rows)
        claims = self.units * (self.blocks if self.staged else 1)
        numbers = {
            "claim": most(1, least(CLAIM_ENTRIES // entries, claims // (8 * self.threads))),
            "rows": self.rows,
            "capacity": self.capacity,
            "run": self.run,
            "block": self.block,
            "blocks_per_run": self.blocks_per_run,
            "blocks": self.blocks,
            "stash_row": self._stash_row(),
            "stash_block": self._stash_block(),
            "stash_layer": self._stash_block() * self.blocks,
            "stash_unit": self._stash_unit(self.stashed) if self.staged or self._stash_copies() > 1 else 0,
            "partials_block": math.prod(self.problem.row_shape) * RECORD_BYTES,
        }
        numbers |= {f"unit{position}": length for position, length in enumerate(self.unit_extents)}
        numbers |= {f"segment{position}": self.shape[axis] for position, axis in enumerate(segments)}
        axes = {"step": self.arrangement.run_axes, "lane": self.groups[self.lane_axis]}
        axes |= {f"unit{position}": group for position, group in enumerate(self.groups)}
        axes |= {f"segment{position}": (axis,) for position, axis in enumerate(segments)}
        for name, strides in self.strides.items():
            numbers |= {f"{name}.{label}": _stride(strides, group) for label, group in axes.items()}
            numbers[f"{name}.ahead"] = self._ahead(numbers[f"{name}.step"], numbers[f"{name}.lane"])
        return numbers

    def _ahead(self, step: int, lane: int) -> int:
        """How far ahead of a walker to prefetch."""
        if self.pattern != "columns":
            # A whole number of rows ahead, the entries that a causal mask keeps are much the same.
            return PREFETCH_BYTES // lane * lane if 0 < lane <= PREFETCH_BYTES else PREFETCH_BYTES
        strip = least(self.capacity, self.rows) * abs(lane)
        if self.length * strip <= 2 * self.thresholds.unit_bytes and self.rows > self.capacity:
            return self.capacity * lane
        return step * STEPS * most(1, PREFETCH_BYTES // most(1, STEPS * strip))


def _stride(strides: Shape, axes: Shape) -> int:
    return strides[axes[-1]] if axes else 0


def _among(stride: int, *known: int) -> int | None:
    return next((one for one in known if stride == one), None)
