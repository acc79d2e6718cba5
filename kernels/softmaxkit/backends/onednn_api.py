"""Finds oneDNN 3 and calls its C API."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from softmaxkit import system
from softmaxkit.backends import ONEDNN_INSTALL
from softmaxkit.errors import BackendError

UNIMPLEMENTED = 3
CPU = 1


class Unimplemented(BackendError):
    """oneDNN has no kernel for what was described."""


class OldRuntimeError(BackendError):
    """This process has loaded an older C++ runtime than oneDNN needs."""


class Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


def location() -> str:
    name, chosen = system.library_name("dnnl", 3), os.environ.get("SOFTMAXKIT_ONEDNN")
    prefixes = [Path(prefix) for prefix in (chosen, os.environ.get("CONDA_PREFIX"), sys.prefix) if prefix]
    folders = prefixes[:1] if chosen else [*prefixes, Path(sys.prefix, "onednn")]
    found = (path for folder in folders for path in (folder, folder / name, folder / "lib" / name) if path.is_file())
    return str(next(found, chosen or name))


@cache
def library() -> Any:
    try:
        loaded = ctypes.CDLL(location())
    except OSError as error:
        kind = OldRuntimeError if "CXXABI_" in str(error) or "GLIBCXX_" in str(error) else BackendError
        raise kind(f"backend onednn needs oneDNN 3 ({error}): {ONEDNN_INSTALL}") from error
    if not hasattr(loaded, "dnnl_softmax_forward_primitive_desc_create"):
        raise BackendError(f"backend onednn needs oneDNN 3, and {location()} is something else: {ONEDNN_INSTALL}")
    loaded.dnnl_version.restype = ctypes.POINTER(ctypes.c_int)
    return loaded


def call(function: str, *arguments: Any) -> None:
    status = getattr(library(), f"dnnl_{function}")(*arguments)
    if status:
        raise (Unimplemented if status == UNIMPLEMENTED else BackendError)(
            f"oneDNN's {function} failed with status {status}"
        )


class Handle:
    """An object made by `dnnl_<maker>`, and destroyed with this one."""

    def __init__(self, kind: str, maker: str, *arguments: Any) -> None:
        self._as_parameter_, self._needs = ctypes.c_void_p(), arguments
        self._destroy = getattr(library(), f"dnnl_{kind}_destroy")
        call(maker, ctypes.byref(self._as_parameter_), *arguments)

    def __del__(self) -> None:
        if self._as_parameter_:
            self._destroy(self._as_parameter_)


@cache
def cpu() -> Handle:
    return Handle("engine", "engine_create", CPU, ctypes.c_size_t(0))


def use_threads(threads: int) -> None:
    """For the calling thread. Builds without OpenMP choose for themselves."""
    if hasattr(library(), "omp_set_num_threads"):
        library().omp_set_num_threads(threads)
