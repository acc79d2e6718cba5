"""A few failing rows as a problem of their own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import BOOL, Array, DType
from softmaxkit.operands import DROPPING, OPERANDS
from softmaxkit.options import Options
from softmaxkit.sources import Region, Shape, Source, compact_strides, read_under, shape_of
from softmaxkit.verify.check.walk import Walk

MOST_ROWS = 4
MOST_ENTRIES = 1 << 20  # in more than one row


class Reproduction(NamedTuple):
    rows: tuple[Shape, ...]  # where each came from
    options: Options
    tensors: dict[str, Source]  # the inputs and `observed`. Lengths, causal and window are folded into the mask


def reproduce(check: Walk, failing_rows: Sequence[Shape], most_rows: int = MOST_ROWS) -> Reproduction:
    problem, sources = check.judge.problem, check.judge.sources
    rows = tuple(failing_rows[: max(1, min(most_rows, MOST_ENTRIES // problem.row_length))])
    picked = partial(_Picked, rows, problem.axes)
    lengths = tuple(problem.shape[axis] for axis in problem.axes)
    tensors: dict[str, Source] = {}
    for name, source in {**sources, "observed": check.observed}.items():
        extent = OPERANDS[name].extent if name in OPERANDS else "result" if not problem.backward else "x"
        per_row = extent == "row" or (extent == "result" and problem.operation.per_row)
        if name not in DROPPING:
            tensors[name] = picked(
                (1,) * len(lengths) if per_row else lengths, source.dtype, partial(read_under, source)
            )
    if problem.drops:
        tensors["mask"] = picked(lengths, BOOL, partial(check.judge.kept, sources))
    axis = tuple(range(1, 1 + len(lengths)))
    return Reproduction(rows, replace(check.options, axis=axis, flatten=False, causal=False, window=None), tensors)


class _Picked:
    """Some rows of a tensor, one after the other."""

    def __init__(
        self, rows: Sequence[Shape], axes: Shape, lengths: Shape, dtype: DType, read: Callable[[Region], Array]
    ) -> None:
        self.rows, self.axes, self._read = rows, axes, read
        self.shape, self.dtype = (len(rows), *lengths), dtypes.in_native_order(dtype)
        self.strides = compact_strides(self.shape, self.dtype.itemsize)

    def read(self, region: Region) -> Array:
        along = dict(zip(self.axes, region[1:], strict=True))
        parts = [
            tuple(along.get(axis, slice(at, at + 1)) for axis, at in enumerate(row)) for row in self.rows[region[0]]
        ]
        values = [np.broadcast_to(self._read(part), shape_of(part)) for part in parts]
        return np.array(values, self.dtype).reshape(shape_of(region))
