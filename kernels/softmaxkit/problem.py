"""What is asked for: shapes, strides, dtypes and options, never buffers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from softmaxkit.dtypes import Array, DType
from softmaxkit.operations import Operation
from softmaxkit.options import Options
from softmaxkit.sources import Shape, Tensor, allocate, compact_strides, memory_order
from softmaxkit.tracing import log

Arrays = Mapping[str, Array]  # by the names of operands, and "out"


class Strided(NamedTuple):
    """A tensor's description, laid on x's axes. Where it is broadcast, its length is 1 and its stride 0."""

    shape: Shape
    dtype: DType
    strides: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> Strided:
        pairs = zip(tensor.strides, tensor.shape, strict=True)
        return cls(tensor.shape, tensor.dtype, tuple(stride * (length > 1) for stride, length in pairs))

    @classmethod
    def compact(cls, shape: Shape, dtype: DType, order: Shape) -> Strided:
        return cls.of(cls(shape, dtype, compact_strides(shape, dtype.itemsize, order)))


class Ramp(NamedTuple):
    """A count that is linear in an entry's index. Entries are kept where it is below 0.

    The ramp named `lengths` is instead held below that operand. One named `padding` also zeroes the result.
    """

    start: int
    steps: Shape

    def at(self, index: Shape) -> int:
        return self.start + sum(step * position for step, position in zip(self.steps, index, strict=True))


@dataclass(frozen=True, eq=False)
class Problem:
    """A validated computation, on stored axes. `softmaxkit.binding.bind` makes one."""

    options: Options
    axes: Shape  # reduced together, ascending, not always adjacent
    operands: Mapping[str, Strided]
    ramps: Mapping[str, Ramp]
    row_length: int  # of a whole row, without padding lanes
    compute_dtype: DType
    result_shape: Shape  # as the user sees it, which may lack axes of length 1
    parent: Problem | None = None  # of a tile: the problem that fixes its order of summation

    @property
    def shape(self) -> Shape:
        return self.operands["x"].shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_shape(self) -> Shape:
        """The shape of one value per row."""
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(self.shape))

    @property
    def out_dtype(self) -> DType:
        return self.operands["out"].dtype

    @property
    def backward(self) -> bool:
        return "dy" in self.operands

    @property
    def operation(self) -> Operation:
        return self.options.operation

    @property
    def per_row(self) -> bool:
        """Whether `out` has one value for each row."""
        return self.operation.per_row and not self.backward

    @property
    def takes_logits(self) -> bool:
        """Whether x holds logits, rather than a saved output."""
        return self.options.from_logits or not (self.backward and self.operation.from_output)

    @property
    def drops(self) -> bool:
        return bool(self.ramps) or "mask" in self.operands

    @property
    def empty_fill(self) -> float:
        """The forward result in an empty row."""
        if self.options.empty_rows == "uniform" and self.row_length and not self.operation.per_row:
            return -log(self.row_length) if self.operation.logarithmic else 1 / self.row_length
        return math.nan if self.options.empty_rows == "nan" else self.operation.nothing

    @cached_property
    def order(self) -> Shape:
        """Axes from the slowest to the fastest in x's memory."""
        return self.parent.order if self.parent else memory_order(self.operands["x"])

    def allocate(self) -> Array:
        """An array for the result, laid out as x is."""
        return allocate(self.operands["out"].shape, self.out_dtype, self.order)

    def tile(self, tensors: Mapping[str, Tensor]) -> Problem:
        """The same computation on a region. Ramps stay as they are: kernels are told the region's origin."""
        operands = {name: Strided.of(tensor) for name, tensor in tensors.items()}
        return replace(self, operands=operands, parent=self.parent or self)

    def with_operands(self, **operands: Strided) -> Problem:
        return replace(self, operands={**self.operands, **operands})
