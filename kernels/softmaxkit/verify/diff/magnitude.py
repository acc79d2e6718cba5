"""The size of a tensor's ordinary values, from a sample: what `diff`'s absolute allowance follows."""

import math
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.sources import Region, Source, read_under, shape_of
from softmaxkit.verify.comparing import glimpses
from softmaxkit.verify.comparing.glimpses import BOX_ENTRIES

ENOUGH = 256  # values that are neither 0 nor a fill. A sparse tensor is sampled again until it gives these
CROWD, CROWD_WIDTH = 0.05, 0.03  # a fill is this share of the values within this distance; a normal has 1.5%
MOST_DECILES = 16.0  # in the magnitude, in case most values are large ones; a normal median is 5.4 first deciles
FILL_RATIO = 4.0  # a crowd this far above the median is a fill


class Magnitude(NamedTuple):
    median: float  # of |a|, without zeros, infinities and fills
    fills_from: float  # values of this size and above may be fills


def magnitude_of(source: Source, rows: Source | None) -> Magnitude:
    """It depends on the values and the shape alone: not on the order in memory, the tiles or the threads."""
    entries, size = BOX_ENTRIES, math.prod(source.shape)
    while True:
        boxes = glimpses.boxes(source.shape, entries)
        sizes = np.sort(np.concatenate([_sizes(source, rows, box) for box in boxes]))
        if len(sizes) >= ENOUGH or sum(math.prod(shape_of(box)) for box in boxes) == size:
            return _without_crowds(sizes)
        entries *= 32


def _sizes(source: Source, rows: Source | None, box: Region) -> Array:
    with np.errstate(invalid="ignore"):
        values = source.read(box).astype(np.float64)
    ordinary = (values > HIGHEST_FILL) & (values < np.inf) & (values != 0)
    sizes: Array = np.abs(values[ordinary if rows is None else ordinary & read_under(rows, box)])
    return sizes[:: 1 + len(sizes) // (4 * BOX_ENTRIES)]


def _without_crowds(rising: Array) -> Magnitude:
    """A fill that was scaled, or added to a score, can have any size: it shows as many values that nearly agree."""
    with np.errstate(over="ignore"):
        low, high = (np.searchsorted(rising, rising * (1 + side * CROWD_WIDTH)) for side in (-1, 1))
    crowded = high - low >= max(2, CROWD * len(rising))
    others = rising[~crowded]
    # Small or coarse tensors have crowds among their ordinary values too.
    ceiling = FILL_RATIO * float(_quantile(others, 0.5) if len(others) else rising.min(initial=0.0))
    fills = crowded & (rising > ceiling)
    ordinary = rising[~fills]
    median = min(_quantile(ordinary, 0.5), MOST_DECILES * _quantile(ordinary, 0.1))
    return Magnitude(median, float(rising[fills].min(initial=np.inf)) * (1 - CROWD_WIDTH))


def _quantile(rising: Array, fraction: float) -> float:
    """The lower one, so that one huge value of two doesn't count."""
    return float(rising[int((len(rising) - 1) * fraction)]) if len(rising) else 0.0
