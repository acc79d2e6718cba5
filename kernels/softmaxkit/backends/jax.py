"""JAX, compiled by XLA for the CPU. XLA sizes its own thread pool, from the process's cores."""

import functools
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from softmaxkit.backends import adapter
from softmaxkit.backends.adapter import WORKING_BYTES, grain, stages
from softmaxkit.backends.recipe import Recipe, Run, compose
from softmaxkit.dtypes import F64
from softmaxkit.problem import Arrays

__all__ = ["WORKING_BYTES", "engine", "grain", "prepare", "stages", "version"]


def version() -> str:
    return f"JAX {jax.__version__}"


class _Traced:
    def __init__(self, recipe: Recipe) -> None:
        self.axis, self.logarithm = recipe.axis, recipe.logarithm
        self.multiply, self.tanh = jnp.multiply, jnp.tanh

    def affine(self, x: Any, factor: float, addend: Any) -> Any:
        return x * factor if addend is None else x * factor + addend

    def softmax(self, x: Any) -> Any:
        return (jax.nn.log_softmax if self.logarithm else jax.nn.softmax)(x, self.axis)

    def softmax_with_sinks(self, x: Any, sinks: Any) -> Any:
        sinks = jnp.broadcast_to(sinks, jax.lax.slice_in_dim(x, 0, 1, axis=self.axis).shape)
        return jax.lax.slice_in_dim(self.softmax(jnp.concatenate([x, sinks], self.axis)), 0, -1, axis=self.axis)

    def backward(self, y: Any, dy: Any) -> Any:
        """JAX has no kernel that starts from a saved output, so this is the formula that its autodiff derives."""
        if self.logarithm:
            return dy - jnp.exp(y) * dy.sum(self.axis, keepdims=True)
        return y * (dy - (y * dy).sum(self.axis, keepdims=True))


@functools.lru_cache(64)
def _compiled(recipe: Recipe) -> Any:
    """The last result is donated, so that its memory takes the next one."""

    def function(last: Any, tensors: Any) -> Any:
        return compose(recipe, _Traced(recipe), tensors)

    return jax.jit(function, donate_argnums=0, keep_unused=True)


def engine(recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    precision = jax.enable_x64 if arrays["x"].dtype == F64 else nullcontext
    function, device = _compiled(recipe), jax.devices("cpu")[0]
    with precision():
        tensors = jax.device_put({name: array for name, array in arrays.items() if name != "out"}, device)
        result = jnp.empty_like(tensors["x"], device=device)

    def run() -> Any:
        nonlocal result
        with precision():
            result = function(result, tensors).block_until_ready()
        return result

    return run


prepare = functools.partial(adapter.prepare, engine)
