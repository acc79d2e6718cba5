"""Checks tensors against options, and lays each on x's axes."""

import math
from collections.abc import Mapping

from softmaxkit import dtypes, placement
from softmaxkit.dtypes import F32, F64, DType, name_of
from softmaxkit.errors import InputError
from softmaxkit.layouts import Blocking, blocking_of
from softmaxkit.options import Options
from softmaxkit.problem import Operand, Problem, Ramp
from softmaxkit.sources import Shape, Source, Tensor, compact_strides, memory_order, reshaped

MOST_AXES = 32
FULL_SIZE = ("x", "dy", "add_to")
PER_ROW = ("lengths", "sinks")


def bind(
    options: Options, inputs: Mapping[str, Source], out: Tensor | None = None
) -> tuple[Problem, dict[str, Source]]:
    """The problem that `inputs` and `options` describe, and the inputs on its axes."""
    _check_direction(options, inputs)
    _check_tensors(inputs, out)
    stored = inputs["x"].shape or (1,)
    blocking = blocking_of(options, stored)
    shape = blocking.logical_shape(stored) if blocking else stored
    axes = reduced_axes(options, len(shape))
    sources = {name: _place(name, source, stored, axes, blocking) for name, source in inputs.items()}
    operands = {name: Operand.of(source) for name, source in sources.items()}
    operands["out"] = _describe_out(options, operands, out)
    ramps = _ramps(options, shape, axes, "lengths" in inputs)
    row_length = math.prod(shape[axis] for axis in axes)
    if blocking:
        axes, ramps = _on_stored_axes(blocking, len(shape), axes, ramps)
    return Problem(options, axes, operands, ramps, row_length, _compute_dtype(options, operands)), sources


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
    elif options.softcap is not None and not options.from_logits:
        raise InputError("softcap's gradient needs the logits, not the saved output", {"from_logits": True})


def _check_tensors(inputs: Mapping[str, Source], out: Tensor | None) -> None:
    shape = inputs["x"].shape
    if len(shape) > MOST_AXES:
        raise InputError(f"{len(shape)} axes are more than the limit of {MOST_AXES}", operand="x")
    for name, source in inputs.items():
        _check_dtype(name, source)
    for name, tensor in {**inputs, "out": out}.items():
        if name in (*FULL_SIZE, "out") and tensor is not None and tensor.shape != shape:
            reason = f"{name} has shape {list(tensor.shape)}, but must have the input's, {list(shape)}"
            raise InputError(reason, operand=name)


def _check_dtype(name: str, tensor: Tensor) -> None:
    dtype = tensor.dtype
    if name == "mask":
        fits, wanted = dtype == dtypes.BOOL, "bool"
    elif name == "lengths":
        fits, wanted = dtype.kind in "iu", "integers"
    else:
        fits = dtypes.is_float(dtype) or (dtype.kind in "iu" and dtype.itemsize >= 4)
        wanted = "floats, or 32- or 64-bit integers"
    if not fits:
        raise InputError(f"{name} holds {name_of(dtype)}, but must hold {wanted}", operand=name)


def _place(name: str, source: Source, stored: Shape, axes: Shape, blocking: Blocking | None) -> Source:
    if name in FULL_SIZE:
        return reshaped(source, stored)
    if blocking and name not in PER_ROW and len(source.shape) == len(stored):
        return reshaped(source, placement.per_entry(name, source.shape, stored, axes))
    shape = blocking.logical_shape(stored) if blocking else stored
    if name == "sinks" and len(shape) == 4 and source.shape == (shape[1],) and 1 not in axes:
        laid: Shape = (1, shape[1], 1, 1)  # one for each head
    else:
        laid = (placement.per_row if name in PER_ROW else placement.per_entry)(name, source.shape, shape, axes)
    return blocking.stored(reshaped(source, laid)) if blocking else reshaped(source, laid)


def _describe_out(options: Options, operands: Mapping[str, Operand], out: Tensor | None) -> Operand:
    x = operands["x"]
    wanted = None if options.out_dtype is None else dtypes.output_dtype(options.out_dtype)
    if out is None:
        dtype = wanted or dtypes.result_dtype(operands.get("add_to", x).dtype)
        return Operand.compact(x.shape, dtype, memory_order(x))
    dtypes.output_dtype(out.dtype)
    if wanted and name_of(wanted) != name_of(out.dtype):
        raise InputError(f"out holds {name_of(out.dtype)}, but out_dtype is {name_of(wanted)}")
    return Operand.of(Operand(x.shape, out.dtype, out.strides or (0,)))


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
            ramps["window"] = Ramp(diagonal - int(options.window), (*leading, 1, -1))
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


def _on_stored_axes(
    blocking: Blocking, rank: int, axes: Shape, ramps: Mapping[str, Ramp]
) -> tuple[Shape, dict[str, Ramp]]:
    reduced = blocking.stored_steps(tuple(int(axis in axes) for axis in range(rank)))
    ramps = dict(ramps)
    if blocking.channels % blocking.lanes:
        ramps["padding"] = Ramp(-blocking.channels, tuple(int(axis == 1) for axis in range(rank)))
    stored = {name: Ramp(ramp.start, blocking.stored_steps(ramp.steps)) for name, ramp in ramps.items()}
    return tuple(axis for axis, step in enumerate(reduced) if step), stored


def _compute_dtype(options: Options, operands: Mapping[str, Operand]) -> DType:
    """f32, unless the data is wider or an option would leave f32's range."""
    data = [operands[name].dtype for name in ("x", "dy", "out") if name in operands]
    factors = (options.scale or 1.0, options.temperature, options.softcap or 1.0)
    extreme = any(not 1e-18 < abs(factor) < 1e18 for factor in factors)
    return F64 if extreme or any(dtypes.result_dtype(dtype) == F64 for dtype in data) else F32
