"""A workload as PyTorch's users would write it for a GPU, to be run eagerly or compiled."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from softmaxkit.arrays import pytorch
from softmaxkit.backends.adapter import Laid
from softmaxkit.backends.recipe import Recipe, compose
from softmaxkit.cuda.device import Tensor
from softmaxkit.operations import Op

Function = Callable[[Mapping[str, Tensor]], Tensor]


class _Steps:
    """Each allocates its result: the caching allocator costs the device nothing, and the compiler can fuse them."""

    def __init__(self, recipe: Recipe) -> None:
        self.axis = recipe.axis

    def affine(self, x: Tensor, factor: float, addend: Tensor | None) -> Tensor:
        return x * factor if addend is None else torch.add(addend, x, alpha=factor)

    def multiply(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def forward(self, op: Op, z: Tensor) -> Tensor:
        if op == "logsumexp":
            return z.logsumexp(self.axis, keepdim=True)
        return {"softmax": z.softmax, "log-softmax": z.log_softmax}[op](self.axis)

    def backward(self, op: Op, y: Tensor, dy: Tensor) -> Tensor:
        aten = torch.ops.aten
        function = {"softmax": aten._softmax_backward_data, "log-softmax": aten._log_softmax_backward_data}[op]
        return function(dy, y, self.axis, y.dtype)


def eager(laid: Laid, where: Any) -> tuple[Function, dict[str, Tensor]]:
    """The function and its tensors."""
    steps, recipe = _Steps(laid.recipe), laid.recipe
    tensors = {name: pytorch.copied_to(where, array) for name, array in laid.tensors.items() if name != "out"}
    return lambda inputs: compose(recipe, steps, inputs), tensors


def compiled(function: Function) -> Function:
    """For these very shapes, on the first call."""
    torch.compiler.reset()  # PyTorch compiles one function only a few times over
    result: Function = torch.compile(function, fullgraph=True, dynamic=False)
    return result
