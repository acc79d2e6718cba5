"""`check`: is a result right for its input, and if not, why."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from softmaxkit import dtypes
from softmaxkit.streaming import Limits, Progress, part_of
from softmaxkit.verify.check.checking import Check
from softmaxkit.verify.records import Verdict
from softmaxkit.verify.tolerance import Tolerance
from softmaxkit_cli.errors import CommandError, naming
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import Captures, TensorName
from softmaxkit_cli.jobs import verdicts
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.jobs.gaps import Gaps
from softmaxkit_cli.jobs.request import Request, describe
from softmaxkit_cli.records import Record


class Pair(NamedTuple):
    check: Check
    names: dict[str, TensorName]
    description: Record


def partner(files: Files, name: TensorName, x: TensorName, captures: Captures) -> TensorName:
    """The tensor that goes with x: by what its `*` matched or, in a file of several, by its name."""
    name = name.filled(captures)
    if captures and name.name is None and x.name in files.catalogue(name.path, raw=bool(name.dtype)).entries:
        return name._replace(name=x.name)
    return name


@dataclass(frozen=True, kw_only=True)
class CheckJob(Job):
    command = "check"
    judges_files = True
    x: TensorName
    observed: TensorName
    request: Request
    tolerance: Tolerance = Tolerance()  # noqa: RUF009 (immutable)
    rows: TensorName | None = None
    report: Path | None = None
    repro: Path | None = None
    limits: Limits = Limits()  # noqa: RUF009 (immutable)

    @property
    def reads(self) -> list[TensorName]:
        return [self.x, self.observed, *self.request.operands.values(), *filter(None, [self.rows])]

    @property
    def writes(self) -> list[TensorName]:
        return [TensorName(path) for path in (self.report, self.repro) if path]

    def perform(self, files: Files, progress: Progress) -> Record:
        page, selected = verdicts.Page(self.report), files.select(self.x)
        self._require_all_paired(files, selected)
        gaps, pairs = Gaps(len(selected)), []
        for x, captures in selected.items():
            with gaps.sparing(x.name):
                pairs.append(self._open(files, x, captures))
        tensors: list[Record] = []
        repro = None
        for done, pair in enumerate(pairs):
            with gaps.sparing(pair.names["x"].name), naming(pair.names):
                part = part_of(progress, done, len(pairs))
                verdict = pair.check.verdict(self.limits, part, with_maps=page.wants_maps)
                page.offer(len(tensors), verdict)
                repro = repro or self._save_repro(files, pair.check, verdict)
                tensors.append(pair.description | verdicts.fields_of(verdict))
        files.finish_reading()
        record = gaps.noted_in(verdicts.overall(tensors) | {"tensors": tensors, "repro": repro})
        return page.write(self.command, record, files.notes)

    def _open(self, files: Files, x: TensorName, captures: Captures) -> Pair:
        name = partner(files, self.observed, x, captures)
        x, name = files.shaped_like(x, files, name), files.shaped_like(name, files, x)
        opened = self.request.open(files, x, captures)
        names = opened.names | {"observed": name} | ({"rows": self.rows.filled(captures)} if self.rows else {})
        observed, rows = files.numbers(name), files.tensor(names["rows"]) if self.rows else None
        with naming(names):
            check = Check(self.request.options, opened.inputs, observed, self.tolerance, rows)
        return Pair(
            check,
            names,
            describe(opened) | {"name": x.name, "observed": str(name), "out_dtype": dtypes.name_of(observed.dtype)},
        )

    def _require_all_paired(self, files: Files, selected: dict[TensorName, Captures]) -> None:
        """A result that the pattern selects must not go unchecked."""
        paired = {self.observed.filled(captures) for captures in selected.values()}
        for name in files.select(self.observed) if self.observed.is_pattern else ():
            if name not in paired:
                raise CommandError(f"{name} has no input among {self.x}; narrow the pattern")

    def _save_repro(self, files: Files, check: Check, verdict: Verdict) -> Record | None:
        if self.repro is None or not verdict.failing_rows:
            return None
        from softmaxkit_cli.jobs import repro

        return repro.save(files, self.repro, check, verdict)
