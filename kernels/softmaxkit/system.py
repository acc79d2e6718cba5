"""Every call that is particular to an operating system."""

import ctypes
import errno
import functools
import importlib
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple


def usable_cores() -> int:
    """Return the default number of threads.

    That is one for each core that this process may run on, held to its container's quota. A limit that the user has
    set for PyTorch holds too, or where PyTorch isn't loaded, one in `OMP_NUM_THREADS`.
    """
    torch_threads = getattr(sys.modules.get("torch._C"), "get_num_threads", None)
    limit = torch_threads() if torch_threads else _openmp_limit()
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), _own_quota(), limit)
    return min(os.process_cpu_count() or 1, limit)


@functools.cache
def _openmp_limit() -> int:
    """As in OpenMP, the variable is read once, a list's first number counts, and an invalid value is ignored."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(first) if first.isdecimal() else 0) or sys.maxsize


def cpu_quota(root: Path) -> int:
    """Whole cores' worth of time, by the tightest limit on this process's control groups and their parents."""
    limits = [sys.maxsize]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # versions 1 and 2
            for part in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                folder = root / "sys/fs/cgroup" / controllers / part
                with suppress(OSError, ValueError):  # no limit is "max" or -1
                    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    limits += [-(-quota // period)] * (quota > 0)
    return min(limits)


_own_quota = functools.cache(lambda: cpu_quota(Path("/")))


class Caches(NamedTuple):
    """Bytes of data that a core finds at each level. The defaults serve where the system doesn't say."""

    first: int = 32 << 10
    second: int = 1 << 20
    last: int = 32 << 20


def cache_sizes(root: Path = Path("/")) -> Caches:
    sizes: dict[int, int] = {}
    for folder in (root / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            sizes |= {} if kind == "Instruction" else {int(level): int(size.removesuffix("K")) << 10}
    if sys.platform == "darwin":
        for number, name in ((1, b"hw.l1dcachesize"), (2, b"hw.l2cachesize"), (3, b"hw.l3cachesize")):
            size_of, room = ctypes.c_uint64(), ctypes.c_size_t(8)
            ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(size_of), ctypes.byref(room), None, ctypes.c_size_t())
            sizes[number] = size_of.value
    known = [size for _, size in sorted(sizes.items()) if size]
    return Caches(known[0], known[1], known[-1]) if len(known) > 1 else Caches()


def after_fork(action: Callable[[], None]) -> None:
    """Run `action` in each child that this process forks."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def before_fork(action: Callable[[], object]) -> None:
    """Run `action` in this process whenever it is about to fork."""
    if sys.platform != "win32":
        os.register_at_fork(before=action)


def may_be_forked() -> bool:
    """Return False only if this process is known to have started a program of its own since it was forked."""
    forked_without_exec = 0x40  # Linux's PF_FORKNOEXEC.
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return flags == 0 or bool(flags & forked_without_exec)  # Sandboxes that emulate Linux report no flags.


# Its fork hook, and logging's, must run after `no_fork` is taken, so they must be registered first. A call can't be
# put off by lazy imports, as a statement could.
importlib.import_module("concurrent.futures.thread")
# Held while importing or compiling: a child would wait for ever on the locks of a thread that it lacks.
no_fork = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)


_seeking = threading.Lock()


@contextmanager
def _moved_to(descriptor: int, offset: int) -> Iterator[None]:
    """The position is put back, for those who read the same file as a stream."""
    with _seeking:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, offset, os.SEEK_SET)
        try:
            yield
        finally:
            os.lseek(descriptor, position, os.SEEK_SET)


def read_by_seeking(descriptor: int, buffer: memoryview, offset: int) -> int:
    with _moved_to(descriptor, offset):
        content = os.read(descriptor, min(len(buffer), 1 << 30))
    buffer[: len(content)] = content
    return len(content)


def write_by_seeking(descriptor: int, buffer: memoryview, offset: int) -> int:
    with _moved_to(descriptor, offset):
        return os.write(descriptor, buffer)


if sys.platform == "win32":
    read_at, write_at = read_by_seeking, write_by_seeking
else:
    write_at = os.pwrite

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        return os.preadv(descriptor, (buffer,), offset)


def sync_folder(path: Path) -> None:
    """Make a rename in this folder last, where the system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def reserve(descriptor: int, size: int) -> None:
    """Give a file its size. Where the system can, this claims the space, so a full disk shows at once."""
    if sys.platform == "linux" and size:
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    os.ftruncate(descriptor, size)


def library_name(stem: str, major: int) -> str:
    return {"win32": f"{stem}.dll", "darwin": f"lib{stem}.{major}.dylib"}.get(sys.platform, f"lib{stem}.so.{major}")


def keep_to_cores(count: int) -> None:
    """Hold this process to its first `count` cores, where the system can."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def set_running(process: int, running: bool) -> None:
    """Freeze or thaw a process, where the system can."""
    if sys.platform != "win32":
        os.kill(process, signal.SIGCONT if running else signal.SIGSTOP)


def end_with_parent() -> None:
    """Have this process killed when its parent ends, where the system can: frozen, it couldn't notice."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def processor_name() -> str:
    if sys.platform == "linux":
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
