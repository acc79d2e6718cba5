"""OpenVINO's CPU plugin, held to f32 arithmetic: by default it would use bf16 where the CPU has that."""

import functools
from typing import Any

import numpy as np

from softmaxkit import telemetry
from softmaxkit.backends.adapter import Peer
from softmaxkit.backends.onnx_graph import Shapes, model_of, shapes_of
from softmaxkit.backends.recipe import Recipe, Run
from softmaxkit.dtypes import BF16, F64, Array, DType
from softmaxkit.errors import BackendError
from softmaxkit.problem import Arrays

openvino = telemetry.import_openvino()
core = functools.cache(openvino.Core)


def version() -> str:
    return f"OpenVINO {openvino.get_version().partition('-')[0]}"


@functools.lru_cache(8)
def _compiled(recipe: Recipe, shapes: Shapes, dtype: DType, threads: int) -> Any:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    model = core().read_model(model_of(recipe, shapes, dtype).SerializeToString())
    return core().compile_model(model, "CPU", settings)


def _tensor(array: Array) -> Any:
    """Shares the array's memory."""
    if array.dtype == BF16:
        return openvino.Tensor(array.view(np.uint16), openvino.Shape(array.shape), openvino.Type.bf16)
    return openvino.Tensor(array, shared_memory=True)


def engine(recipe: Recipe, arrays: Arrays, threads: int) -> Run:
    if arrays["x"].dtype == F64:
        raise BackendError("OpenVINO computes f64 in f32; use backend native")
    request = _compiled(recipe, shapes_of(arrays), arrays["x"].dtype, threads).create_infer_request()
    for name, array in arrays.items():
        request.set_tensor(name, _tensor(array))

    def run() -> Array:
        request.infer(share_outputs=True)
        return arrays["out"]

    return run


PEER = Peer(engine, version)
