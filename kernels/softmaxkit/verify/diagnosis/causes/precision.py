"""Results with fewer bits than their type has."""

from dataclasses import replace
from typing import Any

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import BF16, F16, F32, F64, Array, DType
from softmaxkit.verify.bound.roundings import ROUNDINGS, stepwise_logits
from softmaxkit.verify.diagnosis.causes import codes
from softmaxkit.verify.diagnosis.causes.replay import CHAIN_LIMIT, Proof, Replay, Replays, match
from softmaxkit.verify.diagnosis.causes.sample import Sample, log_sum
from softmaxkit.verify.precision import Precision
from softmaxkit.verify.records import Cause

LEVELS = (256, 255, 128, 127, 32768, 32767, 65536, 65535)


def low_precision(sample: Sample) -> Replays:
    for dtype in (BF16, F16, F32):
        if float(dtypes.limits(dtype).eps) > sample.eps_compute:
            for replay in _rounded_to(sample, dtype):
                if match(replay):
                    yield replay._replace(accept_with=_accepting(sample, dtype))


def _rounded_to(sample: Sample, dtype: DType) -> Replays:
    name, on_grid = dtypes.name_of(dtype), _on_grid(sample, dtype)
    widened = on_grid and float(dtypes.limits(dtype).eps) > sample.eps_out
    if widened:
        sample = sample.changed(out_dtype=dtype)
        yield Replay(
            sample, f"every value is a {name} number, saved in a wider type", {"dtype": name, "stage": "output"}
        )
    operands = {operand: array for operand, array in sample.inputs.items() if operand in ("x", "dy", "bias")}
    rounded = {operand: _round(array, dtype) for operand, array in operands.items()}
    lossy = [
        operand for operand in rounded if not np.array_equal(rounded[operand], operands[operand].astype(F64), True)
    ]
    starts = [sample]
    for chosen in dict.fromkeys([tuple(lossy), tuple(operand for operand in lossy if operand != "bias")]):
        if chosen:
            starts.append(sample.given(**{operand: rounded[operand] for operand in chosen}))
            yield Replay(starts[-1], f"rounded its input to {name}", {"dtype": name, "stage": "input"})
    for start in starts[:2] if sample.takes_logits else ():
        for z in _logits_in(start, dtype):
            peak = np.nan_to_num(np.maximum(z.max(1, keepdims=True), start.sinks), neginf=0.0)
            for shifted in (_round(z - peak, dtype), z - peak)[: 1 if z is start.z else 2]:
                log_y = shifted - np.logaddexp(log_sum(shifted), start.sinks - peak)
                yield Replay(
                    start,
                    f"computed in {name}: the logits are rounded before exp",
                    {"dtype": name, "stage": "logits"},
                    expected=start.result_of(np.where(shifted == -np.inf, -np.inf, log_y)),
                    limit=CHAIN_LIMIT if on_grid else 1.0,
                )


def _logits_in(sample: Sample, dtype: DType) -> list[Array]:
    """z as f32 gives it, rounded once, and rounded after each step."""
    if np.array_equal(sample.logits, sample.wide("x"), True):
        return [sample.z]
    x, bias = sample.wide("x"), sample.wide("bias") if "bias" in sample.inputs else None
    ways = [(sample.origin.judge.compute_dtype, "each step"), *((dtype, rounding) for rounding in ROUNDINGS)]
    logits = (stepwise_logits(x, bias, sample.options, *way).astype(F64) for way in ways)
    return [np.where(sample.z == -np.inf, -np.inf, z) for z in logits]


def of_grid(grid: Precision) -> Cause:
    """The cause of a result that is right but for its grid."""
    if grid.is_uniform and not grid.name.endswith(("decimal", "decimals")):
        levels = round(1 / grid.floor)
        return Cause("quantised", f"gave results in {grid.name}", "", {"levels": levels, "wraps": False}, {})
    summary = (
        f"every value is a {grid.name} number, saved in a wider type"
        if grid.dtype
        else f"every value has only {grid.name}"
    )
    stated = {"out_dtype": grid.name} if grid.name in dtypes.OUTPUTS else {}
    return Cause("low-precision", summary, "", {"dtype": grid.name, "stage": "output"}, stated)


def _accepting(sample: Sample, dtype: DType) -> dict[str, Any]:
    """The least change of options with which the sampled rows pass."""
    name: Any = dtypes.name_of(dtype)
    widened = _on_grid(sample, dtype) and float(dtypes.limits(dtype).eps) > sample.eps_out
    stated = {"out_dtype": name} if widened else {}
    loosened = replace(sample.changed(**stated), tolerance=replace(sample.tolerance, compute=name))
    for changed, keywords in ((sample.changed(**stated), stated), (loosened, stated | {"compute": name})):
        if keywords and match(Replay(changed, "")):
            return keywords
    return {}


def _round(values: Array, dtype: DType) -> Array:
    return values.astype(dtype).astype(F64)


def _on_grid(sample: Sample, dtype: DType) -> bool:
    return np.array_equal(_round(sample.seen, dtype), sample.seen, equal_nan=True)


def quantised(sample: Sample) -> Replays:
    if sample.tolerance.found and sample.tolerance.found.coding:
        yield from codes.wrapped(sample)
        return
    if sample.logarithmic or sample.open_ended or not sample.telling.any() or not np.isfinite(sample.seen).all():
        return
    grid = sample.origin.evidence.coarse_grid
    if grid and grid.is_uniform:
        wrapped, levels = (sample.seen == 0) & (sample.right > 1 - grid.floor), round(1 / grid.floor)
        summary = f"gave results in {grid.name}, and 1 wraps around to 0"
        yield Replay(sample, summary, {"levels": levels, "wraps": True}, expected=np.where(wrapped, 0.0, sample.right))
    # Too few different values to show a grid may still lie on a usual one. 0 and 1 lie on all.
    for levels in (
        _levels(sample) if not grid and ((sample.shares > 1) & (sample.seen > 0) & (sample.seen < 1)).any() else ()
    ):
        steps, right = np.round(sample.seen * levels), sample.right * levels
        wrapped = (steps == 0) & (right > levels - 1)
        steps = np.where(wrapped, 0.0, np.clip(steps, np.maximum(np.ceil(right - 1.01), 0.0), np.floor(right + 1.01)))
        # In a 16-bit result, neighbouring steps of the finer grids share one value.
        allowed = steps / levels * sample.eps_out + sample.floor
        summary = f"gave results in steps of 1/{levels}" + (", and 1 wraps around to 0" if wrapped.any() else "")
        parameters, proof = (
            {"levels": levels, "wraps": bool(wrapped.any())},
            Proof.EXACT if levels in LEVELS else Proof.FITTED,
        )
        yield Replay(sample, summary, parameters, {}, steps / levels, allowed, proof=proof)


def _levels(sample: Sample) -> list[int]:
    """The usual ones; and, if enough different values can bear it out, those that make the least gap one step."""
    values = np.unique(np.append(sample.seen[sample.seen > 0], 0.0))
    nearest = 1 / np.diff(values).min(initial=1.0)
    if len(values) < 8 or nearest > 1e4:
        return list(LEVELS)
    from_least = round(round(nearest * values[1]) / values[1])
    reach = min(16, 1 + int(from_least * sample.eps_out))
    return [*LEVELS, *range(max(2, from_least - reach), from_least + reach + 1)]
