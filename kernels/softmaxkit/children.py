"""A Python process of our own that runs functions on request. Requests and replies are pickled over two pipes."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any, cast

from softmaxkit import system
from softmaxkit.errors import BackendError, SoftmaxkitError

PRELOADED = "SOFTMAXKIT_PRELOADED"
# The pipes move to other descriptors first, so that nothing that an engine prints or reads can disturb them.
# The library must be loaded before anything imports NumPy, which brings the system's C++ runtime.
_PROGRAM = f"""
import contextlib, ctypes, os
requests, replies = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
with contextlib.suppress(KeyError, OSError):
    ctypes.CDLL(os.environ["{PRELOADED}"])
import {__name__}
{__name__}.serve(open(requests, "rb"), open(replies, "wb"))
"""


class ChildDiedError(BackendError):
    """The process crashed, or was killed."""

    def __init__(self, message: str, kind: str = "crash") -> None:
        super().__init__(message)
        self.kind = kind


class Child:
    """A process that ends with this one. Unlike `multiprocessing`'s children, it doesn't run the user's main module.

    Args:
        name: What it runs, for messages.
        preload: A shared library to load before anything else.
    """

    def __init__(self, name: str, preload: str | None = None) -> None:
        self.name, self._parent, self._calling, self._closed = name, os.getpid(), threading.Lock(), threading.Event()
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._keep, args=(preload, started), daemon=True).start()
        self.process = started.result()

    def _keep(self, preload: str | None, started: Future[subprocess.Popen[bytes]]) -> None:
        """Start the process, and wait until it is closed: Linux kills it when the thread that started it ends."""
        words = [sys.executable, "-P", "-c", _PROGRAM]
        environment = os.environ | ({PRELOADED: preload} if preload else {})
        try:
            started.set_result(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment))
        except OSError as error:
            started.set_exception(error)
        else:
            self._closed.wait()

    @property
    def is_usable(self) -> bool:
        """Whether it still runs, and belongs to this process rather than to the one that this was forked from."""
        return self._parent == os.getpid() and self.process.poll() is None

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
        """Return `function(*arguments)`, run over there. All must be picklable. After `seconds`, kill the process."""
        requests, replies = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        timer = threading.Timer(seconds or 0, self.process.kill)
        with self._calling:
            try:
                if seconds:
                    timer.start()
                pickle.dump(pickle.dumps((function, arguments)), requests)
                requests.flush()
                result, error = pickle.load(replies)
            except (OSError, EOFError, ValueError, pickle.UnpicklingError) as lost:
                raise self._death(seconds if seconds and timer.finished.wait(0.05) else None) from lost
            except BaseException:
                self.close()  # After Ctrl-C, the next call would get this one's reply.
                raise
            finally:
                timer.cancel()
        if error:
            raise error
        return result

    def _death(self, late: float | None) -> ChildDiedError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode
        self.close()
        if late:
            return ChildDiedError(f"{self.name} was still running after {late:g} s", "hang")
        if status is None or status == -9:
            return ChildDiedError(f"the process that runs {self.name} died; it may have run out of memory")
        how = f"crashed: {signal.strsignal(-status)}" if status < 0 else f"ended its process, with status {status}"
        return ChildDiedError(f"{self.name} {how}")

    def close(self) -> None:
        """End the process. In a forked copy of its parent, this leaves it alone."""
        if self._parent == os.getpid():
            with suppress(OSError), self.process:
                self.process.kill()
            self._closed.set()


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Answer requests until the parent has gone. This is the child's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    system.end_with_parent()
    pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """A thread of its own reads the pipe, so that its end is noticed even while a function hangs."""
        with suppress(Exception):
            while True:
                pending.put(pickle.load(requests))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        replies.write(_reply(pending.get()))
        replies.flush()


def _reply(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps((function(*arguments), None))
    except SoftmaxkitError as error:
        return pickle.dumps((None, error))
    except Exception as error:  # An engine's own errors may not survive pickling.
        return pickle.dumps((None, BackendError(f"failed: {error!r}")))
