"""The disk cache of compiled code. Damaged, missing or unwritable, it only costs time."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs


def folder() -> Path:
    return Path(os.environ.get("SOFTMAXKIT_CACHE") or platformdirs.user_cache_dir("softmaxkit", appauthor=False))


def key(*parts: object) -> str:
    """A name that changes with `parts`, with LLVM and with the library's source."""
    return hashlib.sha256(_own_digest() + repr(parts).encode()).hexdigest()[:32]


def digest_of(package: Path) -> bytes:
    """Of every source file, by name: tables and types far from a generator shape its code too."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(b"\0".join([path.relative_to(package).as_posix().encode(), path.read_bytes(), b""]))
    return digest.digest()


_own_digest = cache(lambda: digest_of(Path(__file__).parents[1]))


def fetch(name: str, make: Callable[[], bytes]) -> bytes:
    """What is stored under `name`, or else what `make` returns, which is then stored."""
    path = folder() / name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored == _sealed(name, stored[32:]):
            return stored[32:]
    content = make()
    temporary = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            temporary.write_bytes(_sealed(name, content))
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    return content


def _sealed(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest() + content
