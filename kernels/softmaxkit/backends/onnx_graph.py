"""A recipe as an ONNX model, for the engines that run graphs."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from softmaxkit.backends.recipe import Recipe, compose
from softmaxkit.dtypes import F32, DType
from softmaxkit.operations import Op
from softmaxkit.problem import Arrays
from softmaxkit.sources import Shape

Shapes = tuple[tuple[str, Shape], ...]  # of the inputs and `out`, by name
OPSET, IR_VERSION = 18, 9


def shapes_of(arrays: Arrays) -> Shapes:
    return tuple((name, array.shape) for name, array in arrays.items())


def model_of(recipe: Recipe, shapes: Shapes, dtype: DType) -> Any:
    """16-bit types are cast to f32, as ONNX Runtime's own optimiser does: its CPU provider has no such softmax."""
    working, element = F32 if dtype.itemsize == 2 else dtype, helper.np_dtype_to_tensor_dtype(dtype)
    graph = _Graph(recipe, working)
    result = compose(recipe, graph, {name: graph.cast(name, dtype, working) for name, _ in shapes if name != "out"})
    graph.cast(result, working, dtype)
    graph.nodes[-1].output[0] = "out"
    values = {name: helper.make_tensor_value_info(name, element, shape) for name, shape in shapes}
    outputs = [values.pop("out")]
    return helper.make_model(
        helper.make_graph(graph.nodes, "softmax", list(values.values()), outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )


class _Graph:
    def __init__(self, recipe: Recipe, dtype: DType) -> None:
        self.axis, self.dtype = recipe.axis, dtype
        self.nodes: list[Any] = []

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"value{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.node("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def cast(self, x: str, before: DType, after: DType) -> str:
        return x if before == after else self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(after))

    def affine(self, x: str, factor: float, addend: str | None) -> str:
        scaled = x if factor == 1 else self.multiply(x, self.constant(factor, self.dtype))
        return scaled if addend is None else self.node("Add", scaled, addend)

    def multiply(self, first: str, second: str) -> str:
        return self.node("Mul", first, second)

    def tanh(self, x: str) -> str:
        return self.node("Tanh", x)

    def forward(self, op: Op, z: str) -> str:
        if op == "logsumexp":
            return self.node("ReduceLogSumExp", z, self.constant([self.axis]))
        return self.node({"softmax": "Softmax", "log-softmax": "LogSoftmax"}[op], z, axis=self.axis)

    def backward(self, op: Op, y: str, dy: str) -> str:
        """ONNX has no gradient operator, so this is the formula in standard ones."""
        axes = self.constant([self.axis])
        if op == "log-softmax":
            return self.node("Sub", dy, self.multiply(self.node("Exp", y), self.node("ReduceSum", dy, axes)))
        return self.multiply(y, self.node("Sub", dy, self.node("ReduceSum", self.multiply(y, dy), axes)))
