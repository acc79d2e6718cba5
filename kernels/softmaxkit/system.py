"""Every call that is particular to an operating system."""

import errno
import os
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
