"""The process: quick to start and to end, with one exit status for each outcome."""

import gc
import os
import signal
import sys
from contextlib import suppress

INTERRUPTED = 130


def main() -> None:
    gc.disable()  # imports make objects by the hundred thousand, and no garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no matrix is multiplied, and its idle threads spin
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    try:
        from softmaxkit_cli.session import respond

        status = respond(sys.argv[1:])
    except KeyboardInterrupt:
        status = INTERRUPTED
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)  # jobs close what they open, and unloading modules takes longer than a small job
