"""`diff`: two tensors, or two sets of them."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from softmaxkit import dtypes
from softmaxkit.options import Options
from softmaxkit.sources import Source
from softmaxkit.streaming import Limits, Progress, part_of
from softmaxkit.verify.diff import collections
from softmaxkit.verify.diff.differing import compare
from softmaxkit.verify.diff.rules import Rule
from softmaxkit.verify.records import Difference
from softmaxkit_cli.errors import naming
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.jobs import verdicts
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.jobs.gaps import Gaps
from softmaxkit_cli.jobs.pairing import is_folder, pair_up
from softmaxkit_cli.records import Record

COLLECTION_FIELDS = ("summary", *verdicts.OF_COLLECTIONS)
SLIGHT = 10.0  # times the allowance


@dataclass(frozen=True, kw_only=True)
class DiffJob(Job):
    command = "diff"
    judges_files = True
    a: TensorName
    b: TensorName
    rule: Rule = Rule()  # noqa: RUF009 (immutable)
    options: Options = Options()  # noqa: RUF009 (immutable)
    rows: TensorName | None = None
    targets: TensorName | None = None
    report: Path | None = None
    limits: Limits = Limits()  # noqa: RUF009 (immutable)

    @property
    def reads(self) -> list[TensorName]:
        return [self.a, self.b, *filter(None, [self.rows, self.targets])]

    @property
    def writes(self) -> list[TensorName]:
        return [TensorName(self.report)] if self.report else []

    def perform(self, files: Files, progress: Progress) -> Record:
        page, pairs = verdicts.Page(self.report), pair_up(files, self.a, self.b)
        both = [(label, a, b) for label, a, b in pairs if a and b]
        tensors: list[Record] = []
        gaps, differences = Gaps(len(both)), {}
        for done, (label, a, b) in enumerate(both):
            with gaps.sparing(label):
                fields, difference = self._compare(files, a, b, part_of(progress, done, len(both)), page.wants_maps)
                if difference is None:
                    files.note(f"{label} has no entries on either side")
                    continue
                page.offer(len(tensors), difference)
                differences[label] = replace(difference, maps=None, plots=())
                tensors.append({"name": label} | fields | verdicts.fields_of(difference))
        files.finish_reading()
        self._note_slight_failures(files, tensors)
        alone = [pair.label for pair in pairs if not pair.b], [pair.label for pair in pairs if not pair.a]
        whole = verdicts.fields_of(collections.overall(differences, *alone), COLLECTION_FIELDS)
        record = whole | {"a": str(self.a), "b": str(self.b), "as": self.rule.kind, "tensors": tensors}
        return page.write(self.command, gaps.noted_in(record), files.notes)

    def _note_slight_failures(self, files: Files, tensors: list[Record]) -> None:
        worst = max((one["errors"]["worst_share"] if one["errors"] else math.inf for one in tensors), default=0.0)
        if len(tensors) > 1 and self.rule == Rule(self.rule.kind) and 1 < worst <= SLIGHT:
            files.note(f"rounding can build up this far over a model's layers; --slack {math.ceil(worst)} accepts it")

    def _compare(
        self, files: Files, a: TensorName, b: TensorName, progress: Progress, with_maps: bool
    ) -> tuple[Record, Difference | None]:
        with ExitStack() as stack:
            # A folder may hold more files than can be open at once.
            own = stack.enter_context(Files(self.judges_files))
            own.notes = files.notes
            first, second = _open_pair(own if is_folder(self.a) else files, a, own if is_folder(self.b) else files, b)
            fields = {"a": _described(a, first), "b": _described(b, second)}
            if first.shape == second.shape and not math.prod(first.shape):
                return fields, None
            rows, targets = (files.tensor(name) if name else None for name in (self.rows, self.targets))
            with naming({"x": a, "a": a, "b": b, "rows": self.rows, "targets": self.targets}):
                difference = compare(
                    first, second, self.rule, self.options, self.limits, rows, progress, with_maps, targets
                )
            own.finish_reading()
        return fields, difference


def _open_pair(a_files: Files, a: TensorName, b_files: Files, b: TensorName) -> tuple[Source, Source]:
    """Integers are compared as they are. Beside floats, narrow ones are more likely bits than values."""
    a, b = a_files.shaped_like(a, b_files, b), b_files.shaped_like(b, a_files, a)
    first, second = a_files.tensor(a), b_files.tensor(b)
    if any(side.coding or dtypes.is_float(side.dtype) for side in (first, second)):
        return a_files.numbers(a), b_files.numbers(b)
    return first, second


def _described(name: TensorName, source: Source) -> Record:
    return {"tensor": str(name), "dtype": dtypes.name_of(source.dtype), "shape": list(source.shape)}
