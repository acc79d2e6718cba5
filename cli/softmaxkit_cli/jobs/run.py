"""`run`: a kernel's result, written to a file or previewed."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from softmaxkit import backends
from softmaxkit.backends.protocol import Backend
from softmaxkit.dtypes import Array
from softmaxkit.problem import Problem
from softmaxkit.sources import Region, Sink, compact_strides, origin_of, size_in_bytes
from softmaxkit.streaming import Limits, Progress, Result, Stopwatch, part_of
from softmaxkit.verify.tolerance import Tolerance
from softmaxkit_cli.errors import CommandError, UnreadableError, naming
from softmaxkit_cli.formats import writing
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import Captures, TensorName
from softmaxkit_cli.formats.stored import Stored
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.jobs.gaps import Gaps
from softmaxkit_cli.jobs.request import Opened, Request, describe
from softmaxkit_cli.records import Record

DEFAULT_NAME = "output"
PREVIEW_ROWS, PREVIEW_ENTRIES = 4, 8


@dataclass(frozen=True, kw_only=True)
class RunJob(Job):
    command = "run"
    x: TensorName
    request: Request
    output: TensorName | None = None
    backend: str = "native"
    check: Tolerance | None = None
    limits: Limits = Limits()  # noqa: RUF009 (immutable)

    @property
    def reads(self) -> list[TensorName]:
        kernel = [TensorName(Path(self.backend.rpartition(":")[0]))] if backends.is_own(self.backend) else []
        return [self.x, *self.request.operands.values(), *kernel]

    @property
    def writes(self) -> list[TensorName]:
        return [self.output] if self.output else []

    def perform(self, files: Files, progress: Progress) -> Record:
        stopwatch = Stopwatch()
        with stopwatch.timing("load"):
            work, gaps = self._open(files)
        with stopwatch.timing("compile"):
            backend = backends.load(self.backend)
            version = backend.version()
        with ExitStack() as saving:
            with stopwatch.timing("save"):
                wanted = {
                    name: (opened.problem.out_dtype, opened.problem.result_shape) for name, opened in work.items()
                }
                sinks = saving.enter_context(writing.output(files, self.output, wanted)) if self.output else {}
            tensors = []
            for done, (name, opened) in enumerate(work.items()):
                with naming(opened.names):
                    part = part_of(progress, done, len(work))
                    fields = self._run_one(files, opened, backend, sinks.get(name), stopwatch, part)
                tensors.append(
                    describe(opened) | {"name": opened.names["x"].name, "output": self._label(name)} | fields
                )
            files.finish_reading()
            with stopwatch.timing("save"):
                saving.close()
        moved = sum(size_in_bytes(operand) for opened in work.values() for operand in opened.problem.operands.values())
        timings = {activity: stopwatch.seconds[activity] for activity in ("load", "compile", "kernel", "save")}
        speed = moved / timings["kernel"] / 1e9 if timings["kernel"] else None
        record = {
            "backend": self.backend,
            "backend_version": version,
            "tensors": tensors,
            "timings": timings,
            "gigabytes_per_second": speed,
        }
        if self.check:
            from softmaxkit_cli.jobs import verdicts

            record |= verdicts.overall(tensors)
        return gaps.noted_in(record)

    def _open(self, files: Files) -> tuple[dict[str, Opened], Gaps]:
        """Every problem, validated before anything is written, by the name of its result."""
        selected = files.select(self.x)
        if len({self._name(x, captures) for x, captures in selected.items()}) < len(selected):
            raise CommandError(
                f"{self.output}: {len(selected)} results need a * in their name, or no name to keep their own"
            )
        work, gaps = {}, Gaps(len(selected), UnreadableError)
        for x, captures in selected.items():
            with gaps.sparing(x.name):
                work[self._name(x, captures)] = self.request.open(files, x, captures)
        return work, gaps

    def _name(self, x: TensorName, captures: Captures) -> str:
        return (self.output and self.output.filled(captures).name) or x.name or DEFAULT_NAME

    def _label(self, name: str) -> str | None:
        named = self.output and self.output.path and self.output.path.suffix.lower() == ".safetensors"
        return str(self.output._replace(name=name if named else None)) if self.output else None

    def _run_one(
        self,
        files: Files,
        opened: Opened,
        backend: Backend,
        stored: Stored | None,
        stopwatch: Stopwatch,
        progress: Progress,
    ) -> Record:
        problem = opened.problem
        if self.check and stored is None:
            stored = _scratch(files, opened)
        sink = _Previewing(problem, stored, previews=not self.output)
        result = Result(problem, opened.sources, backend, self.limits, [sink] * bool(stored), stopwatch=stopwatch)
        result.write_to(sink, part_of(progress, 0, 2) if self.check else progress)
        fields = {"tiles": result.tile_count, "passes": result.passes, "preview": None if self.output else sink.rows}
        if self.check and stored:
            return fields | self._verdict(opened, stored, self.check, part_of(progress, 1, 2))
        return fields

    def _verdict(self, opened: Opened, stored: Stored, tolerance: Tolerance, progress: Progress) -> Record:
        """On what was stored, against the NumPy definition, which shares no code with any kernel."""
        from softmaxkit.verify.check.checking import Check  # a plain run starts sooner without these
        from softmaxkit_cli.jobs import verdicts

        check = Check(opened.problem.options, opened.inputs, stored, tolerance)
        verdict = check.verdict(self.limits, progress, independent=True)
        return {"observed": f"the result of {self.backend}"} | verdicts.fields_of(verdict)


def _scratch(files: Files, opened: Opened) -> Stored:
    file = files.temporary("--check", size_in_bytes(opened.problem.operands["out"]))
    return Stored("the result", file, 0, opened.problem.out_dtype, opened.problem.result_shape)


class _Previewing:
    """A sink that keeps the start of the first few rows, and passes everything on."""

    def __init__(self, problem: Problem, stored: Stored | None, previews: bool) -> None:
        self.previews = previews
        self.shape, self.dtype, _ = problem.operands["out"]
        across = [axis for axis in range(len(self.shape)) if axis not in problem.axes]
        self.axis = across[-1] if problem.per_row and across else problem.axes[-1]
        self.dropped_axes = problem.axes if problem.per_row and not problem.options.keepdims else ()
        self.strides = compact_strides(self.shape, self.dtype.itemsize)
        self.target: Sink | None = stored and stored.reinterpreted(stored.dtype, self.shape)
        self.rows: list[Record] = []

    def write(self, region: Region, values: Array) -> None:
        if self.target:
            self.target.write(region, values)
        if self.previews and not any(origin_of(region)):
            rows = np.moveaxis(values, self.axis, -1)
            for number in range(min(PREVIEW_ROWS, rows[..., 0].size)):
                index = [int(position) for position in np.unravel_index(number, rows.shape[:-1])]
                entries = rows[tuple(index)][:PREVIEW_ENTRIES].astype(np.float64).tolist()
                whole = [*index[: self.axis], None, *index[self.axis :]]
                shown = [at for axis, at in enumerate(whole) if axis not in self.dropped_axes]
                self.rows.append({"index": shown, "values": entries})
