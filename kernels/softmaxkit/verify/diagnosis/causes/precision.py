"""Results with fewer bits than their type has."""

from dataclasses import replace
from typing import Any

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import BF16, F16, F32, F64, Array, DType
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays, match
from softmaxkit.verify.diagnosis.causes.sample import Sample, log_sum

LEVELS = (256, 255, 128, 127, 32768, 32767, 65536, 65535)
CHAIN_LIMIT = 2.0  # exp, the sum and the division are each rounded too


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
    options, compute = sample.options, sample.origin.judge.compute_dtype
    if np.array_equal(sample.logits, sample.wide("x"), True):
        return [sample.z]

    def stepwise(dtype: DType) -> Array:
        scores = _round(sample.wide("x") * _round(np.asarray(options.scale), compute), dtype)
        if options.softcap:
            cap = options.softcap
            scores = _round(_round(np.tanh(_round(scores / cap, dtype)), dtype) * cap, dtype)
        z = _round(
            _round(scores + sample.wide("bias"), dtype) / _round(np.asarray(options.temperature), compute), dtype
        )
        return np.where(sample.z == -np.inf, -np.inf, z)

    return [stepwise(compute), _round(sample.z, dtype), stepwise(dtype)]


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


def unrounded_input(sample: Sample) -> Replays:
    """Looks for logits that give the observed values, and that round to the stored ones."""
    dtype, slope = dtypes.in_native_order(sample.inputs["x"].dtype), sample.slope
    if dtype not in (F16, BF16) or sample.open_ended:
        return
    x, name = sample.wide("x"), dtypes.name_of(dtype)
    telling = np.isfinite(sample.z) & np.isfinite(sample.log_seen)
    half_step = np.where(telling, np.exp2(np.floor(np.log2(np.abs(x)))) * float(dtypes.limits(dtype).eps) / 2, 0.0)
    gap = sample.log_seen - sample.log_y
    noise = np.abs(sample.seen) * sample.eps_out / 2 + sample.floor
    reach = np.abs(half_step * slope) + (noise if sample.logarithmic else noise / sample.seen)
    low = (gap - reach).max(1, keepdims=True, where=telling, initial=-np.inf)
    high = (gap + reach).min(1, keepdims=True, where=telling, initial=np.inf)
    moved = np.clip(np.nan_to_num((gap - (low + high) / 2) / slope), -half_step, half_step)
    summary = f"worked on wider logits than the {name} copy that was saved"
    accept = _accepting(sample, dtype)
    yield Replay(sample.given(x=x + moved), summary, {"dtype": name}, accept, proof=Proof.PATTERN)


def quantised(sample: Sample) -> Replays:
    if sample.logarithmic or sample.open_ended or not np.isfinite(sample.seen).all():
        return
    if not ((sample.shares > 1) & (sample.seen > 0) & (sample.seen < 1)).any():
        return  # 0 and 1 lie on every grid
    for levels in LEVELS:
        steps, right = np.round(sample.seen * levels), sample.right * levels
        wrapped = (steps == 0) & (right > levels - 1)
        steps = np.where(wrapped, 0.0, np.clip(steps, np.maximum(np.ceil(right - 1.01), 0.0), np.floor(right + 1.01)))
        # In a 16-bit result, neighbouring steps of the finer grids share one value.
        allowed = steps / levels * sample.eps_out + sample.floor
        summary = f"gave results in steps of 1/{levels}" + (", and 1 wraps around to 0" if wrapped.any() else "")
        accept = {} if wrapped.any() else {"atol": float(f"{1.03 / levels:.3g}")}
        yield Replay(sample, summary, {"levels": levels, "wraps": bool(wrapped.any())}, accept, steps / levels, allowed)
