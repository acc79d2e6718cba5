"""The process: quick to start and to end, with one exit status for each outcome."""

import gc
import io
import os
import signal
import sys
from contextlib import suppress

from softmaxkit_cli.records import EXIT_STATUS, INTERRUPTED


def main() -> None:
    gc.disable()  # imports make objects by the hundred thousand, and no garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each of our threads multiplies its own tiles
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    _prepare_streams()
    status = _outcome()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)  # jobs close what they open, and unloading modules takes longer than a small job


def _prepare_streams() -> None:
    """Any name can then be printed in any encoding, and printing to a closed stream is an OSError."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDONLY), "w"))
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _retain_freed_memory() -> None:
    """glibc keeps up to twice the largest block ever freed. With less, each tile's pages would be faulted in anew."""
    bytes(31 << 20)


def _outcome() -> int:
    """Python and Rich would both exit with 1, which here means a mismatch."""
    try:
        from softmaxkit_cli.session import respond

        _retain_freed_memory()
        return respond(sys.argv[1:])
    except KeyboardInterrupt:
        return INTERRUPTED
    except SystemExit as leaving:
        return EXIT_STATUS["error"] if leaving.code else 0
    except Exception:
        with suppress(Exception):
            sys.excepthook(*sys.exc_info())
        return EXIT_STATUS["error"]
