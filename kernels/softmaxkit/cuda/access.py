"""Addresses, loads and stores of a patch: a block of rows by steps, however they lie in memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from softmaxkit.cuda.configuration import RAMPS, Configuration, Operands
from softmaxkit.cuda.conversions import narrowed, widened
from softmaxkit.cuda.device import Lanes, inline

X, DY, BIAS, SINKS, ADD_TO, MASK, LENGTHS, OUT = (
    tl.constexpr(Operands._fields.index(name))
    for name in ("x", "dy", "bias", "sinks", "add_to", "mask", "lengths", "out")
)
RAMP_COUNT = tl.constexpr(len(RAMPS))
LENGTHS_RAMP, PADDING_RAMP = (tl.constexpr(RAMPS.index(name)) for name in ("lengths", "padding"))


class Unit(NamedTuple):
    """A program's rows, and the kernel's arguments."""

    pointers: Operands
    rows: Any  # walks
    steps: Any
    starts: Any  # of the ramps
    numbers: Any
    index: Any  # of its rows, on each axis: [rows, 1]
    present: Any


class Patch(NamedTuple):
    index: Any  # of its steps, on each axis: [1, steps]
    present: Any  # inside the tensor
    wanted: Any  # worth loading
    kept: Any


@triton.constexpr_function
def compute_type(fixed: Configuration) -> Any:
    return tl.float64 if fixed.formula.compute == "f64" else tl.float32


@triton.constexpr_function
def integer_type(wide: bool) -> Any:
    return tl.int64 if wide else tl.int32


@inline
def positions(number: Lanes, size: tl.constexpr, vector: tl.constexpr, fixed: tl.constexpr) -> Lanes:
    """The flat indices of block `number`. The hints stop a narrow operand from claiming a longer vector."""
    within = tl.max_contiguous(tl.multiple_of(tl.arange(0, size), vector), vector)
    return tl.cast(number, integer_type(fixed.wide_indices)) * size + within


@inline
def unravel(flat: Lanes, span: Lanes, rows: tl.constexpr, steps: tl.constexpr, fixed: tl.constexpr) -> Lanes:
    """The index on each axis of `span`, and whether it lies inside. A vector is `rows` by `steps`."""
    index: Lanes = ()
    present = tl.full(flat.shape, True, tl.int1)
    for axis in tl.static_range(len(span.extents)):
        position = flat
        if axis < len(span.extents) - 1:  # a single axis needs no division
            period = _value(span.padded if axis == 0 else span.extents[axis], flat)
            position, flat = flat % period, flat // period
            if rows * steps > 1:  # a lone row's index becomes a scalar, and a hint of rank 2 on that aborts Triton
                flat = tl.max_constancy(flat, (rows, steps))
                if axis == 0:
                    position = tl.max_contiguous(tl.multiple_of(position, (rows, steps)), (rows, steps))
        if axis == 0 or axis == len(span.extents) - 1:
            present &= position < _value(span.extents[axis], flat)
        index += (position.to(integer_type(fixed.wide_offsets)),)
    return index, present


@inline
def patch_at(unit: Unit, number: Lanes, fixed: tl.constexpr) -> Lanes:
    vector: tl.constexpr = fixed.step_vector
    flat = positions(number, fixed.steps, vector, fixed)[None, :]
    index, inside = unravel(flat, unit.steps, 1, vector, fixed)
    present = unit.present & inside
    kept, wanted = present, present
    for ramp in tl.static_range(RAMP_COUNT):
        if fixed.ramps[ramp]:
            kept &= _below(unit, index, ramp, fixed)
            if fixed.skips:
                # A load is a vector only if its condition is provably the same for the whole vector.
                first = tl.max_constancy(index[0] & -vector, (1, vector))
                last = first + (vector - 1)
                wanted &= _below(unit, (first,), ramp, fixed) | _below(unit, (last,), ramp, fixed)
    if fixed.masked:
        kept &= tl.load(_addresses(unit, index, MASK), wanted, other=0)
    return Patch(index, present, wanted, kept)


@inline
def load(unit: Unit, patch: Patch, operand: tl.constexpr, fixed: tl.constexpr) -> Lanes:
    """Entries that are not kept may hold anything."""
    stored = tl.load(_addresses(unit, patch.index, operand), patch.present if operand == ADD_TO else patch.wanted)
    return widened(stored, fixed.bytewise[operand], compute_type(fixed))


@inline
def load_sinks(unit: Unit, fixed: tl.constexpr) -> Lanes:
    stored = tl.load(_row_addresses(unit, SINKS), unit.present)
    return widened(stored, fixed.bytewise[SINKS], compute_type(fixed))


@inline
def store(unit: Unit, patch: Patch, value: Lanes, fixed: tl.constexpr) -> None:
    """A result for each row is stored once, with the row's first entry."""
    present = patch.present
    if fixed.formula.per_row:
        for axis in tl.static_range(len(patch.index)):
            present &= patch.index[axis] == 0
    if fixed.ramps[PADDING_RAMP]:
        value = tl.where(_below(unit, patch.index, PADDING_RAMP, fixed), value, 0.0)
    value = narrowed(tl.broadcast_to(value, present.shape), unit.pointers.out.dtype.element_ty)
    tl.store(_addresses(unit, patch.index, OUT), value, present)


@inline
def _below(unit: Unit, index: Lanes, ramp: tl.constexpr, fixed: tl.constexpr) -> Lanes:
    """Whether a ramp keeps each entry, for one comparison each."""
    limit = -unit.starts[ramp].to(index[0].dtype) - _offset(unit.index, unit.rows.ramp_steps[ramp])
    if ramp == LENGTHS_RAMP:
        lengths = tl.maximum(tl.load(_row_addresses(unit, LENGTHS), unit.present), 0).to(tl.uint64)
        limit += tl.minimum(lengths, (1 << 62) if fixed.wide_offsets else (1 << 30) + 1).to(limit.dtype)
    return _offset(index, unit.steps.ramp_steps[ramp]) < limit


@inline
def _row_addresses(unit: Unit, operand: tl.constexpr) -> Lanes:
    return unit.pointers[operand] + _offset(unit.index, unit.rows.strides[operand])


@inline
def _addresses(unit: Unit, index: Lanes, operand: tl.constexpr) -> Lanes:
    return _row_addresses(unit, operand) + _offset(index, unit.steps.strides[operand])


@inline
def _offset(index: Lanes, strides: Lanes) -> Lanes:
    offset = index[0] * _value(strides[0], index[0])
    for axis in tl.static_range(1, len(index)):
        offset += index[axis] * _value(strides[axis], offset)
    return offset


@inline
def _value(count: Lanes, index: Lanes) -> Lanes:
    """A `Count`, in the type of `index`."""
    return (tl.cast(count[0], index.dtype) - 1) // 2 * count[1]
