"""oneDNN's softmax primitives, forward and backward."""

import ctypes
import functools
import os
from typing import Any, NamedTuple

import numpy as np

from softmaxkit import dtypes, system
from softmaxkit.backends import onednn_api as api
from softmaxkit.backends.adapter import Peer
from softmaxkit.backends.onednn_api import Handle
from softmaxkit.backends.recipe import Recipe, Run, compose
from softmaxkit.children import PRELOADED, Child
from softmaxkit.dtypes import Array
from softmaxkit.errors import BackendError
from softmaxkit.operations import Op
from softmaxkit.problem import Arrays

# Values of the enumerations in dnnl_types.h.
DATA_TYPES = {"f16": 1, "bf16": 2, "f32": 3, "f64": 7}
LAYOUTS = {"nchw8c": 102, "nchw16c": 78}
TRAINING, INFERENCE = 64, 96
ALGORITHMS = {"softmax": 0x30000, "log-softmax": 0x30001}
TANH, LINEAR, ADD, MULTIPLY, SUBTRACT, LARGEST = 0x21, 0x26, 0x1FFF0, 0x1FFF1, 0x1FFF5, 0x2FFF2
SOURCE, SECOND_SOURCE, RESULT, SOURCE_GRADIENT, RESULT_GRADIENT, SCALE_OF = 1, 2, 17, 129, 145, 4096
MOST_AXES = 12


def version() -> str:
    if child := _child():
        return str(child.call(version))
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

    def __init__(self, recipe: Recipe, x: _Memory, out: _Memory) -> None:
        self.recipe, self.x, self.out, self.full = recipe, x, out, x.description
        self.steps: list[tuple[Handle, dict[int, _Memory], int]] = []

    def describe(self, kind: str, *arguments: Any) -> Handle:
        return Handle("primitive_desc", f"{kind}_primitive_desc_create", api.cpu(), *arguments)

    def add(
        self, description: Handle, inputs: dict[int, _Memory], role: int = RESULT, like: _Memory | None = None
    ) -> _Memory:
        result = _memory(np.empty_like((like or self.x).array), self.recipe)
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
            self.describe("binary", algorithm, first.description, second.description, first.description, attributes),
            inputs,
            like=first,
        )

    def affine(self, x: _Memory, factor: float, addend: _Memory | None) -> _Memory:
        return self.elementwise(LINEAR, x, factor) if addend is None else self.binary(ADD, x, addend, factor)

    def multiply(self, first: _Memory, second: _Memory) -> _Memory:
        return self.binary(MULTIPLY, first, second)

    def tanh(self, x: _Memory) -> _Memory:
        return self.elementwise(TANH, x)

    def normalising(self, op: Op, purpose: int) -> Handle:
        return self.describe("softmax_forward", purpose, ALGORITHMS[op], self.full, self.full, self.recipe.axis, None)

    def largest(self, x: _Memory) -> _Memory:
        if x.array.shape == self.out.array.shape:
            return x
        arguments = LARGEST, self.full, self.out.description, ctypes.c_float(0), ctypes.c_float(0), None
        return self.add(self.describe("reduction", *arguments), {SOURCE: x}, like=self.out)

    def forward(self, op: Op, z: _Memory) -> _Memory:
        if op == "logsumexp":  # it has no such primitive
            return self.binary(SUBTRACT, self.largest(z), self.largest(self.forward("log-softmax", z)))
        return self.add(self.normalising(op, INFERENCE), {SOURCE: z})

    def backward(self, op: Op, y: _Memory, dy: _Memory) -> _Memory:
        hint = self.normalising(op, TRAINING)
        arguments = ALGORITHMS[op], self.full, self.full, self.full, self.recipe.axis, hint, None
        return self.add(
            self.describe("softmax_backward", *arguments), {RESULT: y, RESULT_GRADIENT: dy}, SOURCE_GRADIENT
        )


def engine(recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    if child := _child():
        return _run_apart(child, recipe, arrays, threads)
    api.use_threads(threads)
    try:
        tensors = {name: _memory(array, recipe) for name, array in arrays.items()}
        primitives = _Primitives(recipe, tensors["x"], tensors["out"])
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


@functools.cache
def _child() -> Child | None:
    """A process that loads oneDNN before NumPy, if this one's C++ runtime is too old for it."""
    try:
        api.library()
    except api.OldRuntimeError:
        if os.environ.get(PRELOADED) == api.location():
            raise
        return Child("oneDNN", preload=api.location())
    return None


system.after_fork(_child.cache_clear)


def _run_apart(child: Child, recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    """Runs at once, since the caller must learn now of work that oneDNN refuses."""
    result: Array = child.call(_run_once, recipe, arrays, threads)
    return lambda: result


def _run_once(recipe: Recipe, arrays: Arrays, threads: int) -> Array:
    return engine(recipe, arrays, threads)()


def _arguments(memories: dict[int, _Memory]) -> Any:
    listed = [api.Argument(role, memory.handle._as_parameter_) for role, memory in memories.items()]
    return (api.Argument * len(listed))(*listed)


PEER = Peer(engine, version, tuple(LAYOUTS))
