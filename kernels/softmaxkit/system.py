"""Every call that is particular to an operating system."""

import ctypes
import errno
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def after_fork(action: Callable[[], None]) -> None:
    """Run `action` in each child that this process forks."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def around_fork(before: Callable[[], object], after: Callable[[], None]) -> None:
    """Run `before` ahead of each fork, and `after` in both processes."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


if sys.platform == "win32":
    import msvcrt

    _seeking = threading.Lock()

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            content = os.read(descriptor, min(len(buffer), 1 << 30))
        buffer[: len(content)] = content
        return len(content)

    def write_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, buffer)

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)

else:
    import fcntl

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        return os.preadv(descriptor, (buffer,), offset)

    write_at = os.pwrite

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def reserve(descriptor: int, size: int) -> None:
    """Give a file its size. Where the system can, this claims the space, so a full disk shows at once."""
    if sys.platform == "linux" and size:
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    os.ftruncate(descriptor, size)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock between processes. Its file exists only while someone holds it."""
    while True:
        with path.open("ab") as file:
            _lock(file.fileno())
            if not _names(path, file.fileno()):
                continue  # the last holder removed this file while we waited on it
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return


def _names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def library_name(stem: str, major: int) -> str:
    return {"win32": f"{stem}.dll", "darwin": f"lib{stem}.{major}.dylib"}.get(sys.platform, f"lib{stem}.so.{major}")


def load_library(path: str) -> ctypes.CDLL:
    """A C++ library that needs a newer libstdc++ than NumPy has loaded gets a link namespace of its own."""
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        if sys.platform != "linux" or not any(version in str(error) for version in ("CXXABI_", "GLIBCXX_")):
            raise
    host, namespace = ctypes.CDLL(None), ctypes.c_long(-1)
    host.dlmopen.restype, host.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p

    def open_apart(name: str) -> ctypes.CDLL:
        handle = host.dlmopen(namespace, os.fsencode(name), os.RTLD_NOW)
        if not handle:
            raise OSError(os.fsdecode(host.dlerror()))
        host.dlinfo(ctypes.c_void_p(handle), 1, ctypes.byref(namespace))  # RTLD_DI_LMID
        return ctypes.CDLL(name, handle=handle)

    guest = open_apart("libc.so.6")
    guest.setenv(b"SOFTMAXKIT_APART", b"1", 1)  # makes it copy the environment's table, which ours may free
    _share_thread_keys(host, guest)
    return open_apart(path)


def _share_thread_keys(host: ctypes.CDLL, guest: ctypes.CDLL) -> None:
    """Two C libraries number their thread keys apart, yet store them in one table. Leave the guest only ours."""

    def create(library: ctypes.CDLL) -> int:
        key = ctypes.c_uint()
        library.pthread_key_create(ctypes.byref(key), None)
        return key.value

    reserved = [create(host) for _ in range(2)]
    for key in [create(guest) for _ in range(max(reserved) + 1)]:
        if key in reserved:
            guest.pthread_key_delete(key)


def adopt_thread(library: ctypes.CDLL) -> None:
    """A C library in another namespace has set up its character tables only for the thread that loaded it."""
    if sys.platform == "linux":
        library.uselocale(ctypes.c_void_p(-1))  # LC_GLOBAL_LOCALE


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
