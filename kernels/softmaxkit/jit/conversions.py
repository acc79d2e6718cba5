"""Between stored bits and the compute type, without calling any helper that the JIT would lack."""

import math

import numpy as np

from softmaxkit import dtypes
from softmaxkit.jit.builder import Type, Value, clamp, concatenate, intrinsic, minimum, select
from softmaxkit.jit.elementary import FORMATS
from softmaxkit.jit.target import Target

ELEMENTS = {"f32": "float", "f64": "double"}


def decode(raw: Value, dtype: str, element: str, target: Target) -> Value:
    """Stored bits as floats of `element`. Finite values stay finite."""
    if dtype in dtypes.INTEGERS:
        return raw.cast(element, signed=dtype.startswith("i"))
    if dtype == "bf16":
        halves = [pick for lane in range(raw.lanes) for pick in (raw.lanes, lane)]
        value = raw.shuffle(halves, raw.like(0)).view("float")
    elif dtype == "f16" and target.converts_f16:
        value = raw.view("half").cast("float")
    elif dtype in ELEMENTS:
        value = raw.view(ELEMENTS[dtype])
    else:
        value = _decode_small_float(raw, dtypes.FLOATS[dtype])
    if dtype == "f64" and element == "float":
        largest = FORMATS[element].largest
        value = select(abs(value) < math.inf, clamp(value, -largest, largest), value)
    return value.cast(element)


def decode_length(raw: Value, dtype: str, element: str) -> Value:
    """A stored length as an index, held to a range in which subtracting it can't overflow."""
    most = 1 << (30 if element == "i32" else 62)
    signed = dtype.startswith("i")
    wide = raw.cast("i64" if raw.type.bits == 64 else element, signed)
    return intrinsic("umin", intrinsic("smax", wide, 0) if signed else wide, most).cast(element)


def encode(value: Value, dtype: str, target: Target, plain_nans: bool) -> Value:
    """Floats as stored bits. `plain_nans` promises that no NaN has bits set in the half that bf16 drops."""
    if dtype in ELEMENTS:
        return value.cast(ELEMENTS[dtype]).bits()
    value = value.cast("float")
    if dtype == "bf16":
        return _encode_bf16(value, target, plain_nans)
    return value.cast("half").bits() if target.converts_f16 else _encode_f16(value)


def _decode_small_float(raw: Value, dtype: dtypes.DType) -> Value:
    limits, sign_bit = dtypes.limits(dtype), 1 << (raw.type.bits - 1)
    probes = np.array([limits.max, math.inf, -0.0], np.float32).astype(dtype)
    largest, infinity, negative_zero = map(int, probes.view(f"u{dtype.itemsize}"))
    code = raw.cast("i32", signed=False)
    magnitude = code & (sign_bit - 1)
    normal = ((magnitude << (23 - limits.nmant)) + ((126 + limits.minexp) << 23)).view("float")
    subnormal = magnitude.cast("float") * float(limits.smallest_subnormal)
    value = select(magnitude < 1 << limits.nmant, subnormal, normal)
    # Formats without a negative zero use its code for NaN.
    value = select(magnitude > largest if negative_zero else code.equals(sign_bit), math.nan, value)
    if np.isinf(probes[1]):
        value = select(magnitude.equals(infinity), math.inf, value)
    return (value.bits() | ((code & sign_bit) << (32 - raw.type.bits))).view("float")


def _encode_bf16(value: Value, target: Target, plain_nans: bool) -> Value:
    """To nearest, ties to even."""
    if target.converts_bf16:
        convert = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"  # it takes subnormal numbers for 0
        pairs = ((value.part(first + 16, 16), value.part(first, 16)) for first in range(0, value.lanes, 32))
        words = (value.code.call(Type("bfloat", 32), convert, *pair).view("i32") for pair in pairs)
        # LLVM would store them as bfloat, for which it has no streaming store, unless it can't see what they are.
        hidden = [
            value.code.emit(word.type, f'call {word.type} asm "", "=v,0"({word}) nounwind memory(none)')
            for word in words
        ]
        return concatenate(hidden).view("i16").part(0, value.lanes)
    bits = (value if plain_nans else select(value.equals(value), value, math.nan)).bits()
    return (bits + (((bits >> 16) & 1) + 0x7FFF)).view("i16").shuffle(range(1, 2 * value.lanes, 2))


def _encode_f16(value: Value) -> Value:
    size = abs(value)
    rounded = size.bits() + (((size.bits() >> 13) & 1) + (0xFFF - (112 << 23)))
    subnormal = (size + 0.5).bits() - size.like(0.5).bits()  # the sum's last bit is one f16 step
    code = select(size < 2.0**-14, subnormal, minimum(rounded >> 13, 0x7C00))
    return (select(value.equals(value), code, 0x7E00) | ((value.bits() >> 16) & 0x8000)).cast("i16")
