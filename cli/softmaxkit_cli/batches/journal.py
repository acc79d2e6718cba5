"""A batch's results, a JSON line each, written so that a kill loses none that was reported."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from softmaxkit_cli.batches.lines import Task
from softmaxkit_cli.batches.places import Place, stamp
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names, writing
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.records import Record
from softmaxkit_cli.reports.plain import to_json

RECORD_START = b'{"schema"'


class Journal:
    """Results go straight to their stream, in order."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream, self.reused = stream, 0

    def still_valid(self, task: Task) -> Record | None:
        """An earlier result for the same command on the same files."""
        return None

    def remember(self, record: Record) -> None:
        """A job has just run."""

    def report(self, record: Record) -> None:
        self.stream.write(to_json(record) + "\n")
        self.stream.flush()


class _Resumed(Journal):
    """New results are added to the old file as they come. The ordered ones replace it only when they are whole."""

    def __init__(self, stream: IO[str], path: Path, old: IO[bytes]) -> None:
        super().__init__(stream)
        self.old = old
        self._offsets: dict[int, int] = {}  # by the hash of a job's text
        self._additions: dict[str, tuple[str, str]] = {}  # by a file's stamp: its next, and the tensor that made it
        old.seek(offset := 0)
        for line in old:
            if not RECORD_START.startswith(line[: len(RECORD_START)]) and line.strip():
                raise _not_results(path)
            if line.endswith(b"\n"):
                self._index(line, offset)
                offset += len(line)
        old.truncate(offset)  # a half-written last line

    def _index(self, line: bytes, offset: int) -> None:
        try:
            record = json.loads(line)
            self._offsets[hash(record["job"])] = offset
            self._note_additions(record)
        except ValueError, LookupError, TypeError:
            pass  # a damaged line's job is run again

    def _note_additions(self, record: Record) -> None:
        for before, after, name in record.get("stamps", {}).get("writes", ()):
            if name is not None and before != after:
                self._additions[before] = after, name

    def still_valid(self, task: Task) -> Record | None:
        if hash(task.text) not in self._offsets:
            return None
        self.old.seek(self._offsets[hash(task.text)])
        record: Record = json.loads(self.old.readline())
        if record["job"] != task.text or record["status"] == "error":
            return None
        stamps = record["stamps"]["reads"] + [after for _, after, _ in record["stamps"]["writes"]]
        places = task.reads + task.writes
        if len(stamps) != len(places) or not all(map(self._unchanged, places, stamps, strict=False)):
            return None
        self.reused += 1
        return record

    def _unchanged(self, place: Place, then: str) -> bool:
        """A tensor stays the same while jobs add others to its file."""
        now = stamp(place)
        for _ in self._additions:
            if then == now or then not in self._additions:
                break
            then, added = self._additions[then]
            if names.may_coincide(added, place.name):
                return False
        return then == now

    def remember(self, record: Record) -> None:
        self._note_additions(record)
        self.old.write(to_json(record).encode() + b"\n")
        self.old.flush()


def _not_results(path: Path) -> CommandError:
    return CommandError(f"{path} holds something other than a batch's results; choose another file for -o")


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which is a link that must be written through, even to a file."""
    return path.absolute().parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


@contextmanager
def journal_at(files: Files, path: Path | None, resume: bool) -> Iterator[Journal]:
    if path is None:
        yield Journal(sys.stdout)
        return
    if not _is_stream(path):
        if path.is_file():
            with path.open("rb") as file:
                if not RECORD_START.startswith(file.read(len(RECORD_START)).strip()):
                    raise _not_results(path)
        writing.unshare(path)
    if not (resume and path.exists()):
        with path.open("w", encoding="ascii") as stream:
            yield Journal(stream)
        return
    ordered = files.temporary(str(path))
    with path.open("a+b") as old, open(ordered.fileno(), "w", encoding="ascii", closefd=False) as stream:
        yield _Resumed(stream, path, old)
    ordered.seek(0)
    with writing.replacing(path, durable=True) as file:
        shutil.copyfileobj(ordered, file)
