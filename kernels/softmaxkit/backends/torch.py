"""PyTorch's CPU kernels, called eagerly with preallocated results."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from softmaxkit.backends import adapter
from softmaxkit.backends.adapter import WORKING_BYTES, grain, stages
from softmaxkit.backends.recipe import Recipe, Run, compose
from softmaxkit.dtypes import BF16, Array
from softmaxkit.problem import Arrays

__all__ = ["WORKING_BYTES", "engine", "grain", "prepare", "stages", "version"]


def version() -> str:
    return f"PyTorch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}"


def as_tensor(array: Array) -> Any:
    """Shares the array's memory."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # inputs may be read-only
        return (
            torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            if array.dtype == BF16
            else torch.from_numpy(array)
        )


class _Steps:
    """Records calls, each with a buffer of its own."""

    def __init__(self, recipe: Recipe, out: Any) -> None:
        self.recipe, self.out = recipe, out
        self.calls: list[functools.partial[Any]] = []

    def add(self, function: Callable[..., Any], *arguments: Any, like: Any = None, **keywords: Any) -> Any:
        result = torch.empty_like(self.out if like is None else like)
        self.calls.append(functools.partial(function, *arguments, out=result, **keywords))
        return result

    def affine(self, x: Any, factor: float, addend: Any) -> Any:
        return self.add(torch.mul, x, factor) if addend is None else self.add(torch.add, addend, x, alpha=factor)

    def multiply(self, first: Any, second: Any) -> Any:
        return self.add(torch.mul, first, second)

    def tanh(self, x: Any) -> Any:
        return self.add(torch.tanh, x)

    def softmax(self, x: Any) -> Any:
        function = torch._log_softmax if self.recipe.logarithm else torch._softmax
        return self.add(function, x, self.recipe.axis, False, like=x)

    def softmax_with_sinks(self, x: Any, sinks: Any) -> Any:
        axis, parts = self.recipe.axis, [x, sinks.expand_as(x.narrow(self.recipe.axis, 0, 1))]
        longer = self.softmax(self.add(torch.cat, parts, axis, like=torch.cat(parts, axis)))
        return self.add(torch.narrow_copy, longer, axis, 0, x.shape[axis])

    def backward(self, y: Any, dy: Any) -> Any:
        return self.add(_log_backward if self.recipe.logarithm else _backward, dy, y, self.recipe.axis, y.dtype)


_log_backward = torch._log_softmax_backward_data


def _backward(*arguments: Any, out: Any) -> None:
    torch._softmax_backward_data(*arguments, grad_input=out)


def engine(recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    tensors = {name: as_tensor(array) for name, array in arrays.items()}
    steps = _Steps(recipe, tensors["out"])
    compose(recipe, steps, tensors)
    steps.calls[-1].keywords["out"] = tensors["out"]

    def run() -> Array:
        before = torch.get_num_threads()
        if before != threads:
            torch.set_num_threads(threads)
        for call in steps.calls:
            call()
        if before != threads:
            torch.set_num_threads(before)
        return arrays["out"]

    return run


prepare = functools.partial(adapter.prepare, engine)
