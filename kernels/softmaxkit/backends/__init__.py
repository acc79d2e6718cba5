"""The engines that can run a problem. Each is imported only when it is chosen."""

import importlib
from typing import NamedTuple, cast

from softmaxkit.backends.protocol import Backend
from softmaxkit.errors import BackendError


class Entry(NamedTuple):
    abilities: str
    install: str = ""


BACKENDS = {
    "native": Entry("everything, fused into generated vector code"),
    "reference": Entry("everything, in float64 NumPy"),
}


def load(name: str) -> Backend:
    if name not in BACKENDS:
        raise BackendError(f"there is no backend {name!r}: choose from {', '.join(BACKENDS)}")
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
    except ImportError as error:
        raise BackendError(f"backend {name} is not installed ({error}): {BACKENDS[name].install}") from error
