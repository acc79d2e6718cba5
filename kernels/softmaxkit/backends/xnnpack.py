"""XNNPACK, as LiteRT's default delegate. LiteRT's own kernels run what it lacks, such as log-softmax."""

import importlib.metadata
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from softmaxkit.backends.adapter import Peer
from softmaxkit.backends.recipe import Recipe, Run, compose
from softmaxkit.dtypes import F32, Array, name_of
from softmaxkit.errors import BackendError
from softmaxkit.operations import Op
from softmaxkit.problem import Arrays
from softmaxkit.sources import Shape


def version() -> str:
    return f"XNNPACK in LiteRT {importlib.metadata.version('ai-edge-litert')}"


def _filled(table: Any, **fields: Any) -> Any:
    vars(table).update(fields)
    return table


class _Model:
    """A tensor is its place in the model."""

    def __init__(self, recipe: Recipe) -> None:
        self.axis = recipe.axis
        self.tensors: list[Any] = []
        self.buffers: list[Any] = [schema.BufferT()]
        self.operators: list[Any] = []
        self.codes: list[Any] = []

    def tensor(self, shape: Shape, constant: Array | None = None) -> int:
        kind = schema.TensorType.INT32 if constant is not None and constant.dtype != F32 else schema.TensorType.FLOAT32
        if constant is not None:
            self.buffers.append(_filled(schema.BufferT(), data=constant.ravel().view(np.uint8)))
        buffer = 0 if constant is None else len(self.buffers) - 1
        self.tensors.append(_filled(schema.TensorT(), shape=list(shape), type=kind, buffer=buffer))
        return len(self.tensors) - 1

    def shape(self, tensor: int) -> Shape:
        return tuple(self.tensors[tensor].shape)

    def apply(
        self, name: str, *inputs: int, shape: Shape | None = None, kind: str | None = None, **options: Any
    ) -> int:
        """The result has the first input's shape, unless another is given. `kind` names its table of options."""
        code, result = getattr(schema.BuiltinOperator, name), self.tensor(shape or self.shape(inputs[0]))
        self.codes.append(_filled(schema.OperatorCodeT(), builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
        operator = _filled(schema.OperatorT(), opcodeIndex=len(self.codes) - 1, inputs=list(inputs), outputs=[result])
        if kind:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = _filled(getattr(schema, f"{kind}OptionsT")(), **options)
        self.operators.append(operator)
        return result

    def reduced(self, name: str, x: int) -> int:
        shape = tuple(1 if axis == self.axis else length for axis, length in enumerate(self.shape(x)))
        return self.apply(
            name, x, self.tensor((1,), np.array(self.axis, np.int32)), shape=shape, kind="Reducer", keepDims=True
        )

    def axis_last(self, x: int) -> int:
        """Swaps the row's axis with the last, and so also back again."""
        order = list(range(len(self.shape(x))))
        order[self.axis], order[-1] = order[-1], order[self.axis]
        if order == sorted(order):
            return x
        shape = tuple(self.shape(x)[axis] for axis in order)
        return self.apply("TRANSPOSE", x, self.tensor((len(order),), np.array(order, np.int32)), shape=shape)

    def subtract(self, first: int, second: int) -> int:
        return self.apply("SUB", first, second, kind="Sub")

    def affine(self, x: int, factor: float, addend: int | None) -> int:
        scaled = x if factor == 1 else self.multiply(x, self.tensor((1,), np.array(factor, F32)))
        return scaled if addend is None else self.apply("ADD", scaled, addend, kind="Add")

    def multiply(self, first: int, second: int) -> int:
        return self.apply("MUL", first, second, kind="Mul")

    def tanh(self, x: int) -> int:
        return self.apply("TANH", x)

    def forward(self, op: Op, z: int) -> int:
        if op == "logsumexp":
            peak = self.reduced("REDUCE_MAX", z)
            return self.affine(
                self.apply("LOG", self.reduced("SUM", self.apply("EXP", self.subtract(z, peak)))), 1, peak
            )
        if op == "log-softmax":
            return self.axis_last(self.apply("LOG_SOFTMAX", self.axis_last(z)))
        return self.axis_last(self.apply("SOFTMAX", self.axis_last(z), kind="Softmax", beta=1.0))

    def backward(self, op: Op, y: int, dy: int) -> int:
        if op == "log-softmax":
            return self.subtract(dy, self.multiply(self.apply("EXP", y), self.reduced("SUM", dy)))
        return self.multiply(y, self.subtract(dy, self.reduced("SUM", self.multiply(y, dy))))

    def serialised(self, inputs: list[int], result: int) -> bytes:
        graph = _filled(
            schema.SubGraphT(), tensors=self.tensors, inputs=inputs, outputs=[result], operators=self.operators
        )
        model = _filled(schema.ModelT(), version=3, operatorCodes=self.codes, subgraphs=[graph], buffers=self.buffers)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def engine(recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    """The interpreter owns its tensors, so the inputs are copied in, once."""
    if arrays["x"].dtype != F32:
        raise BackendError(f"LiteRT has no {name_of(arrays['x'].dtype)} softmax; use backend native")
    model = _Model(recipe)
    inputs = {name: model.tensor(array.shape) for name, array in arrays.items() if name != "out"}
    result = compose(recipe, model, inputs)
    interpreter = Interpreter(model_content=model.serialised(list(inputs.values()), result), num_threads=threads)
    interpreter.allocate_tensors()
    for name, tensor in inputs.items():
        interpreter.set_tensor(tensor, arrays[name])
    invoke, fetch = interpreter._interpreter.Invoke, interpreter.tensor(result)  # `invoke` refuses while a view exists

    def run() -> Array:
        invoke()
        view: Array = fetch()
        return view

    return run


PEER = Peer(engine, version)
