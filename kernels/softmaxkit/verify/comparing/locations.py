"""Where the errors lie: along each axis, and as pictures."""

import math
import threading

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.sources import Region, Shape, shape_of
from softmaxkit.verify.comparing.slabs import Grid, Slab, Tile, places
from softmaxkit.verify.records import Cluster, Maps, Positions

MOST_MARKS = 1 << 25  # along an axis; on a longer one, neighbours share a mark
MOST_RANGES = 10_000  # on one axis
MOST_CELLS, MOST_HEAD_CELLS, MOST_HEADS = 192, 64, 128
ATTENTION_AXES = ("batches", "heads", "queries", "keys")


class Marks:
    """The positions on each axis at which something fails."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._marks: dict[int, Array] = {}
        self._ends: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def add_entries(self, tile: Tile, failing: Array) -> None:
        self._add(tile.region, tile.groups[1], np.asarray(failing.any((0, 2))))

    def add_rows(self, slab: Slab, failing: Array) -> None:
        self._add(slab.region, tuple(axis for axis in self.grid.order if axis not in self.grid.axes), failing)

    def clusters(self) -> tuple[Cluster, ...]:
        return tuple(
            Cluster(axis, self.grid.shape[axis], *self._ends[axis], float(marks.mean()))
            for axis, marks in sorted(self._marks.items())
            if len(marks) > 1
        )

    def where(self) -> tuple[Positions, ...]:
        shape, found = self.grid.shape, []
        for axis, marks in sorted(self._marks.items()):
            step = -(-shape[axis] // MOST_MARKS)
            ranges, period = _ranges(marks)
            ends = np.minimum(ranges[:MOST_RANGES] * step + [0, step - 1], shape[axis] - 1).tolist()
            failing = min(shape[axis], int(np.count_nonzero(marks)) * step)
            name = _axis_name(self.grid, axis)
            found.append(Positions(axis, name, shape[axis], failing, tuple(map(tuple, ends)), period and period * step))
        return tuple(one for one in found if one.length > 1)

    def _add(self, region: Region, axes: Shape, failing: Array) -> None:
        failing = failing.reshape([shape_of(region)[axis] for axis in axes])
        for number, axis in enumerate(axes):
            others = tuple(other for other in range(len(axes)) if other != number)
            positions = np.flatnonzero(failing.any(others)) + region[axis].start
            step = -(-self.grid.shape[axis] // MOST_MARKS)
            with self._lock:
                if axis not in self._marks:
                    self._marks[axis] = np.zeros(-(-self.grid.shape[axis] // step), bool)
                self._marks[axis][positions // step if step > 1 else positions] = True
                ends = (int(positions[0]), int(positions[-1]), *self._ends.get(axis, ()))
                self._ends[axis] = min(ends), max(ends)


def is_attention(grid: Grid) -> bool:
    return len(grid.shape) == 4 and grid.axes == (3,)


def _axis_name(grid: Grid, axis: int) -> str:
    if grid.names:
        return grid.names[axis]
    if len(grid.shape) <= 2 and len(grid.axes) == 1:
        return "entries" if axis in grid.axes else "rows"
    return ATTENTION_AXES[axis] if is_attention(grid) else f"axis {axis}:"


def _ranges(marks: Array) -> tuple[Array, int | None]:
    """The first and last of each run of marks and, if the same runs come at least four times, their period."""
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2) - [0, 1]
    for period in (edges[2:10, 0] - edges[1:2, 0]).tolist() if len(edges) > 3 else ():
        if 4 * period <= len(marks) and (marks[period:] == marks[:-period]).all():
            return _ranges(marks[:period])[0], period
    return edges, None


class Canvas:
    """Every entry is under some cell, so a lone failure shows."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.along = tuple(length if axis in grid.axes else 1 for axis, length in enumerate(grid.shape))
        extent = math.prod(grid.row_shape), math.prod(self.along)
        cells = [min(length, MOST_CELLS) for length in extent]
        heads = None
        if is_attention(grid) and 1 < grid.shape[1] <= MOST_HEADS:
            heads = np.zeros([grid.shape[1], *(min(length, MOST_HEAD_CELLS) for length in grid.shape[2:])])
        self.maps = Maps(np.full(cells, -np.inf), np.full(cells, -np.inf), np.full(cells, -np.inf), extent, heads)
        self._lock = threading.Lock()

    def paint(self, slab: Slab, tile: Tile) -> None:
        maps, rows, positions = (
            self.maps,
            slab.row_numbers,
            places(tile.region, self.along).transpose(tile.order).ravel(),
        )
        for name, picture in (("expected", maps.expected), ("observed", maps.observed), ("share", maps.share)):
            height, width = picture.shape
            self._raise(picture, tile[name], rows * height // maps.extent[0], positions * width // maps.extent[1])
        if maps.heads is not None:
            (count, height, width), (head, query) = maps.heads.shape, np.divmod(rows, self.grid.shape[2])
            lines = head % count * height + query * height // self.grid.shape[2]
            self._raise(maps.heads.reshape(-1, width), tile["share"], lines, positions * width // maps.extent[1])

    def _raise(self, picture: Array, values: Array, lines: Array, columns: Array) -> None:
        """`lines` is the picture's for each row, and `columns` its for each position."""
        row_starts, starts = (np.flatnonzero(np.diff(cells, prepend=-1)) for cells in (lines, columns))
        with np.errstate(invalid="ignore"):
            narrow = np.maximum.reduceat(values.astype(np.float64, copy=False), starts, 1)
            small = np.maximum.reduceat(narrow.transpose(0, 2, 1).reshape(-1, len(starts)), row_starts, 0)
            with self._lock:
                np.maximum.at(picture, (lines[row_starts, None], columns[starts]), small)
