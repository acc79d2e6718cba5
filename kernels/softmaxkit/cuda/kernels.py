"""The kernel: each job is a way to walk patches through the same summarise, merge and result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from softmaxkit.cuda import access, formulas
from softmaxkit.cuda.access import Unit, compute_type
from softmaxkit.cuda.configuration import RAMPS, Totals
from softmaxkit.cuda.device import Lanes, inline
from softmaxkit.cuda.elementary import INFINITY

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
    pointers: Lanes,
    records: Lanes,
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
    rows: Lanes,
    steps: Lanes,
    parts: tl.int32,
    part_patches: tl.int32,
    patches: tl.int32,
    job: tl.constexpr,
    fixed: tl.constexpr,
) -> None:
    """The grid is blocks of rows by parts. `records` holds the totals of those parts, then those of whole rows."""
    numbers = Numbers(
        _number(scale, fixed),
        _number(softcap, fixed),
        _number(inverse_softcap, fixed),
        _number(inverse_temperature, fixed),
        _number(slope, fixed),
        _number(empty_fill, fixed),
    )
    flat = access.positions(tl.program_id(0), fixed.rows, fixed.row_vector, fixed)[:, None]
    index, present = access.unravel(flat, rows, fixed.row_vector, 1, fixed)
    starts = (lengths_start, causal_start, window_start, padding_start)
    unit = Unit(pointers, rows, steps, starts, numbers, index, present)
    first = tl.program_id(1) * part_patches
    end = tl.minimum(first + part_patches, patches)
    if job == "resident":
        _resident(unit, fixed)
    elif job == "online":
        _apply(unit, first, end, _reduce(unit, first, end, fixed), fixed)
    elif job == "reduce":
        _save(records[0], flat, tl.program_id(1), _reduce(unit, first, end, fixed), fixed)
    elif job == "merge":
        totals = _restore(records[1], flat, 0, flat >= 0, fixed)
        later = _gather(records[0], flat, parts, totals.peak, fixed)
        _save(records[1], flat, 0, formulas.merge(totals, later, fixed), fixed)
    else:
        _apply(unit, first, end, _gather(records[0], flat, parts, formulas.nothing(unit, fixed).peak, fixed), fixed)


@inline
def _number(value: Lanes, fixed: tl.constexpr) -> Lanes:
    return tl.full((1, 1), value, compute_type(fixed))


@inline
def _resident(unit: Unit, fixed: tl.constexpr) -> None:
    """Reads once. The compiler sees that `result` repeats the terms of `summarise`, and keeps them."""
    patch = access.patch_at(unit, 0, fixed)
    entries = formulas.read(unit, patch, fixed)
    totals = formulas.summarise(entries, formulas.nothing(unit, fixed).peak, fixed)
    access.store(unit, patch, formulas.result(unit, patch, entries, totals, fixed), fixed)


@inline
def _reduce(unit: Unit, first: Lanes, end: Lanes, fixed: tl.constexpr) -> Lanes:
    totals = formulas.nothing(unit, fixed)
    for number in range(first, end):
        entries = formulas.read(unit, access.patch_at(unit, number, fixed), fixed)
        totals = formulas.merge(totals, formulas.summarise(entries, totals.peak, fixed), fixed)
    return totals


@inline
def _apply(unit: Unit, first: Lanes, end: Lanes, totals: Totals, fixed: tl.constexpr) -> None:
    """Backwards, since what was read last is the likeliest to be in the cache still."""
    if fixed.formula.per_row:
        end = tl.minimum(end, 1)
    for done in range(end - first):
        patch = access.patch_at(unit, end - 1 - done, fixed)
        entries = formulas.read(unit, patch, fixed)
        access.store(unit, patch, formulas.result(unit, patch, entries, totals, fixed), fixed)


@inline
def _record(records: Lanes, flat: Lanes, part: Lanes, field: tl.constexpr, fixed: tl.constexpr) -> Lanes:
    """Records are [part, field, row], with rows for every program's whole block."""
    rows = tl.num_programs(0).to(tl.int64) * fixed.rows
    return records + (rows * (part * FIELDS + field) + flat)


@inline
def _save(records: Lanes, flat: Lanes, part: Lanes, totals: Totals, fixed: tl.constexpr) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(_record(records, flat, part, field, fixed), totals[field])


@inline
def _restore(records: Lanes, flat: Lanes, part: Lanes, present: Lanes, fixed: tl.constexpr) -> Lanes:
    fields: Lanes = (tl.load(_record(records, flat, part, 0, fixed), present, other=-INFINITY),)
    for field in tl.static_range(1, FIELDS):
        fields += (tl.load(_record(records, flat, part, field, fixed), present, other=0.0),)
    return Totals(*fields)


@inline
def _gather(records: Lanes, flat: Lanes, parts: Lanes, floor: Lanes, fixed: tl.constexpr) -> Lanes:
    """The totals of all parts together."""
    part = tl.arange(0, fixed.parts)[None, :]
    return formulas.summarise_parts(_restore(records, flat, part, part < parts, fixed), floor, fixed)
