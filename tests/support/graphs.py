"""Small ONNX models, written by hand."""

import numpy as np
import onnx
from onnx import helper

node = helper.make_node
F32 = np.float32


def described(name, array=None):
    if array is None:
        return onnx.ValueInfoProto(name=name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def graph(nodes, inputs=None, constants=None, outputs=("y",)):
    initialisers = [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    ends = [described(*pair) for pair in (inputs or {}).items()], [described(name) for name in outputs]
    return helper.make_graph(nodes, "graph", *ends, initialisers)


def save(nodes, inputs, constants=None, opset=18, outputs=("y",), **settings):
    """As model.onnx, with its inputs as inputs.npz."""
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph(nodes, inputs, constants, outputs), opset_imports=opsets, ir_version=10)
    onnx.save(model, "model.onnx", **settings)
    np.savez("inputs.npz", **inputs)


def microsoft(kind, inputs, outputs=("y",), **attributes):
    return node(kind, inputs, outputs, domain="com.microsoft", **attributes)


def block(x="x", y="y", scale="scale", mask="addend", axis=-1, k=None):
    """Attention as an exporter writes it, with x as its queries, keys and values."""
    nodes = [
        node("Transpose", [k or x], [f"{y}.k"], perm=[0, 1, 3, 2]),
        node("MatMul", [x, f"{y}.k"], [f"{y}.product"]),
        node("Mul", [f"{y}.product", scale], [f"{y}.scaled"]),
        node("Add", [f"{y}.scaled", mask], [f"{y}.z"]) if mask else node("Identity", [f"{y}.scaled"], [f"{y}.z"]),
    ]
    return [*nodes, node("Softmax", [f"{y}.z"], [f"{y}.p"], f"to {y}", axis=axis), node("MatMul", [f"{y}.p", x], [y])]
