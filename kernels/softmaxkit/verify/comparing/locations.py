"""Where the errors lie: along each axis, and as pictures."""

import math
import threading

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.sources import Region, Shape, shape_of
from softmaxkit.verify.comparing.slabs import Grid, Slab, Tile, places
from softmaxkit.verify.records import Cluster, Maps

MOST_MARKS = 1 << 20  # along an axis; on a longer one, neighbours share a mark
MOST_CELLS = (192, 192)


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


class Canvas:
    """Every entry is under some cell, so a lone failure shows."""

    def __init__(self, grid: Grid) -> None:
        self.along = tuple(length if axis in grid.axes else 1 for axis, length in enumerate(grid.shape))
        self.extent = (math.prod(grid.row_shape), math.prod(self.along))
        self.cells = tuple(map(min, self.extent, MOST_CELLS))
        self.maps = Maps(*(np.full(self.cells, -np.inf) for _ in Maps._fields))
        self._lock = threading.Lock()

    def paint(self, slab: Slab, tile: Tile) -> None:
        positions = places(tile.region, self.along).transpose(tile.order).ravel()
        (row_starts, rows), (starts, columns) = self._runs(slab.row_numbers, 0), self._runs(positions, 1)
        for name, picture in zip(Maps._fields, self.maps, strict=True):
            with np.errstate(invalid="ignore"):
                narrow = np.maximum.reduceat(tile[name].astype(np.float64, copy=False), starts, 1)
                small = np.maximum.reduceat(narrow.transpose(0, 2, 1).reshape(-1, len(starts)), row_starts, 0)
                with self._lock:
                    np.maximum.at(picture, (rows[:, None], columns), small)

    def _runs(self, numbers: Array, side: int) -> tuple[Array, Array]:
        """Where each run of neighbours under one cell starts, and that cell."""
        cells = numbers * self.cells[side] // self.extent[side]
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        return starts, cells[starts]
