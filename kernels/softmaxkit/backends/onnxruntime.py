"""ONNX Runtime's CPU provider, with its inputs and result bound to our memory."""

import functools
from typing import Any

from onnx import helper

from softmaxkit import telemetry
from softmaxkit.backends.adapter import Peer
from softmaxkit.backends.onnx_graph import Shapes, model_of, shapes_of
from softmaxkit.backends.recipe import Recipe, Run
from softmaxkit.dtypes import Array, DType
from softmaxkit.problem import Arrays

onnxruntime = telemetry.import_onnxruntime()


def version() -> str:
    return f"ONNX Runtime {onnxruntime.__version__}"


@functools.lru_cache(8)
def _session(recipe: Recipe, shapes: Shapes, dtype: DType, threads: int) -> Any:
    model = model_of(recipe, shapes, dtype)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])


def engine(recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    dtype = arrays["x"].dtype
    session = _session(recipe, shapes_of(arrays), dtype, threads)
    binding = session.io_binding()
    for name, array in arrays.items():
        bind = binding.bind_output if name == "out" else binding.bind_input
        bind(name, "cpu", 0, helper.np_dtype_to_tensor_dtype(dtype), array.shape, array.ctypes.data)

    def run() -> Array:
        session.run_with_iobinding(binding)
        return arrays["out"]

    return run


PEER = Peer(engine, version)
