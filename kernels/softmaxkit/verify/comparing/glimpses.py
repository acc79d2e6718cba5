"""Quick looks at a tensor, before it is walked: they depend on its values and shape, and not on its order in memory."""

import math
from typing import NamedTuple

import numpy as np

from softmaxkit import dtypes, tiles
from softmaxkit.dtypes import Array
from softmaxkit.sources import Region, Shape, Source
from softmaxkit.verify import precision
from softmaxkit.verify.comparing.tally import spread
from softmaxkit.verify.precision import Precision

BOXES, BOX_ENTRIES = 64, 512
FIRST_ENTRIES, FIRST_SIZES = 64, 16  # so many different values off every grid end the search


def boxes(shape: Shape, entries: int = BOX_ENTRIES) -> list[Region]:
    """Regions that hold about `BOXES` times `entries`, from all over the tensor."""
    box = _box(shape, min(entries, tiles.CACHED_ENTRIES // 8))
    counts = [-(-length // step) for length, step in zip(shape, box, strict=True)]
    chosen = spread(math.prod(counts), BOXES * entries / math.prod(shape))
    corners = np.transpose(np.unravel_index(chosen, counts)) * box
    ends = np.minimum(corners + box, shape)
    return [
        tuple(map(slice, corner, end, strict=False))
        for corner, end in zip(corners.tolist(), ends.tolist(), strict=True)
    ]


def _box(shape: Shape, entries: int) -> Shape:
    return tiles.grow((1,) * len(shape), shape, tuple(range(len(shape))), entries)


class Found(NamedTuple):
    """A precision that a tensor's values show, and that is coarser than their type's."""

    precision: Precision
    is_proven: bool  # Only then may a verdict assume it. Otherwise it can only explain a failure.


def found_precision(source: Source) -> Found | None:
    """Return the grid that a sample of the values lies on, if it is coarser than their type's."""
    if not dtypes.is_float(source.dtype):
        return None
    last = tuple(
        slice(end - step, end) for end, step in zip(source.shape, _box(source.shape, FIRST_ENTRIES), strict=True)
    )
    sizes = precision.telling_sizes(source.read(last))
    if len(sizes) >= FIRST_SIZES and source.dtype.itemsize > 2 and not precision.shown_by(sizes, source.dtype):
        return None
    if math.prod(source.shape) > FIRST_ENTRIES:
        sizes = precision.telling_sizes(np.concatenate([source.read(box).ravel() for box in boxes(source.shape)]))
    proven = precision.proven_by(sizes, source.dtype)
    shown = proven or precision.shown_by(sizes, source.dtype)
    return shown and Found(shown, proven is not None)


class OnGrid:
    """A source that was found to hold a narrower float type. `holds` says whether all that was read does."""

    def __init__(self, source: Source, found: Precision) -> None:
        self.source, self.shape, self.dtype, self.strides = source, source.shape, source.dtype, source.strides
        spare_bits = round(math.log2(found.eps / precision.precision_of(source.dtype).eps))
        self._spare, self.holds = (1 << max(spare_bits, 0)) - 1, True

    def read(self, region: Region) -> Array:
        values = self.source.read(region)
        bits = values.view(np.dtype(f"u{self.dtype.itemsize}").newbyteorder(values.dtype.byteorder))
        if int(np.bitwise_or.reduce(bits, None)) & self._spare:
            self.holds = False
        return values
