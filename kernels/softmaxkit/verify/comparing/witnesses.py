"""Picks the few rows that a diagnosis replays."""

import heapq
import math
import threading

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.sources import Shape
from softmaxkit.verify.comparing.slabs import Slab
from softmaxkit.verify.comparing.tally import largest_places

WORST, SPREAD = 8, 24


class Witnesses:
    def __init__(self, of_passing: bool = True) -> None:
        self.of_passing = of_passing
        self._worst: list[tuple[float, Shape]] = []
        self._spread: dict[bool, list[Shape]] = {False: [], True: []}  # by whether they fail
        self.first_failing: Shape | None = None
        self.last_passing: Shape | None = None
        self._lock = threading.Lock()

    def add(self, slab: Slab, counted: Array | None, share: Array) -> None:
        if not (self.of_passing or (share > 1).any()):
            return
        share = slab.in_c_order(share if counted is None else np.where(counted, share, np.nan))
        failing, passing = np.flatnonzero(share > 1), np.flatnonzero(share <= 1)
        worst = failing[largest_places(share[failing], WORST)]
        ranked = list(zip((-share[worst]).tolist(), slab.rows_at(worst), strict=True))
        most = min(SPREAD, 2 + 4 * SPREAD * slab.row_count // math.prod(slab.grid.row_shape))
        failed, passed = slab.rows_at(_evenly(failing, SPREAD)), slab.rows_at(_evenly(passing, most))
        with self._lock:
            self._worst = sorted([*self._worst, *ranked])[:WORST]
            self.first_failing = min(filter(None, [self.first_failing, *failed[:1]]), default=None)
            self.last_passing = max(filter(None, [self.last_passing, *passed[-1:]]), default=None)
            for fails, rows in ((True, failed), (False, passed)):
                # Choosing by hash keeps an even spread, in whatever order the slabs come.
                self._spread[fails] = heapq.nsmallest(SPREAD, [*self._spread[fails], *rows], key=hash)

    @property
    def failing(self) -> tuple[Shape, ...]:
        rows = [*(row for _, row in self._worst), self.first_failing, *sorted(self._spread[True])]
        return tuple(dict.fromkeys(filter(None, rows)))

    @property
    def passing(self) -> tuple[Shape, ...]:
        return tuple(sorted(self._spread[False]))


def _evenly(positions: Array, count: int) -> Array:
    """Some of them, with the first and the last."""
    if len(positions) <= count:
        return positions
    return positions[[math.floor(step * (len(positions) - 1) / (count - 1)) for step in range(count)]]
