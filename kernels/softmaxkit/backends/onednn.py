"""oneDNN's softmax primitives, forward and backward."""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from softmaxkit import dtypes
from softmaxkit.backends import adapter
from softmaxkit.backends import onednn_api as api
from softmaxkit.backends.adapter import WORKING_BYTES, grain, stages
from softmaxkit.backends.onednn_api import Handle
from softmaxkit.backends.recipe import Recipe, Run, compose
from softmaxkit.dtypes import Array
from softmaxkit.errors import BackendError
from softmaxkit.problem import Arrays

__all__ = ["LAYOUTS", "WORKING_BYTES", "engine", "grain", "prepare", "stages", "version"]

# Values of the enumerations in dnnl_types.h.
DATA_TYPES = {"f16": 1, "bf16": 2, "f32": 3, "f64": 7}
LAYOUTS = {"nchw8c": 102, "nchw16c": 78}
TRAINING, INFERENCE = 64, 96
SOFTMAX, LOG_SOFTMAX, TANH, LINEAR, ADD, MULTIPLY = 0x30000, 0x30001, 0x21, 0x26, 0x1FFF0, 0x1FFF1
SOURCE, SECOND_SOURCE, RESULT, SOURCE_GRADIENT, RESULT_GRADIENT, SCALE_OF = 1, 2, 17, 129, 145, 4096
MOST_AXES = 12


def version() -> str:
    return "oneDNN " + ".".join(map(str, api.library().dnnl_version()[:3]))


class _Memory(NamedTuple):
    array: Array
    description: Handle
    handle: Handle


def _memory(array: Array, recipe: Recipe | None = None) -> _Memory:
    dimensions, data_type = ctypes.c_int64 * MOST_AXES, DATA_TYPES[dtypes.name_of(array.dtype)]
    if array.ndim > MOST_AXES or (recipe and recipe.layout and array.ndim != 5):
        raise api.Unimplemented
    if recipe and recipe.layout:
        logical = dimensions(len(array), recipe.channels or 0, *array.shape[2:4])
        description = Handle(
            "memory_desc", "memory_desc_create_with_tag", 4, logical, data_type, LAYOUTS[recipe.layout]
        )
    else:
        shape = dimensions(*array.shape)
        description = Handle("memory_desc", "memory_desc_create_with_strides", array.ndim, shape, data_type, None)
    handle = Handle("memory", "memory_create", description, api.cpu(), ctypes.c_void_p(array.ctypes.data))
    return _Memory(array, description, handle)


class _Primitives:
    """Records primitives, each with a buffer of its own."""

    def __init__(self, recipe: Recipe, out: _Memory) -> None:
        self.recipe, self.out, self.full = recipe, out, out.description
        self.algorithm = LOG_SOFTMAX if recipe.logarithm else SOFTMAX
        self.steps: list[tuple[Handle, dict[int, _Memory], int]] = []

    def describe(self, kind: str, *arguments: Any) -> Handle:
        return Handle("primitive_desc", f"{kind}_primitive_desc_create", api.cpu(), *arguments)

    def add(self, description: Handle, inputs: dict[int, _Memory], role: int = RESULT) -> _Memory:
        result = _memory(np.empty_like(self.out.array), self.recipe)
        self.steps.append((Handle("primitive", "primitive_create", description), inputs | {role: result}, role))
        return result

    def elementwise(self, algorithm: int, x: _Memory, factor: float = 0.0) -> _Memory:
        numbers = ctypes.c_float(factor), ctypes.c_float(0)
        return self.add(
            self.describe("eltwise_forward", INFERENCE, algorithm, self.full, self.full, *numbers, None), {SOURCE: x}
        )

    def binary(self, algorithm: int, first: _Memory, second: _Memory, factor: float = 1.0) -> _Memory:
        attributes, inputs = Handle("primitive_attr", "primitive_attr_create"), {SOURCE: first, SECOND_SOURCE: second}
        if factor != 1:
            api.call("primitive_attr_set_scales_mask", attributes, SOURCE, 0)
            inputs[SCALE_OF | SOURCE] = _memory(np.array([factor], np.float32))
        return self.add(
            self.describe("binary", algorithm, self.full, second.description, self.full, attributes), inputs
        )

    def affine(self, x: _Memory, factor: float, addend: _Memory | None) -> _Memory:
        return self.elementwise(LINEAR, x, factor) if addend is None else self.binary(ADD, x, addend, factor)

    def multiply(self, first: _Memory, second: _Memory) -> _Memory:
        return self.binary(MULTIPLY, first, second)

    def tanh(self, x: _Memory) -> _Memory:
        return self.elementwise(TANH, x)

    def forward(self, purpose: int) -> Handle:
        return self.describe("softmax_forward", purpose, self.algorithm, self.full, self.full, self.recipe.axis, None)

    def softmax(self, x: _Memory) -> _Memory:
        return self.add(self.forward(INFERENCE), {SOURCE: x})

    def softmax_with_sinks(self, x: _Memory, sinks: _Memory) -> _Memory:
        raise api.Unimplemented

    def backward(self, y: _Memory, dy: _Memory) -> _Memory:
        arguments = self.algorithm, self.full, self.full, self.full, self.recipe.axis, self.forward(TRAINING), None
        return self.add(
            self.describe("softmax_backward", *arguments), {RESULT: y, RESULT_GRADIENT: dy}, SOURCE_GRADIENT
        )


def engine(recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    api.use_threads(threads)
    try:
        tensors = {name: _memory(array, recipe) for name, array in arrays.items()}
        primitives = _Primitives(recipe, tensors["out"])
        compose(recipe, primitives, tensors)
    except api.Unimplemented as error:
        dtype = dtypes.name_of(arrays["x"].dtype)
        raise BackendError(f"oneDNN has no {dtype} kernel for this work on this CPU; use backend native") from error
    _, memories, role = primitives.steps[-1]
    memories[role] = tensors["out"]
    stream, execute = Handle("stream", "stream_create", api.cpu(), 1), api.library().dnnl_primitive_execute
    calls = [(primitive, stream, len(memories), _arguments(memories)) for primitive, memories, _ in primitives.steps]

    def run() -> Array:
        if any(execute(*arguments) for arguments in calls):
            raise BackendError("oneDNN failed to run its primitive")
        api.call("stream_wait", stream)
        return primitives.out.array

    return run


def _arguments(memories: dict[int, _Memory]) -> Any:
    listed = [api.Argument(role, memory.handle._as_parameter_) for role, memory in memories.items()]
    return (api.Argument * len(listed))(*listed)


prepare = functools.partial(adapter.prepare, engine)
