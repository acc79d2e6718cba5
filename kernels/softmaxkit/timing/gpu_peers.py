"""A workload as PyTorch's users would write it for a GPU, to be run eagerly or compiled."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from softmaxkit.backends.recipe import Recipe, compose
from softmaxkit.cuda import transfer
from softmaxkit.cuda.device import Tensor
from softmaxkit.timing import forms
from softmaxkit.timing.workloads import Workload

Function = Callable[[Mapping[str, Tensor]], Tensor]


class _Operations:
    """Each allocates its result: the caching allocator costs the device nothing, and the compiler can fuse them."""

    def __init__(self, recipe: Recipe) -> None:
        self.logarithm, self.axis = recipe.logarithm, recipe.axis

    def affine(self, x: Tensor, factor: float, addend: Tensor | None) -> Tensor:
        return x * factor if addend is None else torch.add(addend, x, alpha=factor)

    def multiply(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(self.axis) if self.logarithm else x.softmax(self.axis)

    def softmax_with_sinks(self, x: Tensor, sinks: Tensor) -> Tensor:
        longer = torch.cat([x, sinks.expand_as(x.narrow(self.axis, 0, 1))], self.axis)
        return self.softmax(longer).narrow(self.axis, 0, x.shape[self.axis])

    def backward(self, y: Tensor, dy: Tensor) -> Tensor:
        aten = torch.ops.aten
        function = aten._log_softmax_backward_data if self.logarithm else aten._softmax_backward_data
        return function(dy, y, self.axis, y.dtype)


def eager(workload: Workload, where: Any) -> tuple[Function, dict[str, Tensor]]:
    """The function and its tensors. Raises BackendError for work that PyTorch has no operations for."""
    recipe, arrays = forms.as_recipe(workload, layouts=())
    operations = _Operations(recipe)
    del arrays["out"]
    tensors = {name: transfer.to_device(array, where).view(array.shape) for name, array in arrays.items()}
    return lambda inputs: compose(recipe, operations, inputs), tensors


def compiled(function: Function) -> Function:
    """For these very shapes, on the first call."""
    torch.compiler.reset()  # PyTorch compiles one function only a few times over
    result: Function = torch.compile(function, fullgraph=True, dynamic=False)
    return result
