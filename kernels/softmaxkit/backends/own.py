"""The user's own kernel, `lib.so:symbol` or `file.py:function`. It gets the tensor's own values, as rows.

It runs in a process of its own, so that a crash or a hang is something to report.
"""

import ctypes
import functools
import math
import runpy
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from softmaxkit import arrays, dtypes, system
from softmaxkit.backends.protocol import Kernel
from softmaxkit.children import Child
from softmaxkit.dtypes import Array, DType
from softmaxkit.errors import BackendError
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape, aligned

SECONDS, LOADING_SECONDS = 60.0, 120.0  # for a call, and for the imports of a Python file
MOST_PROCESSES = 4  # Each takes about 30 MB, or 250 MB if the kernel imports PyTorch.
GUARD_BYTES = 1 << 15  # The least on either side of each tensor: more than any unrolled loop overruns.
# No kernel computes these patterns. As floats they are near 0, so any product or sum changes them. Each tensor has its
# own, so that a copy from beyond the end of one to beyond the end of another shows too.
GUARD_FILLS = (0xA5, 0xA6, 0xA7)


class KernelError(BackendError):
    """The kernel raised an error, or gave something that is no result."""


class _Process:
    """The process that has loaded one version of a kernel's file. It ends when nothing refers to it."""

    def __init__(self, name: str, version: object) -> None:
        self.child, self.version, self.symbols = Child(name), version, set[str]()
        weakref.finalize(self, self.child.close)


_processes: dict[Path, _Process] = {}  # By the kernel's file, from the least recently used.


class Own:
    """A backend that calls the user's kernel.

    Args:
        name: `lib.so:symbol` or `file.py:function`.
        seconds: How long one call may take.
    """

    WORKING_BYTES = 48

    def __init__(self, name: str, seconds: float = SECONDS) -> None:
        self.name, self.seconds = name, seconds
        self._file, _, self.symbol = name.rpartition(":")
        self.path  # noqa: B018 (a missing file is refused at once)

    @property
    def path(self) -> Path:
        if not (path := Path(self._file).absolute()).is_file():
            raise BackendError(f"backend {self.name}: there is no file {self._file}")
        return path

    def version(self) -> str:
        self._started()
        return f"your own, in {'Python' if self.path.suffix == '.py' else 'a library'}"

    def grain(self, problem: Problem) -> Shape:
        return (1,) * len(problem.shape)

    def stages(self, problem: Problem) -> NoReturn:
        raise BackendError(f"{self.name} needs whole rows, and one is larger than the memory budget; raise it")

    def prepare(self, problem: Problem, threads: int | None) -> Kernel:
        self.require_plain(problem)

        def kernel(arrays: Arrays, origin: Shape | None = None) -> None:
            process = self._started()
            result = process.child.call(_run, self.path, self.symbol, rows_of(problem, arrays), seconds=self.seconds)
            with np.errstate(all="ignore"):
                arrays["out"].reshape(problem.shape)[...] = from_rows(problem, result)

        return kernel

    def require_plain(self, problem: Problem) -> None:
        """Anything that was done for the kernel would not be its own work."""
        more = problem.options.stated().keys() - {"op", "axis", "flatten", "out_dtype"} | problem.operands.keys() - {
            "x",
            "dy",
            "out",
        }
        if more or problem.operation.per_row:
            what = ", ".join(sorted(more)) or problem.options.op
            raise BackendError(f"{self.name} takes plain rows, without {what}; apply that to the input, or use native")
        if len({dtypes.name_of(operand.dtype) for operand in problem.operands.values()}) > 1:
            raise BackendError(f"{self.name} takes and gives one float type, but the tensors have several")

    def direct(self, problem: Problem, arrays: Arrays) -> Callable[[], Array]:
        """The call in this process, to be timed."""
        self.require_plain(problem)
        rows = rows_of(problem, arrays)
        # A timed call has no guards. This one has, and comes first, so a kernel that works only once is not ranked.
        _run(self.path, self.symbol, rows)
        return _bound(self.path, self.symbol, rows)[0]

    def _started(self) -> _Process:
        """Return the file's process, which all shapes share. Start another if it has died or the file has changed."""
        path = self.path
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        with system.no_fork:
            process = _processes.pop(path, None)
            if not (process and process.version == version and process.child.is_usable):
                process = _Process(self.name, version)
            _processes[path] = process
            if len(_processes) > MOST_PROCESSES:
                del _processes[next(iter(_processes))]
        process.child.name = self.name
        if self.symbol not in process.symbols:
            process.child.call(_load, path, self.symbol, seconds=LOADING_SECONDS)
            process.symbols.add(self.symbol)
        return process


def rows_of(problem: Problem, arrays: Arrays) -> list[Array]:
    last = range(-len(problem.axes), 0)
    moved = (
        np.moveaxis(arrays[name].reshape(problem.shape), problem.axes, last) for name in ("x", "dy") if name in arrays
    )
    return [
        np.ascontiguousarray(one, dtypes.in_native_order(one.dtype)).reshape(-1, problem.row_length) for one in moved
    ]


