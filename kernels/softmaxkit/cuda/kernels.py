"""The kernel: each job is a way to walk patches through the same summarise, merge and result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from softmaxkit.cuda import access, formulas
from softmaxkit.cuda.access import Unit, compute_type
from softmaxkit.cuda.device import Block, inline
from softmaxkit.cuda.elementary import INFINITY
from softmaxkit.cuda.variant import RAMPS, Totals

FIELDS = tl.constexpr(len(Totals._fields))


class Numbers(NamedTuple):
    scale: Any
    softcap: Any
    inverse_softcap: Any
    inverse_temperature: Any
    slope: Any
    empty_fill: Any


# One compiled kernel serves every origin and every number of patches.
@triton.jit(do_not_specialize=[*(f"{name}_start" for name in RAMPS), "parts", "part_patches", "patches"])
def softmax_kernel(
    pointers: Block,
    records: Block,
    lengths_start: tl.int64,
    causal_start: tl.int64,
    window_start: tl.int64,
    padding_start: tl.int64,
    scale: tl.float64,
    softcap: tl.float64,
    inverse_softcap: tl.float64,
    inverse_temperature: tl.float64,
    slope: tl.float64,
    empty_fill: tl.float64,
    rows: Block,
    steps: Block,
    parts: tl.int32,
    part_patches: tl.int32,
    patches: tl.int32,
    job: tl.constexpr,
    variant: tl.constexpr,
) -> None:
    """The grid is blocks of rows by parts. `records` holds the totals of those parts, then those of whole rows."""
    numbers = Numbers(
        _number(scale, variant),
        _number(softcap, variant),
        _number(inverse_softcap, variant),
        _number(inverse_temperature, variant),
        _number(slope, variant),
        _number(empty_fill, variant),
    )
    flat = access.positions(tl.program_id(0), variant.rows, variant.row_vector, variant)[:, None]
    index, present = access.unravel(flat, rows, variant.row_vector, 1, variant)
    starts = (lengths_start, causal_start, window_start, padding_start)
    unit = Unit(pointers, rows, steps, starts, numbers, index, present)
    first = tl.program_id(1) * part_patches
    end = tl.minimum(first + part_patches, patches)
    if job == "resident":
        _resident(unit, variant)
    elif job == "online":
        _apply(unit, first, end, _reduce(unit, first, end, variant), variant)
    elif job == "reduce":
        _save(records[0], flat, tl.program_id(1), _reduce(unit, first, end, variant), variant)
    elif job == "merge":
        totals = _restore(records[1], flat, 0, flat >= 0, variant)
        later = _gather(records[0], flat, parts, totals.peak, variant)
        _save(records[1], flat, 0, formulas.merge(totals, later, variant), variant)
    else:
        _apply(
            unit, first, end, _gather(records[0], flat, parts, formulas.nothing(unit, variant).peak, variant), variant
        )


@inline
def _number(value: Block, variant: tl.constexpr) -> Block:
    return tl.full((1, 1), value, compute_type(variant))


@inline
def _resident(unit: Unit, variant: tl.constexpr) -> None:
    """Reads once. The compiler sees that `result` repeats the terms of `summarise`, and keeps them."""
    patch = access.patch_at(unit, 0, variant)
    entries = formulas.read(unit, patch, variant)
    totals = formulas.summarise(entries, formulas.nothing(unit, variant).peak, variant)
    access.store(unit, patch, formulas.result(unit, patch, entries, totals, variant), variant)


@inline
def _reduce(unit: Unit, first: Block, end: Block, variant: tl.constexpr) -> Block:
    totals = formulas.nothing(unit, variant)
    for number in range(first, end):
        entries = formulas.read(unit, access.patch_at(unit, number, variant), variant)
        totals = formulas.merge(totals, formulas.summarise(entries, totals.peak, variant), variant)
    return totals


@inline
def _apply(unit: Unit, first: Block, end: Block, totals: Totals, variant: tl.constexpr) -> None:
    """Backwards, since what was read last is the likeliest to be in the cache still."""
    for done in range(end - first):
        patch = access.patch_at(unit, end - 1 - done, variant)
        entries = formulas.read(unit, patch, variant)
        access.store(unit, patch, formulas.result(unit, patch, entries, totals, variant), variant)


@inline
def _record(records: Block, flat: Block, part: Block, field: tl.constexpr, variant: tl.constexpr) -> Block:
    """Records are [part, field, row], with rows for every program's whole block."""
    rows = tl.num_programs(0).to(tl.int64) * variant.rows
    return records + (rows * (part * FIELDS + field) + flat)


@inline
def _save(records: Block, flat: Block, part: Block, totals: Totals, variant: tl.constexpr) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(_record(records, flat, part, field, variant), totals[field])


@inline
def _restore(records: Block, flat: Block, part: Block, present: Block, variant: tl.constexpr) -> Block:
    fields: Block = (tl.load(_record(records, flat, part, 0, variant), present, other=-INFINITY),)
    for field in tl.static_range(1, FIELDS):
        fields += (tl.load(_record(records, flat, part, field, variant), present, other=0.0),)
    return Totals(*fields)


@inline
def _gather(records: Block, flat: Block, parts: Block, floor: Block, variant: tl.constexpr) -> Block:
    """The totals of all parts together."""
    part = tl.arange(0, variant.parts)[None, :]
    return formulas.summarise_parts(_restore(records, flat, part, part < parts, variant), floor, variant)
