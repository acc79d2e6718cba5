"""Element types and their short names."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from softmaxkit import imports
from softmaxkit.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]

F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
BF16: DType  # `__getattr__` makes it on first use.
BOOL = np.dtype(np.bool_)

# Each type's name in NumPy, ml_dtypes and PyTorch, by its short name.
LONG_NAMES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "bool": "bool",
}
_SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}


class _ByName(Mapping[str, DType]):
    """Dtypes by their short names. Only looking up bf16 or fp8 imports ml_dtypes, which takes 20 to 35 ms."""

    def __init__(self, *prefixes: str) -> None:
        self._names = dict.fromkeys(name for name in LONG_NAMES if name.startswith(prefixes))

    def __getitem__(self, name: str) -> DType:
        if name not in self._names:
            raise KeyError(name)
        return _named(LONG_NAMES[name])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


OUTPUTS = _ByName("f16", "bf16", "f32", "f64")
FLOATS = _ByName("f", "bf")
INTEGERS = _ByName("i", "u")
BY_NAME = _ByName("")


@cache
def _named(long_name: str) -> DType:
    dtype: DType = np.dtype(getattr(np, long_name, None) or getattr(imports.load("ml_dtypes"), long_name))
    return dtype


def __getattr__(name: str) -> DType:
    if name != "BF16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return FLOATS["bf16"]


def in_native_order(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder()


@cache
def name_of(dtype: DType) -> str:
    """The short name, such as `bf16`, whatever the byte order."""
    return _SHORT_NAMES.get(dtype.name) or str(dtype)


def is_float(dtype: DType) -> bool:
    return name_of(dtype) in FLOATS


def holds_numbers(dtype: DType) -> bool:
    """Narrower integers are more likely bits, or quantised values."""
    return is_float(dtype) or (dtype.kind in "iu" and dtype.itemsize >= 4)


@cache
def limits(dtype: DType) -> Any:
    """`finfo`, also for the types that NumPy's own doesn't know."""
    finfo = np.finfo if issubclass(dtype.type, np.floating) else imports.load("ml_dtypes").finfo
    return finfo(in_native_order(dtype))


def output_dtype(wanted: Any) -> DType:
    """The result type that `wanted`, a short name or a dtype of NumPy, PyTorch or JAX, stands for."""
    try:
        wanted = str(wanted).removeprefix("torch.") if type(wanted).__module__ == "torch" else wanted
        dtype: DType = BY_NAME[name] if (name := _SHORT_NAMES.get(wanted, wanted)) in BY_NAME else np.dtype(wanted)
    except TypeError:
        raise InputError(f"{wanted!r} is not a dtype: results are {', '.join(OUTPUTS)}") from None
    if name_of(dtype) not in OUTPUTS:
        raise InputError(f"results are {', '.join(OUTPUTS)}, not {name_of(dtype)}")
    return dtype


def result_dtype(dtype: DType) -> DType:
    """The default result type for an input: its own, f32 for fp8, and f64 for integers."""
    return OUTPUTS.get(name_of(dtype)) or (F32 if is_float(dtype) else F64)
