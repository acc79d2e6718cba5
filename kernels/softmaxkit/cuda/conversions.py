"""Between stored element types and the compute type."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from softmaxkit import dtypes
from softmaxkit.cuda import device
from softmaxkit.cuda.device import Lanes, inline

INTERPRETED = tl.constexpr(device.INTERPRETED)


def _fp8_facts(name: str) -> dict[str, Any]:
    dtype = dtypes.FLOATS[name]
    limits = dtypes.limits(dtype)
    return {
        "shift": 23 - limits.nmant,
        "factor": 2.0 ** (126 + limits.minexp),
        "largest": int(np.array(limits.max, dtype).view(np.uint8)),
        "has_infinity": bool(np.isinf(np.array(np.inf).astype(dtype))),
        "has_minus_zero": not name.endswith("fnuz"),
    }


FP8_FACTS = tl.constexpr({name: _fp8_facts(name) for name, dtype in dtypes.FLOATS.items() if dtype.itemsize == 1})


@triton.constexpr_function
def fp8_fact(name: str, field: str) -> Any:
    return FP8_FACTS.value[name][field]


@inline
def widened(stored: Lanes, fp8: tl.constexpr, compute: tl.constexpr) -> Lanes:
    if fp8 != "":
        return _from_fp8(stored.to(tl.int32), fp8).to(compute)
    if stored.dtype.is_bf16():
        bits = stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        return bits.to(tl.float32, bitcast=True).to(compute)
    return stored.to(compute)


@inline
def narrowed(value: Lanes, dtype: tl.constexpr) -> Lanes:
    """To nearest, ties to even."""
    if INTERPRETED and dtype.is_bf16():  # the interpreter's own conversion truncates
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(value != value, 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.uint16).to(dtype, bitcast=True)
    return value.to(dtype)


@inline
def _from_fp8(bits: Lanes, name: tl.constexpr) -> Lanes:
    """From the bits, since NVIDIA converts only two of the four formats, and those only on recent GPUs."""
    size = bits & 0x7F
    value = (size << fp8_fact(name, "shift")).to(tl.float32, bitcast=True) * fp8_fact(name, "factor")
    value = tl.where(size > fp8_fact(name, "largest"), float("nan"), value)
    if fp8_fact(name, "has_infinity"):
        value = tl.where(size == fp8_fact(name, "largest") + 1, float("inf"), value)
    if not fp8_fact(name, "has_minus_zero"):
        value = tl.where(bits == 0x80, float("nan"), value)
    return tl.where(bits > 0x7F, -value, value)
