"""A jobs file's lines, as tasks. No shell ever sees one."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from softmaxkit import system
from softmaxkit_cli import PROGRAM
from softmaxkit_cli.batches.places import Place, places_read, places_written, stamp
from softmaxkit_cli.errors import CommandError, describe
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.records import Record, new_record

COMMANDS = ("run", "check", "check-attention", "audit", "diff")
Parser = Callable[[Sequence[str], Path], Job]
LONGEST_LINE = 1 << 16
_OUTPUT = re.compile(r"(?:^|\0)(?:-o\0?|--output[\0=])([^\0]+)")


@dataclass
class Task:
    """A line and its job, or the reason why it has none."""

    line: int
    text: str
    command: str | None = None
    job: Job | None = None
    refusal: str | None = None
    reads: list[Place] = field(default_factory=list)
    writes: list[Place] = field(default_factory=list)

    def failure(self, reason: str) -> Record:
        return new_record(self.command, status="error", error=reason)

    def execute(self, side_by_side: int = 1) -> Record:
        """The job's record, with what `--resume` needs. It shares this machine's cores among `side_by_side` jobs."""
        assert self.job
        job: Any = self.job
        if side_by_side > 1 and job.limits.threads is None:
            job = replace(job, limits=job.limits._replace(threads=max(1, system.usable_cores() // side_by_side)))
        reads, before = [stamp(place) for place in self.reads], [stamp(place) for place in self.writes]
        record: Record = job.execute()
        writes = [[old, stamp(place), place.name] for old, place in zip(before, self.writes, strict=True)]
        return record | {"stamps": {"reads": reads, "writes": writes}}


def job_lines(label: str, file: IO[str]) -> Iterator[tuple[int, str]]:
    """From the start, each with its number."""
    file.seek(0)
    try:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise CommandError(f"{label}: line {number} is over the limit of {LONGEST_LINE:,} characters")
            if "\0" in line:
                raise UnicodeError
            if (text := line.strip()) and not text.startswith("#"):
                yield number, text
    except UnicodeError as error:
        raise CommandError(f"{label} is not UTF-8 text; save the jobs as UTF-8, one command on each line") from error


def task_for(line: int, text: str, base: Path, parse: Parser, reserved: Sequence[Place] = ()) -> Task:
    """`reserved` are the batch's own files."""
    task = Task(line, text)
    words: list[str] = []
    try:
        words = _split(text)
        task.command = _command_of(words)
        job = parse(words, base)
        task.reads, task.writes = places_read(job.reads), places_written(job.writes)
        _require_repeatable(job, task)
        if taken := [place for place in task.writes for own in reserved if place.path == own.path]:
            raise CommandError(f"{taken[0].path} is one of the batch's own files; write to another name")
        task.job = job
    except Exception as error:
        task.refusal = describe(error)
        if {"#", "\\", "|", ">", "&&"} & set(words):
            task.refusal += " No shell reads this line: put comments on lines of their own, and each job on one line."
        task.writes = task.writes or _intended_output(words, base)
    return task


def _split(text: str) -> list[str]:
    """Quotes group. Backslashes and # are ordinary, as they are in file names."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        words = list(lexer)
    except ValueError:
        raise CommandError("a quote is not closed; put a name that holds ' inside double quotes") from None
    return words[words[0] == PROGRAM :]


def _command_of(words: list[str]) -> str:
    if not words or words[0] not in COMMANDS:
        raise CommandError(
            f"a job starts with {', '.join(COMMANDS[:-1])} or {COMMANDS[-1]}, not {' '.join(words[:1])!r}"
        )
    if "-h" in words or "--help" in words:
        raise CommandError("--help is not a job")
    return words[0]


def _require_repeatable(job: Job, task: Task) -> None:
    if any(name.path is None for name in (*job.reads, *job.writes)):
        raise CommandError("a job can't use - for stdin or stdout; name a file")
    for name, place in zip(job.writes, task.writes, strict=False):
        if any(place.overlaps(read) and not place.holds(read) for read in task.reads):
            raise CommandError(f"{name} is read by this job too, and a job may be run twice; write to another name")


def _intended_output(words: list[str], base: Path) -> list[Place]:
    """What a mistyped line meant to write, so that later jobs don't take an old file for its result."""
    with suppress(CommandError):
        return places_written(names.parse(text, base) for text in _OUTPUT.findall("\0".join(words)))
    return []
