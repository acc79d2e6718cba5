"""PyTorch's CPU kernels, called eagerly with preallocated results."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from softmaxkit.arrays import pytorch
from softmaxkit.backends.adapter import Peer
from softmaxkit.backends.recipe import Recipe, Run, compose
from softmaxkit.dtypes import Array
from softmaxkit.operations import Op
from softmaxkit.problem import Arrays


def version() -> str:
    return f"PyTorch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}"


class _Steps:
    """Records calls, each with a buffer of its own."""

    def __init__(self, recipe: Recipe, x: Any) -> None:
        self.recipe, self.x = recipe, x
        self.calls: list[functools.partial[Any]] = []

    def add(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = torch.empty_like(self.x)
        self.calls.append(functools.partial(function, *arguments, out=result, **keywords))
        return result

    def affine(self, x: Any, factor: float, addend: Any) -> Any:
        return self.add(torch.mul, x, factor) if addend is None else self.add(torch.add, addend, x, alpha=factor)

    def multiply(self, first: Any, second: Any) -> Any:
        return self.add(torch.mul, first, second)

    def tanh(self, x: Any) -> Any:
        return self.add(torch.tanh, x)

    def forward(self, op: Op, z: Any) -> Any:
        if op == "logsumexp":
            return self.add(torch.logsumexp, z, self.recipe.axis, True)
        return self.add({"softmax": torch._softmax, "log-softmax": torch._log_softmax}[op], z, self.recipe.axis, False)

    def backward(self, op: Op, y: Any, dy: Any) -> Any:
        function = {"softmax": _backward, "log-softmax": torch._log_softmax_backward_data}[op]
        return self.add(function, dy, y, self.recipe.axis, y.dtype)


def _backward(*arguments: Any, out: Any) -> None:
    torch._softmax_backward_data(*arguments, grad_input=out)


def engine(recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    tensors = {name: pytorch.from_numpy(array) for name, array in arrays.items()}
    steps = _Steps(recipe, tensors["x"])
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


PEER = Peer(engine, version)
