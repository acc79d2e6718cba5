"""From the words of a command line to a printed record and an exit status."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

import typer

from softmaxkit_cli import PROGRAM, commands
from softmaxkit_cli.errors import describe
from softmaxkit_cli.records import EXIT_STATUS, INTERRUPTED, Record, new_record
from softmaxkit_cli.reports.plain import printable, to_json
from softmaxkit_cli.reports.progress import progress_bar

COMPLETION = "_SOFTMAXKIT_COMPLETE"


def respond(words: Sequence[str]) -> int:
    if COMPLETION in os.environ:
        commands.build().main(list(words), PROGRAM, COMPLETION)
    name = words[0] if words and words[0] in commands.NAMES else None
    as_json, stream, status = "--json" in words, sys.stdout, None
    verbose = False
    try:
        job = commands.parse(words)
        as_json, verbose, stream = job.as_json, job.verbose, sys.stderr if job.reports_on_stderr else stream
        gc.freeze()
        gc.enable()
        with progress_bar(job.command) as progress:
            record = job.execute(progress)
    except typer.Exit as done:
        return int(done.exit_code)
    except KeyboardInterrupt:
        record, status = new_record(name, status="error", error="interrupted"), INTERRUPTED
    except Exception as error:
        if os.environ.get("SOFTMAXKIT_DEBUG"):
            raise
        record = new_record(name, status="error", error=describe(error))
    try:
        _present(record, as_json, verbose, stream)
    except Exception as error:
        with suppress(OSError):
            print(f"error: the report can't be printed: {describe(error)}", file=sys.stderr)
        return EXIT_STATUS["error"]
    return status or EXIT_STATUS[record["status"]]


def _present(record: Record, as_json: bool, verbose: bool, stream: IO[str]) -> None:
    if record["error"]:
        print(f"error: {printable(record['error'])}", file=sys.stderr)
    if as_json:
        print(to_json(record), file=stream)
    elif not record["error"] or record.get("tensors"):
        from softmaxkit_cli.reports.terminal import console_for

        console, module = console_for(stream), record["command"].replace("-", "_")
        with console.capture() as report:
            importlib.import_module(f"softmaxkit_cli.reports.{module}").draw(record | {"verbose": verbose}, console)
        # In one piece, so that a reader who wants only the first line doesn't break the pipe.
        stream.write("".join(f"{line.rstrip()}\n" for line in report.get().splitlines()))
    stream.flush()
