"""An engine's error against the reference, by the documented measure, on a sample of whole rows."""

import math

import numpy as np

from softmaxkit import dtypes, reference, tiles
from softmaxkit.dtypes import Array
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import InMemory, Region, broadcast_region, origin_of, read_under

TILE_ENTRIES = 1 << 17
SAMPLE_ENTRIES = 1 << 20


class Yardstick:
    def __init__(self, problem: Problem, arrays: Arrays) -> None:
        shape, order = problem.shape, problem.order
        row = tuple(length if axis in problem.axes else 1 for axis, length in enumerate(shape))
        tile = tiles.grow(row, shape, order, TILE_ENTRIES)
        everywhere = list(tiles.regions(shape, tile, order))
        picks = np.linspace(len(everywhere) - 1, 0, min(len(everywhere), max(1, SAMPLE_ENTRIES // math.prod(tile))))
        chosen = [everywhere[round(pick)] for pick in picks]
        self.regions = [broadcast_region(region, problem.operands["out"].shape) for region in chosen]  # of the result
        self._exact = [_exact_and_size(problem, arrays, region) for region in chosen]
        self._limits = dtypes.limits(problem.out_dtype)
        self._floor = float(
            self._limits.smallest_subnormal if problem.out_dtype == dtypes.F16 else 2 * self._limits.tiny
        )

    def _agrees_on_non_finite(self, parts: list[Array]) -> bool:
        with np.errstate(all="ignore"):
            pairs = [(part, exact.astype(part.dtype)) for part, (exact, _) in zip(parts, self._exact, strict=True)]
            return all(
                np.array_equal(test(part), test(exact)) for part, exact in pairs for test in (np.isnan, np.isinf)
            )

    def error(self, parts: list[Array]) -> float:
        """The worst, in eps of the result's type."""
        if not self._agrees_on_non_finite(parts):
            return math.inf
        return max(self._worst(part.astype(np.float64), *exact) for part, exact in zip(parts, self._exact, strict=True))

    def _worst(self, observed: Array, exact: Array, size: Array) -> float:
        with np.errstate(all="ignore"):
            excess = np.where(np.isfinite(observed), abs(observed - exact) - self._floor, 0.0)
            return float(np.where(excess > 0, excess / size, 0.0).max()) / float(self._limits.eps)


def _exact_and_size(problem: Problem, arrays: Arrays, region: Region) -> tuple[Array, Array]:
    parts = {name: read_under(InMemory(array), region) for name, array in arrays.items()}
    tile, origin = problem.tile(parts), origin_of(region)
    over_rows = reference.over_whole_rows(tile)
    exact = reference.evaluate(tile, parts, origin, over_rows)
    if problem.backward:
        return exact, reference.gradient_size(tile, parts, origin, over_rows)
    return exact, abs(exact) + problem.per_row  # a sum near 1 has a logarithm near 0
