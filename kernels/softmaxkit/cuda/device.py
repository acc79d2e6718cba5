"""Where kernels run: on a GPU, or on the CPU in Triton's interpreter."""

import subprocess
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl

from softmaxkit.errors import BackendError

Tensor = Any  # a torch.Tensor
# A value inside a kernel, or a tuple of them. Triton reads its parameters' annotations, and knows no `type` alias.
Lanes: TypeAlias = tl.tensor  # noqa: UP040

INTERPRETED = bool(triton.knobs.runtime.interpret)
OLDEST_CAPABILITY = (8, 0)  # Triton's own limit

_interpreter_lock = threading.Lock()


def describe() -> str:
    """The versions and the device. Raises BackendError, with the reason, if kernels can't run here."""
    versions = f"Triton {triton.__version__}, PyTorch {torch.__version__}"
    if INTERPRETED:
        return f"{versions}, interpreted on the CPU (TRITON_INTERPRET=1), not on a GPU"
    return f"{versions}, {torch.cuda.get_device_name(current())}"


def current() -> Any:
    """The device that host arrays are copied to."""
    if INTERPRETED:
        return torch.device("cpu")
    if reason := _obstacle():
        raise BackendError(f"backend cuda is unavailable: {reason}; use the native backend")
    return torch.device("cuda", torch.cuda.current_device())


def _obstacle() -> str | None:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "PyTorch finds no NVIDIA GPU with a working driver"
    if torch.cuda.get_device_capability() < OLDEST_CAPABILITY:
        return f"{torch.cuda.get_device_name()} is older than compute capability 8.0, which Triton needs"
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, AssertionError, OSError, subprocess.SubprocessError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f"Triton can't build its launcher, which needs a C compiler and Python's headers ({cause})"
    return None


def holds(value: object) -> bool:
    """Whether `value` is a tensor that kernels can use where it is."""
    return isinstance(value, torch.Tensor) and bool(value.is_cuda or (INTERPRETED and value.is_cpu))


def inline(function: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """`triton.jit` for a function that kernels call.

    The interpreter would patch the whole language again on each call, which takes longer than the work.
    """
    jitted = triton.jit(function)
    result: Callable[..., Lanes] = jitted.rewrite() if INTERPRETED else jitted
    return result


@contextmanager
def interpreting() -> Iterator[None]:
    """The interpreter keeps its state in globals, and NumPy warns of the infinities that kernels rely on."""
    with _interpreter_lock, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield
