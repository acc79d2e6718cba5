"""JAX's arrays as NumPy arrays and back. On the CPU they share their memory."""

from typing import Any

import jax
import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError


def to_numpy(name: str, array: Any) -> Array:
    if isinstance(array, jax.core.Tracer):
        reason = f"{name} is being traced by JAX and has no values yet; call this outside jit, grad and vmap"
        raise InputError(reason, operand=name)
    return np.asarray(array)


def from_numpy(array: Array, like: Any) -> Any:
    with jax.enable_x64():  # or an f64 result would silently become f32
        return jax.device_put(array, min(like.devices(), key=lambda device: device.id))
