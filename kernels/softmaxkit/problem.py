"""What is asked for: shapes, strides, dtypes and options, never buffers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from softmaxkit.dtypes import Array, DType
from softmaxkit.options import Options
from softmaxkit.sources import Shape, Tensor, allocate, compact_strides, memory_order
from softmaxkit.system import cached_property

Arrays = Mapping[str, Array]  # by operand: x, dy, mask, bias, lengths, sinks, add_to, out


class Operand(NamedTuple):
    """A tensor laid on x's axes. Where it is broadcast, its length is 1 and its stride 0."""

    shape: Shape
    dtype: DType
    strides: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> "Operand":
        pairs = zip(tensor.strides, tensor.shape, strict=True)
        return cls(tensor.shape, tensor.dtype, tuple(stride * (length > 1) for stride, length in pairs))

    @classmethod
    def compact(cls, shape: Shape, dtype: DType, order: Shape) -> "Operand":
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
    operands: Mapping[str, Operand]
    ramps: Mapping[str, Ramp]
    row_length: int  # of a whole row, without padding lanes
    compute_dtype: DType
    parent: "Problem | None" = None  # of a tile: the problem that fixes its order of summation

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
    def takes_logits(self) -> bool:
        """Whether x holds logits, rather than a saved output."""
        return self.options.from_logits or not self.backward

    @property
    def drops(self) -> bool:
        return bool(self.ramps) or "mask" in self.operands

    @property
    def empty_fill(self) -> float:
        """The forward result in an empty row."""
        fill = {"zero": 0.0, "nan": math.nan, "uniform": 1 / self.row_length}[self.options.empty_rows]
        return (math.log(fill) if fill else -math.inf) if self.options.logarithm else fill

    @cached_property
    def order(self) -> Shape:
        """Axes from the slowest to the fastest in x's memory."""
        return self.parent.order if self.parent else memory_order(self.operands["x"])

    def allocate(self) -> Array:
        """An array for the result, laid out as x is."""
        return allocate(self.shape, self.out_dtype, self.order)

    def tile(self, tensors: Mapping[str, Tensor]) -> "Problem":
        """The same computation on a region. Ramps stay as they are: kernels are told the region's origin."""
        operands = {name: Operand.of(tensor) for name, tensor in tensors.items()}
        return replace(self, operands=operands, parent=self.parent or self)

    def with_operands(self, **operands: Operand) -> "Problem":
        return replace(self, operands={**self.operands, **operands})
