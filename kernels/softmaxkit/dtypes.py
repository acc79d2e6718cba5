"""Element types and their short names."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from softmaxkit.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]

F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
BOOL = np.dtype(np.bool_)

OUTPUTS: dict[str, DType] = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
FLOATS: dict[str, DType] = OUTPUTS | {
    "f8e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f8e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "f8e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
INTEGERS: dict[str, DType] = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
BY_NAME: dict[str, DType] = FLOATS | INTEGERS | {"bool": BOOL}
_NAMES = {dtype: name for name, dtype in BY_NAME.items()}


def in_native_order(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder()


def name_of(dtype: DType) -> str:
    """The short name, such as `bf16`, whatever the byte order."""
    return _NAMES.get(in_native_order(dtype)) or str(dtype)


def is_float(dtype: DType) -> bool:
    return name_of(dtype) in FLOATS


def holds_numbers(dtype: DType) -> bool:
    """Narrower integers are more likely bits, or quantised values."""
    return is_float(dtype) or (dtype.kind in "iu" and dtype.itemsize >= 4)


def limits(dtype: DType) -> Any:
    """`finfo`, also for the types that NumPy's own doesn't know."""
    return ml_dtypes.finfo(in_native_order(dtype))


def output_dtype(wanted: Any) -> DType:
    """The result type that `wanted`, a short name or a dtype of NumPy, PyTorch or JAX, stands for."""
    try:
        wanted = str(wanted).removeprefix("torch.") if type(wanted).__module__ == "torch" else wanted
        dtype: DType = BY_NAME[wanted] if wanted in BY_NAME else np.dtype(wanted)
    except TypeError:
        raise InputError(f"{wanted!r} is not a dtype: results are {', '.join(OUTPUTS)}") from None
    if name_of(dtype) not in OUTPUTS:
        raise InputError(f"results are {', '.join(OUTPUTS)}, not {name_of(dtype)}")
    return dtype


def result_dtype(dtype: DType) -> DType:
    """The default result type for an input: its own, f32 for fp8, and f64 for integers."""
    return OUTPUTS.get(name_of(dtype)) or (F32 if is_float(dtype) else F64)
