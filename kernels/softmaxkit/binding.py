"""Checks tensors against options, and lays each on x's axes."""

import math
from collections.abc import Mapping
from typing import cast

from softmaxkit import dtypes, placement
from softmaxkit.dtypes import F32, F64, DType, name_of
from softmaxkit.errors import InputError
from softmaxkit.layouts import Blocking, blocking_of
from softmaxkit.operands import OPERANDS, Operand
from softmaxkit.options import Options
from softmaxkit.problem import Problem, Ramp, Strided
from softmaxkit.sources import Shape, Source, Tensor, compact_strides, memory_order, reshaped

MOST_AXES = 32


def bind(
    options: Options, inputs: Mapping[str, Source], out: Tensor | None = None
) -> tuple[Problem, dict[str, Source]]:
    """The problem that `inputs` and `options` describe, and the inputs on its axes. Reads no values."""
    _check_direction(options, inputs)
    for name, source in inputs.items():
        _check_dtype(OPERANDS[name], source.dtype)
    axes = Geometry(options, inputs["x"].shape)
    sources = {name: axes.place(OPERANDS[name], source) for name, source in inputs.items()}
    operands = {name: Strided.of(source) for name, source in sources.items()}
    per_row = options.operation.per_row and "dy" not in inputs
    result_shape = axes.result_shape if per_row else inputs["x"].shape
    if out is not None:
        _require_shape("out", out.shape, result_shape)
    operands["out"] = _describe_out(options, operands, out, axes.row_shape if per_row else axes.stored)
    ramps = _ramps(options, axes.logical, axes.reduced, "lengths" in inputs)
    if axes.blocking:
        ramps = _on_stored_axes(axes.blocking, len(axes.logical), ramps)
    row_length, compute = math.prod(axes.logical[axis] for axis in axes.reduced), _compute_dtype(options, operands)
    return Problem(options, axes.stored_reduced, operands, ramps, row_length, compute, result_shape), sources


class Geometry:
    """x's axes: as they are stored and, with a blocked layout, as the options count them."""

    def __init__(self, options: Options, shape: Shape) -> None:
        if len(shape) > MOST_AXES:
            raise InputError(f"{len(shape)} axes are more than the limit of {MOST_AXES}", operand="x")
        self.options, self.given, self.stored = options, shape, shape or (1,)
        self.blocking = blocking_of(options, self.stored)
        self.logical = self.blocking.logical_shape(self.stored) if self.blocking else self.stored
        self.reduced = self.stored_reduced = reduced_axes(options, len(self.logical))
        if self.blocking:
            steps = self.blocking.stored_steps(tuple(int(axis in self.reduced) for axis in range(len(self.logical))))
            self.stored_reduced = tuple(axis for axis, step in enumerate(steps) if step)

    @property
    def row_shape(self) -> Shape:
        return tuple(1 if axis in self.stored_reduced else length for axis, length in enumerate(self.stored))

    @property
    def result_shape(self) -> Shape:
        """Of a result that has one value for each row."""
        if self.options.keepdims:
            return self.row_shape[: len(self.given)]
        return tuple(self.stored[axis] for axis in self._across)

    def place(self, operand: Operand, source: Source) -> Source:
        """On the stored axes."""
        if not operand.broadcasts:
            return self.place_whole(operand.name, source, operand.extent == "result" and self.options.operation.per_row)
        laid = reshaped(source, self.laid_shape(operand, source.shape))
        return self.blocking.stored(laid) if self.blocking and len(laid.shape) < len(self.stored) else laid

    def place_whole(self, name: str, source: Source, per_row: bool) -> Source:
        """One value for each entry, or for each row with or without the reduced axes."""
        if not per_row:
            _require_shape(name, source.shape, self.given)
        elif source.shape != self.row_shape:
            _require_shape(name, source.shape, tuple(self.stored[axis] for axis in self._across))
        return reshaped(source, self.row_shape if per_row else self.stored)

    def laid_shape(self, operand: Operand, given: Shape) -> Shape:
        """Of an operand that broadcasts: on the logical axes, unless it has a value for each stored entry."""
        if operand.per_head and len(self.logical) == 4 and given == self.logical[1:2] and 1 not in self.reduced:
            return (1, *given, 1, 1)
        if operand.extent == "row":
            return placement.per_row(operand.name, given, self.logical, self.reduced)
        shape = self.stored if len(given) == len(self.stored) else self.logical
        return placement.per_entry(operand.name, given, shape, self.reduced)

    @property
    def _across(self) -> list[int]:
        return [axis for axis in range(len(self.stored)) if axis not in self.stored_reduced]


