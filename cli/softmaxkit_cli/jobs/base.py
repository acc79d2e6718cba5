"""What every job has, and the record that it ends in."""

import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from softmaxkit.streaming import Progress
from softmaxkit_cli.errors import describe
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName

Record = dict[str, Any]  # plain JSON data, except that floats may be NaN or infinite
SCHEMA = 1
EXIT_STATUS = {"ok": 0, "pass": 0, "fail": 1, "error": 2}


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    command: ClassVar[str]
    as_json: bool = False

    @property
    def reads(self) -> list[TensorName]:
        return []

    @property
    def writes(self) -> list[TensorName]:
        return []

    @property
    def reports_on_stderr(self) -> bool:
        return any(name.path is None for name in self.writes)

    @abstractmethod
    def perform(self, files: Files, progress: Progress) -> Record:
        """The record's own fields. `status` defaults to `ok`."""

    def execute(self, progress: Progress = lambda share: None) -> Record:
        """Do the job. Whatever goes wrong, short of an interrupt, ends in the record."""
        start, files = time.perf_counter(), Files()
        try:
            with files:
                fields = self.perform(files, progress)
        except Exception as error:
            if os.environ.get("SOFTMAXKIT_DEBUG"):
                raise
            fields = {"status": "error", "error": describe(error)}
        return new_record(self.command, notes=files.notes, seconds=time.perf_counter() - start) | fields


def new_record(command: str | None, **fields: object) -> Record:
    empty: Record = {
        "schema": SCHEMA,
        "command": command,
        "status": "ok",
        "error": None,
        "notes": [],
        "seconds": 0.0,
    }
    return empty | ({"causes": []} if command == "check" else {}) | fields
