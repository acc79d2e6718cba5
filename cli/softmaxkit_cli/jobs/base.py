"""What every job has."""

import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from softmaxkit.streaming import Progress, unwatched
from softmaxkit_cli.errors import describe
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.records import Record, new_record


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    command: ClassVar[str]
    judges_files: ClassVar[bool] = False  # It gives a verdict on what it reads, and so must not round text.
    as_json: bool = False
    verbose: bool = False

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

    def execute(self, progress: Progress = unwatched) -> Record:
        """Do the job. Whatever goes wrong, short of an interrupt, ends in the record."""
        start, files = time.perf_counter(), Files(self.judges_files)
        try:
            with files:
                fields = self.perform(files, progress)
        except Exception as error:
            if os.environ.get("SOFTMAXKIT_DEBUG"):
                raise
            fields = {"status": "error", "error": describe(error)}
        return new_record(self.command, notes=files.notes, seconds=time.perf_counter() - start) | fields
