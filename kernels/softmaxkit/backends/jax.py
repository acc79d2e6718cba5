"""JAX, compiled by XLA for the CPU. XLA sizes its own thread pool, from the process's cores."""

import functools
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from softmaxkit.backends.adapter import Peer
from softmaxkit.backends.recipe import Recipe, Run, compose
from softmaxkit.dtypes import F64
from softmaxkit.operations import Op
from softmaxkit.problem import Arrays

FORWARD = {
    "softmax": jax.nn.softmax,
    "log-softmax": jax.nn.log_softmax,
    "logsumexp": functools.partial(jax.nn.logsumexp, keepdims=True),
}


def version() -> str:
    return f"JAX {jax.__version__}"


class _Traced:
    def __init__(self, recipe: Recipe) -> None:
        self.axis = recipe.axis
        self.multiply, self.tanh = jnp.multiply, jnp.tanh

    def affine(self, x: Any, factor: float, addend: Any) -> Any:
        return x * factor if addend is None else x * factor + addend

    def forward(self, op: Op, z: Any) -> Any:
        return FORWARD[op](z, self.axis)

    def backward(self, op: Op, y: Any, dy: Any) -> Any:
        """JAX has no kernel that starts from a saved output, so this is the formula that its autodiff derives."""
        if op == "log-softmax":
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
        result = jnp.empty_like(arrays["out"], device=device)

    def run() -> Any:
        nonlocal result
        with precision():
            result = function(result, tensors).block_until_ready()
        return result

    return run


PEER = Peer(engine, version)
