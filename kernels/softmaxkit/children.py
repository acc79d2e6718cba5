"""A Python process of our own that runs functions on request, through a `multiprocessing` manager."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.managers import BaseManager
from typing import Any

from softmaxkit.errors import BackendError, SoftmaxkitError

PRELOADED = "SOFTMAXKIT_PRELOADED"
# The library must be loaded before anything imports NumPy, which brings the system's C++ runtime.
_PROGRAM = f"""
import contextlib, ctypes, os
with contextlib.suppress(KeyError, OSError):
    ctypes.CDLL(os.environ["{PRELOADED}"])
import {__name__}
{__name__}.serve()
"""


class ChildDiedError(BackendError):
    """The process crashed, or was killed."""

    def __init__(self, message: str, kind: str = "crash") -> None:
        super().__init__(message)
        self.kind = kind


class _Caller:
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except SoftmaxkitError:
            raise
        except Exception as error:  # an engine's own errors may not survive pickling
            raise BackendError(f"failed: {error!r}") from None


class _Manager(BaseManager):
    caller: Callable[[], Any]


_Manager.register("caller", _Caller)


class Child:
    """It ends with this process. Unlike `multiprocessing`'s own children, it doesn't run the user's main module."""

    def __init__(self, name: str, preload: str | None = None) -> None:
        self.name, self._key, self._caller = name, secrets.token_hex(), None
        words, environment = (
            [sys.executable, "-P", "-c", _PROGRAM],
            os.environ | ({PRELOADED: preload} if preload else {}),
        )
        self.process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        print(self._key, file=self.process.stdin, flush=True)
        self._connecting = threading.Lock()

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
        """`function(*arguments)` over there. They must all be picklable. After `seconds`, the process is killed."""
        timer = threading.Timer(seconds or 0, self.process.kill)
        try:
            caller = self._connected()
            if seconds:
                timer.start()
            return caller.call(function, *arguments)
        except (OSError, EOFError) as error:
            raise self._death(seconds if seconds and timer.finished.wait(0.05) else None) from error
        finally:
            timer.cancel()

    def _death(self, late: float | None) -> ChildDiedError:
        if late:
            return ChildDiedError(f"{self.name} was still running after {late:g} s", "hang")
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode
        if status is None or status == -9:
            return ChildDiedError(f"the process that runs {self.name} died; it may have run out of memory")
        how = f"crashed: {signal.strsignal(-status)}" if status < 0 else f"ended its process, with status {status}"
        return ChildDiedError(f"{self.name} {how}")

    def close(self) -> None:
        if self._caller is not None:
            self._caller._close.cancel()  # the proxy would call the process to take its leave
        with self.process:
            self.process.kill()

    def _connected(self) -> Any:
        """On first use, so that several children can start side by side."""
        with self._connecting:
            if self._caller is None and self.process.stdout:
                manager = _Manager(json.loads(self.process.stdout.readline() or '"nowhere"'), self._key.encode())
                manager.connect()
                self._caller = manager.caller()
        return self._caller


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    # On Linux, a name with a leading zero byte leaves no file behind.
    address = f"\0softmaxkit-{secrets.token_hex(8)}" if sys.platform == "linux" else None
    server = _Manager(address, sys.stdin.readline().strip().encode()).get_server()
    print(json.dumps(address or server.address), flush=True)
    os.dup2(2, 1)  # no one reads what an engine prints to the pipe
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # until the parent has gone
    os._exit(0)
