"""The engines that can run a problem. Each is imported only when it is chosen."""

from typing import NamedTuple, cast

from softmaxkit import imports
from softmaxkit.backends.protocol import Backend
from softmaxkit.errors import BackendError
from softmaxkit.problem import Problem


class Listing(NamedTuple):
    abilities: str
    install: str = ""


ONEDNN_INSTALL = "micromamba create -p DIR -c conda-forge onednn, then set SOFTMAXKIT_ONEDNN=DIR"
_ADAPTED = "; options through the adapter"
# A backend that needs other packages has an extra of its own name.
BACKENDS = {
    "native": Listing("everything, fused into generated vector code"),
    "reference": Listing("everything, in float64 NumPy"),
    "onednn": Listing(f"forward and backward, no f64{_ADAPTED}", ONEDNN_INSTALL),
    **{
        name: Listing(abilities, imports.install_advice(name))
        for name, abilities in {
            "torch": f"forward and backward{_ADAPTED}",
            "onnxruntime": f"forward, and backward as a graph{_ADAPTED}",
            "jax": f"forward and backward{_ADAPTED}",
            "xnnpack": f"forward, and backward as a graph, in f32{_ADAPTED}",
            "openvino": f"forward, and backward as a graph, no f64{_ADAPTED}",
            "cuda": "everything, fused into Triton kernels on an NVIDIA GPU",
        }.items()
    },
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
        return cast(Backend, imports.load(f"{__name__}.own").Own(name))
    try:
        module = imports.load(f"{__name__}.{name}")
    except ImportError as error:
        raise BackendError(
            f"backend {name} needs packages that are not installed ({error}): {BACKENDS[name].install}"
        ) from error
    return cast(Backend, getattr(module, "PEER", module))


def for_size(backend: Backend, problem: Problem) -> Backend:
    """Rows of no entries still have a sum. The definition gives it, so that no kernel need allow for them."""
    return backend if problem.size else load("reference")
