"""`batch`: a file of jobs, with a result for each."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from softmaxkit.streaming import Progress
from softmaxkit_cli.batches import lines, workers
from softmaxkit_cli.batches.journal import journal_at
from softmaxkit_cli.batches.places import places_written
from softmaxkit_cli.batches.schedule import Schedule
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import writing
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.jobs.outcomes import Outcomes
from softmaxkit_cli.records import Record
from softmaxkit_cli.reports import junit


@dataclass(frozen=True, kw_only=True)
class BatchJob(Job):
    command = "batch"
    parse: lines.Parser
    jobs: Path | None  # None: stdin
    output: Path | None = None
    junit: Path | None = None
    resume: bool = False
    processes: int = 1
    scheduler: str | None = None

    @property
    def reads(self) -> list[TensorName]:
        return [TensorName(self.jobs)]

    @property
    def writes(self) -> list[TensorName]:
        return [TensorName(self.output), *([TensorName(self.junit)] if self.junit else [])]

    @property
    def reports_on_stderr(self) -> bool:
        return not (self.as_json and self.output)

    def perform(self, files: Files, progress: Progress) -> Record:
        self._require_distinct_files()
        label, text = str(self.jobs or "stdin"), self._read(files)
        count = sum(1 for _ in lines.job_lines(label, text))
        if not count:
            raise CommandError(f"{label} holds no jobs; each line is a command such as run, check or diff")
        base = self.jobs.parent if self.jobs and self.jobs.is_file() else Path()
        base = base.absolute() if self.scheduler else base
        own = places_written([*self.reads, *self.writes])
        tasks = (lines.task_for(number, line, base, self.parse, own) for number, line in lines.job_lines(label, text))
        with (
            self._tally(files) as tally,
            workers.cluster(self.scheduler) if self.scheduler else workers.local(min(self.processes, count)) as pool,
            journal_at(files, self.output, self.resume) as journal,
        ):
            for done, record in enumerate(Schedule(pool, journal).results(tasks), 1):
                journal.report(record)
                tally.add(record)
                progress(done / count)
        return tally.summary() | {"reused": journal.reused, "results": str(self.output or "stdout")}

    def _require_distinct_files(self) -> None:
        paths = [os.path.realpath(path) for path in (self.jobs, self.output, self.junit) if path]
        if len(set(paths)) < len(paths):
            raise CommandError("the jobs file, -o and --junit must be three different files")

    def _read(self, files: Files) -> IO[str]:
        """A copy, since the lines are read twice and may be edited while they run."""
        if self.jobs is None and (sys.stdin is None or sys.stdin.isatty()):
            raise CommandError("- reads jobs from stdin, but nothing is piped in")
        source = files.enter_context(self.jobs.open("rb")) if self.jobs else sys.stdin.buffer
        return files.enter_context(io.TextIOWrapper(cast(io.BufferedRandom, files.spool("jobs", source)), "utf-8-sig"))

    @contextmanager
    def _tally(self, files: Files) -> Iterator[Outcomes]:
        if self.junit is None:
            yield Outcomes(None)
            return
        writing.require_writable(self.junit)
        start, cases = time.perf_counter(), files.temporary(str(self.junit))
        yield (tally := Outcomes(cases))
        with writing.replacing(self.junit) as file:
            junit.write(file, tally.counts, time.perf_counter() - start, cases)