def from_rows(problem: Problem, rows: Any) -> Array:
    last = range(-len(problem.axes), 0)
    shape = np.moveaxis(np.broadcast_to(0, problem.shape), problem.axes, last).shape
    return np.moveaxis(arrays.to_numpy("the result", rows).reshape(shape), last, problem.axes)


@functools.cache
def _function(path: Path, symbol: str) -> Any:
    try:
        if path.suffix != ".py":
            return ctypes.CDLL(str(path))[symbol]
        sys.path.insert(0, str(path.parent))
        return runpy.run_path(str(path))[symbol]
    except (AttributeError, KeyError) as error:
        if symbol not in str(error):
            raise BackendError(f"{path.name} can't be loaded: {error!r}") from None
        advice = '; in C++, declare it extern "C"' * (path.suffix != ".py")
        raise BackendError(f"{path.name} has no function {symbol}{advice}") from None
    except (Exception, SystemExit) as error:
        advice = f"; compile it first: cc -O2 -shared -fPIC {path.name} -o {path.stem}.so -lm" * (path.suffix == ".c")
        raise BackendError(f"{path.name} can't be loaded: {error!r}{advice}") from None


def _load(path: Path, symbol: str) -> None:
    _function(path, symbol)


class _Guarded:
    """A tensor between two stretches of the byte `fill`, which show a write outside it."""

    def __init__(self, shape: Shape, dtype: DType, values: Array, fill: int) -> None:
        self.fill = fill
        # A guard spans at least one row, so that a wrong row stride lands in it, and whole cache lines.
        self.margin = -(-max(GUARD_BYTES, shape[-1] * dtype.itemsize) // 64) * 64
        self.memory = aligned((2 * self.margin + math.prod(shape) * dtype.itemsize,), np.dtype(np.uint8), fill)
        self.tensor = self.memory[self.margin : -self.margin].view(dtype).reshape(shape)
        self.tensor[...] = values

    def stray_writes(self) -> Iterator[str]:
        """Yield where the guards were written to, in words."""
        guards = {"before the start": self.memory[: self.margin], "past the end": self.memory[-self.margin :]}
        for place, guard in guards.items():
            if count := int((guard != self.fill).reshape(-1, self.tensor.itemsize).any(1).sum()):
                yield f"{count:,} element{'s' * (count > 1)} {place}"


def _bound(path: Path, symbol: str, inputs: list[Array]) -> tuple[Callable[[], Array], list[_Guarded]]:
    """Return the call, and its copies of the inputs followed by its result, which starts as NaN."""
    function, shape = _function(path, symbol), inputs[0].shape
    contents = zip((*inputs, np.array(np.nan)), GUARD_FILLS, strict=False)
    buffers = [_Guarded(shape, inputs[0].dtype, values, fill) for values, fill in contents]
    *tensors, result = (buffer.tensor for buffer in buffers)
    if path.suffix == ".py":
        return functools.partial(function, *tensors), buffers
    arguments = [*(one.ctypes.data_as(ctypes.c_void_p) for one in (*tensors, result)), *map(ctypes.c_int64, shape)]

    def call() -> Array:
        function(*arguments)
        return result

    return call, buffers


def _run(path: Path, symbol: str, inputs: list[Array]) -> Array:
    call, buffers = _bound(path, symbol, inputs)
    try:
        with np.errstate(all="ignore"):
            result = arrays.to_numpy("its result", call())
    except (Exception, SystemExit) as error:
        raise KernelError(f"{symbol} raised {error!r}") from None
    if result.shape != inputs[0].shape or not dtypes.is_float(result.dtype):
        given = "nothing" if result.dtype == object else f"{dtypes.name_of(result.dtype)} {list(result.shape)}"
        raise KernelError(f"{symbol} returned {given}, but must return floats of shape {list(inputs[0].shape)}")
    names = ["its input x"] if len(inputs) == 1 else ["its input y", "its input dy"]
    for name, buffer in zip([*names, "its result"], buffers, strict=True):
        if places := " and ".join(buffer.stray_writes()):
            raise KernelError(f"{symbol} wrote {places} of {name}")
    for name, buffer, original in zip(names, buffers, inputs, strict=False):
        if not np.array_equal(buffer.tensor.view(np.uint8), original.view(np.uint8)):
            raise KernelError(f"{symbol} changed {name}, which its caller may still need; work on a copy")
    # The result starts as NaN, so an element that is never written fails, unless NaN is right for it.
    if path.suffix != ".py" and (is_nan := np.isnan(result)).any():
        first, result[...] = result.copy(), 0
        unwritten = is_nan & ~np.isnan(call())
        if unwritten.all():
            raise KernelError(f"{symbol} never writes its result, or reads it before it has written it")
        if any(unwritten[~(one < np.inf).all(-1)].any() for one in inputs):
            raise KernelError(f"{symbol} leaves elements unwritten in a row that holds NaN or infinity")
        return first
    return result