def reduced_axes(options: Options, rank: int) -> Shape:
    given = options.axis if isinstance(options.axis, tuple) else (options.axis,)
    for axis in given:
        if not -rank <= axis < rank:
            reason = f"axis {axis} is out of range: with {rank} axes, use {-rank} to {rank - 1}"
            raise InputError(reason, operand="x")
    axes = sorted({int(axis) % rank for axis in given})
    if len(axes) < len(given):
        raise InputError(f"axis {','.join(map(str, given))} names one axis twice")
    if options.flatten and len(axes) > 1:
        raise InputError("flatten takes a single axis, and normalises all from that one on")
    return tuple(range(axes[0], rank) if options.flatten else axes)


def _check_direction(options: Options, inputs: Mapping[str, Source]) -> None:
    if "dy" not in inputs:
        if options.from_logits or "add_to" in inputs:
            raise InputError("only the backward pass starts from logits or adds to a gradient: give a gradient")
    elif options.softcap is not None and options.operation.from_output and not options.from_logits:
        raise InputError("softcap's gradient needs the logits, not the saved output", {"from_logits": True})


def _require_shape(name: str, given: Shape, wanted: Shape) -> None:
    if given != wanted:
        raise InputError(f"{name} has shape {list(given)}, but must have the shape {list(wanted)}", operand=name)


def _check_dtype(operand: Operand, dtype: DType) -> None:
    fits, wanted = {
        "mask": (dtype == dtypes.BOOL, "bool"),
        "counts": (dtype.kind in "iu", "integers"),
        "numbers": (dtypes.holds_numbers(dtype), "floats, or 32- or 64-bit integers"),
    }[operand.holds]
    if not fits:
        advice = "; np.load gives bf16 as |V2, which .view(ml_dtypes.bfloat16) restores" * (dtype.str == "|V2")
        reason = f"{operand.name} holds {name_of(dtype)}, but must hold {wanted}{advice * (not dtypes.is_float(dtype))}"
        raise InputError(reason, operand=operand.name)


def _describe_out(options: Options, operands: Mapping[str, Strided], out: Tensor | None, shape: Shape) -> Strided:
    x = operands["x"]
    wanted = None if options.out_dtype is None else dtypes.output_dtype(options.out_dtype)
    if out is None:
        dtype = wanted or dtypes.result_dtype(operands.get("add_to", x).dtype)
        return Strided.compact(shape, dtype, memory_order(x))
    dtypes.output_dtype(out.dtype)
    if wanted and name_of(wanted) != name_of(out.dtype):
        raise InputError(f"out holds {name_of(out.dtype)}, but out_dtype is {name_of(wanted)}")
    return Strided.of(reshaped(cast(Source, out), shape))


def _ramps(options: Options, shape: Shape, axes: Shape, has_lengths: bool) -> dict[str, Ramp]:
    ramps = {}
    if has_lengths:
        row = tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
        steps = compact_strides(row, 1)
        ramps["lengths"] = Ramp(0, tuple(step * (axis in axes) for axis, step in enumerate(steps)))
    if options.causal:
        diagonal, leading = _diagonal(options, shape), (0,) * (len(shape) - 2)
        ramps["causal"] = Ramp(-diagonal - 1, (*leading, -1, 1))
        if options.window is not None and options.window < sum(shape[-2:]):
            ramps["window"] = Ramp(diagonal - options.window, (*leading, 1, -1))
    return ramps


def _diagonal(options: Options, shape: Shape) -> int:
    """The last key that the first query keeps."""
    if len(shape) < 2:
        raise InputError(f"causal needs query and key axes, but the shape is {list(shape)}", operand="x")
    queries, keys = shape[-2:]
    if queries != keys and not isinstance(options.causal, str):
        reason = f"with {queries} queries and {keys} keys, causal needs an alignment"
        raise InputError(reason, {"causal": "top-left"}, {"causal": "bottom-right"}, operand="x")
    return keys - queries if options.causal == "bottom-right" else 0


def _on_stored_axes(blocking: Blocking, rank: int, ramps: Mapping[str, Ramp]) -> dict[str, Ramp]:
    ramps = dict(ramps)
    if blocking.channels % blocking.lanes:
        ramps["padding"] = Ramp(-blocking.channels, tuple(int(axis == 1) for axis in range(rank)))
    return {name: Ramp(ramp.start, blocking.stored_steps(ramp.steps)) for name, ramp in ramps.items()}


def _compute_dtype(options: Options, operands: Mapping[str, Strided]) -> DType:
    """f32, unless the data is wider or an option would leave f32's range."""
    data = [operands[name].dtype for name in ("x", "dy", "out") if name in operands]
    factors = (options.scale or 1.0, options.temperature, options.softcap or 1.0)
    extreme = any(not 1e-18 < abs(factor) < 1e18 for factor in factors)
    return F64 if extreme or any(dtypes.result_dtype(dtype) == F64 for dtype in data) else F32
