"""The engines that can run a problem. Each is imported only when it is chosen."""

import importlib
from typing import NamedTuple, cast

from softmaxkit import system
from softmaxkit.backends.protocol import Backend
from softmaxkit.errors import BackendError
from softmaxkit.problem import Problem


class Listing(NamedTuple):
    abilities: str
    install: str = ""


ONEDNN_INSTALL = "micromamba create -p DIR -c conda-forge onednn, then set SOFTMAXKIT_ONEDNN=DIR"
_ADAPTED = "; options through the adapter"
BACKENDS = {
    "native": Listing("everything, fused into generated vector code"),
    "reference": Listing("everything, in float64 NumPy"),
    "onednn": Listing(f"forward and backward, no f64{_ADAPTED}", ONEDNN_INSTALL),
    "torch": Listing(f"forward and backward{_ADAPTED}", "pip install torch"),
    "onnxruntime": Listing(f"forward, and backward as a graph{_ADAPTED}", "pip install onnx onnxruntime"),
    "jax": Listing(f"forward and backward{_ADAPTED}", "pip install jax"),
    "xnnpack": Listing(f"forward, and backward as a graph, in f32{_ADAPTED}", "pip install ai-edge-litert"),
    "openvino": Listing(f"forward, and backward as a graph, no f64{_ADAPTED}", "pip install onnx openvino"),
    "cuda": Listing("everything, fused into Triton kernels on an NVIDIA GPU", "pip install torch triton"),
}


def is_own(name: object) -> bool:
    """Whether it names the user's own kernel."""
    return isinstance(name, str) and ":" in name


def require_known(name: str) -> None:
    if name not in BACKENDS and not is_own(name):
        own = "or name your own, as ./lib.so:symbol or file.py:function"
        raise BackendError(f"there is no backend {name!r}: choose from {', '.join(BACKENDS)}, {own}")


def load(name: str) -> Backend:
    require_known(name)
    if is_own(name):
        with system.no_fork:
            return cast(Backend, importlib.import_module(f"{__name__}.own").Own(name))
    try:
        with system.no_fork:
            module = importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        raise BackendError(f"backend {name} is not installed ({error}): {BACKENDS[name].install}") from error
    return cast(Backend, getattr(module, "PEER", module))


def for_size(backend: Backend, problem: Problem) -> Backend:
    """Rows of no entries still have a sum. The definition gives it, so that no kernel need allow for them."""
    return backend if problem.size else load("reference")
