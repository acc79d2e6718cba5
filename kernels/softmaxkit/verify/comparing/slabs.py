"""Slabs of whole rows, which expressions sweep over. A slab too large for memory is read again for each sweep."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from softmaxkit import dtypes, imports, tiles
from softmaxkit.dtypes import Array
from softmaxkit.jit import interpreter
from softmaxkit.jit.expressions import PER_ENTRY, Expression, Room, fresh_room
from softmaxkit.sources import Region, Shape, Source, broadcast_region, read_under, shape_of
from softmaxkit.streaming import Progress, unwatched

Rows = dict[str, Array]  # flat, one f64 for each row of a slab
Readers = Mapping[str, Callable[[Region], Array]]  # by operand; what they return broadcasts to the region

MOST_INTERPRETED = 1 << 14  # entries of a tensor that NumPy finishes sooner than a kernel loads
SHORTEST_RUN = 16  # entries that must lie together, along or across rows, to fill the widest vectors


def working_bytes(row_length: int) -> int:
    """What sweeping needs for each entry beside the operands: rearranged copies, shares, and each row's terms."""
    return 32 + 256 // max(row_length, 1)


class Grid(NamedTuple):
    """How a tensor is cut into rows and tiles."""

    shape: Shape
    axes: Shape  # along a row
    order: Shape  # of the axes in memory, slowest first
    tile: Shape
    threads: int = 1
    compiled: bool = False
    names: tuple[str, ...] = ()  # of the axes, for reports

    @property
    def row_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(self.shape))

    def collapsed(self) -> Grid:
        """Of one value for each row."""
        tile = tuple(1 if axis in self.axes else length for axis, length in enumerate(self.tile))
        return self._replace(shape=self.row_shape, tile=tile)

    def walk[Outcome](
        self,
        readers: Readers,
        numbers: Mapping[str, float],
        work: Callable[[Slab], Outcome],
        progress: Progress = unwatched,
    ) -> Iterator[Outcome]:
        """`work` on each slab. Threads share out the slabs or, if those are few, each slab's tiles."""
        whole = tuple(self.shape[axis] if axis in self.axes else step for axis, step in enumerate(self.tile))
        count = tiles.count(self.shape, whole)
        within = self.threads if whole != self.tile and count < 4 * self.threads else 1
        outcomes = tiles.walk(
            tiles.regions(self.shape, whole, self.order),
            lambda region: work(Slab(self, region, readers, numbers, within)),
            min(count, self.threads // within),
        )
        for done, outcome in enumerate(outcomes, 1):
            progress(done / count)
            yield outcome


class Tile:
    """A region's operands, each read once and laid out as [outer, along the row, inner]."""

    def __init__(self, grid: Grid, region: Region, readers: Readers) -> None:
        self.grid, self.region, self.readers = grid, region, readers
        self.lengths = shape_of(region)
        self.groups = _group_axes(grid, self.lengths)
        self.order = sum(self.groups, ())
        outer, along, inner = (math.prod(self.lengths[axis] for axis in group) for group in self.groups)
        self.shape = (outer, along, inner)
        self._operands: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._operands:
            values = self.readers[name](self.region)
            if values.shape != self.lengths:
                values = np.broadcast_to(values, self.lengths)
            self._operands[name] = self._compact(values.transpose(self.order)).reshape(self.shape)
        return self._operands[name]

    def _compact(self, values: Array) -> Array:
        if values.flags.c_contiguous or not self.grid.compiled:
            return np.ascontiguousarray(values, dtypes.in_native_order(values.dtype))
        with imports.guarded():
            from softmaxkit.jit import copying  # LLVM is slow to import, and small tensors need none

        compact = np.empty(values.shape, dtypes.in_native_order(values.dtype))
        copying.copy(values, compact)
        return compact

    def __setitem__(self, name: str, values: Array) -> None:
        self._operands[name] = values

    def restored(self, values: Array) -> Array:
        """Values for each entry, back on the tensor's axes."""
        return values.reshape([self.lengths[axis] for axis in self.order]).transpose(_inverse(self.order))

    def index_of(self, place: int) -> Shape:
        """The tensor's index of the entry at a flat place in an operand."""
        index = [part.start for part in self.region]
        for axis in reversed(self.order):
            place, offset = divmod(place, self.lengths[axis])
            index[axis] += offset
        return tuple(index)


def _inverse(order: Shape) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _group_axes(grid: Grid, lengths: Shape) -> tuple[Shape, Shape, Shape]:
    """The axes before, along and after the rows: as they lie in memory, unless that makes for short runs."""
    along = tuple(axis for axis in grid.order if axis in grid.axes)
    across = tuple(axis for axis in grid.order if axis not in grid.axes)
    first = grid.order.index(along[0])
    if grid.order[first : first + len(along)] == along:
        after = across[first:]
        if math.prod(lengths[axis] for axis in after) >= SHORTEST_RUN:
            return across[:first], along, after
    if math.prod(lengths[axis] for axis in along) >= SHORTEST_RUN:
        return across, along, ()
    return (), along, across


class Slab:
    """Whole rows, in the order of memory. `rows` holds what the sweeps have found so far, for the next to use."""

    def __init__(self, grid: Grid, region: Region, readers: Readers, numbers: Mapping[str, float], threads: int):
        self.grid, self.region, self.readers, self.numbers, self.threads = grid, region, readers, numbers, threads
        self.rows: Rows = {}
        self.lengths = tuple(1 if axis in grid.axes else length for axis, length in enumerate(shape_of(region)))
        self.row_count = math.prod(self.lengths)
        whole = all(grid.tile[axis] >= grid.shape[axis] for axis in grid.axes)
        self._held = Tile(grid, region, readers) if whole else None

    def collapsed(self) -> Slab:
        """The same rows, and what is known of them, with one entry each."""
        grid = self.grid.collapsed()
        slab = Slab(grid, broadcast_region(self.region, grid.shape), self.readers, self.numbers, 1)
        slab.rows = self.rows
        return slab

    def per_row(self, source: Source) -> Array:
        """A tensor that broadcasts to one value per row."""
        return self.flat(read_under(source, self.region))

    @cached_property
    def row_numbers(self) -> Array:
        """Each row's place among all of the tensor's, in C order."""
        return self.flat(places(self.region, self.grid.row_shape))

    def sweep(self, expression: Expression, form: Hashable, narrow: bool = False) -> None:
        self.visit(expression, form, lambda tile, terms: None, (lambda terms: True) if narrow else None)

    def visit[Outcome](
        self,
        expression: Expression,
        form: Hashable,
        look: Callable[[Tile, Rows], Outcome],
        suffices: Callable[[Rows], bool] | None = None,
    ) -> list[Outcome]:
        """Sweep, and call `look` with each tile and its terms. A narrow sweep's terms serve where they suffice."""
        signature = interpreter.signature_of(expression, form)

        def work(region: Region) -> tuple[Rows, Outcome]:
            tile = self._held or Tile(self.grid, region, self.readers)
            terms = self.evaluate(expression, form, tile, narrow=suffices is not None)
            if suffices and self._compiles(tile) and not suffices(terms):
                terms = self.evaluate(expression, form, tile)
            return {name: terms[name] for name, kind in signature.terms if kind not in PER_ENTRY}, look(tile, terms)

        parts = tiles.walk(self._regions(), work, self.threads)
        totals, first = next(parts)
        outcomes, kinds = [first], dict(signature.terms)
        for terms, outcome in parts:
            with np.errstate(all="ignore"):
                for name, total in totals.items():
                    (np.fmax if kinds[name] == "most" else np.add)(total, terms[name], out=total)
            outcomes.append(outcome)
        self.rows.update(totals)
        return outcomes

    def evaluate(self, expression: Expression, form: Hashable, tile: Tile, narrow: bool = False) -> Rows:
        operands = {name: tile[name] for name in interpreter.signature_of(expression, form).entries}
        return evaluate(expression, form, tile.shape, operands, self.rows, self.numbers, self._compiles(tile), narrow)

    def in_c_order(self, values: Array) -> Array:
        """Values for each row, as the tensor's indices count them."""
        order = self.grid.order
        return values.reshape([self.lengths[axis] for axis in order]).transpose(_inverse(order)).ravel()

    def rows_at(self, positions: Array) -> list[Shape]:
        """The index of the first entry of each row at these positions in C order."""
        if not len(positions):
            return []
        offsets = np.unravel_index(positions, self.lengths)
        return list(
            zip(*((at + part.start).tolist() for at, part in zip(offsets, self.region, strict=True)), strict=True)
        )

    def _compiles(self, tile: Tile) -> bool:
        return self.grid.compiled and max(tile.shape[1:]) >= SHORTEST_RUN

    def _regions(self) -> Iterator[Region]:
        if self._held:
            yield self.region
            return
        for part in tiles.regions(shape_of(self.region), self.grid.tile, self.grid.order):
            yield tuple(part[axis] if axis in self.grid.axes else own for axis, own in enumerate(self.region))

    def flat(self, values: Array) -> Array:
        """Values that broadcast to one per row, in the order of `rows`."""
        full = values if values.shape == self.lengths else np.broadcast_to(values, self.lengths)
        return full.transpose(self.grid.order).ravel()


def evaluate(
    expression: Expression,
    form: Hashable,
    shape: tuple[int, int, int],
    operands: Mapping[str, Array],
    rows: Rows,
    numbers: Mapping[str, float],
    compiled: bool,
    narrow: bool = False,
    room: Room = fresh_room,
) -> Rows:
    """One sweep over compact operands, by generated code or by NumPy."""
    if not compiled:
        return interpreter.evaluate(expression, form, shape, operands, rows, numbers)
    with imports.guarded():
        from softmaxkit.jit import sweeps  # LLVM is slow to import, and small tensors need none

    signature = interpreter.signature_of(expression, form)
    return sweeps.evaluate(expression, form, signature, shape, operands, rows, numbers, narrow, room)


def places(region: Region, shape: Shape) -> Array:
    """The C-order place in `shape` of each entry of the region. Axes on which `shape` has length 1 don't count."""
    place = np.zeros((), np.int64)
    for part, length in zip(region, shape, strict=True):
        place = place[..., None] if length == 1 else place[..., None] * length + np.arange(part.start, part.stop)
    return place
