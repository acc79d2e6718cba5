"""Finds the OpenMP runtime that PyTorch has loaded, so that kernels can run on its threads.

Those threads spin for a while after each operator. Threads of our own would compete with them for the same cores, and
would find the rows in another core's cache.
"""

import ctypes
import sys
from typing import NamedTuple

from softmaxkit import system


class Runtime(NamedTuple):
    """The addresses of the functions that generated code calls."""

    GOMP_parallel: int
    omp_get_thread_num: int
    omp_get_max_threads: int


HARD_PAUSE = 2  # omp_pause_hard, which ends the threads.


def runtime_of_torch() -> Runtime | None:
    """Return PyTorch's runtime, or None if it has none or it can't be used safely. PyTorch must be loaded."""
    # In a forked child, GNU OpenMP waits for ever on threads that only the parent has.
    if system.may_be_forked():
        return None
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        runtime = Runtime(*(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in Runtime._fields))
        pause = library["omp_pause_resource_all"]
    except AttributeError, OSError:
        return None
    # If our kernels were what started the threads, a child could otherwise no longer use PyTorch's own operators.
    system.before_fork(lambda: pause(HARD_PAUSE))
    return runtime
