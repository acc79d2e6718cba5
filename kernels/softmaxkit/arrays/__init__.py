"""The one door for values of NumPy, PyTorch and JAX, in and out. Neither framework is imported to recognise its own."""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from softmaxkit import imports
from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError
from softmaxkit.quantised import Quantised

# The module here that converts each framework's values, by the framework's own module and classes.
FRAMEWORKS = {"pytorch": ("torch", "Tensor"), "jax": ("jax", "Array", "core.Tracer")}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _framework_of(kind: type) -> Any:
    """The module with `to_numpy` and `from_numpy` for a framework's class; None for any other."""
    for own, (module, *bases) in FRAMEWORKS.items():
        if module in sys.modules and issubclass(kind, attrgetter(*bases)(sys.modules[module])):
            return part(own)
    return None


framework_of: Callable[[type], Any] = lru_cache(256)(_framework_of)


@cache
def part(name: str) -> Any:
    """A module of this package that imports a framework."""
    return imports.load(f"{__name__}.{name}")


def to_numpy(name: str, value: Any) -> Array:
    """Shares the memory of an array or a CPU tensor, whatever its type and strides."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Quantised):
        codes = to_numpy(name, value.codes)
        return value.coding(codes.dtype).values(codes)
    convert: Callable[[str, Any], Array] = (
        framework.to_numpy if (framework := framework_of(type(value))) else _from_python
    )
    return convert(name, value)


def _from_python(name: str, value: Any) -> Array:
    masked = sys.modules.get("numpy.ma")
    parts = value if isinstance(value, list | tuple) else (value,)
    if masked and any(isinstance(part, masked.MaskedArray) and masked.is_masked(part) for part in parts):
        advice = "pass its .data, and mask=~its .mask" if name == "x" else "fill its masked entries with .filled(value)"
        raise InputError(f"{name} is a masked array, whose mask would be ignored; {advice}", operand=name)
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is no array: {error}", operand=name) from error
