"""`bench`: engines side by side."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from softmaxkit import dtypes, system
from softmaxkit.errors import BackendError
from softmaxkit.sources import InMemory, Shape, Source, everything
from softmaxkit.streaming import Progress
from softmaxkit.timing.race import Race
from softmaxkit.timing.workloads import Case, Workload, normal
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.jobs.base import Job, Record
from softmaxkit_cli.jobs.request import Opened, Request, describe

PEERS = ("onednn", "torch", "onnxruntime", "jax")
MOST_ENTRIES = 1 << 28  # every engine holds a copy


class Subject(NamedTuple):
    """A file or a shape, with the user's options."""

    request: Request
    x: TensorName | None
    shape: Shape | None
    dtype: str
    backward: bool

    @property
    def name(self) -> str:
        return str(self.x) if self.x else ",".join(map(str, self.shape or ()))

    def workload(self, files: Files, seed: int) -> Workload:
        stored = files.numbers(self.x) if self.x else None
        shape = stored.shape if stored else self.shape or ()
        if math.prod(shape) > MOST_ENTRIES:
            raise CommandError(
                f"{self.name} is over bench's limit of {MOST_ENTRIES:,} entries; time a part with --shape"
            )
        x: Source = stored or InMemory(normal(shape, dtypes.OUTPUTS[self.dtype], seed))
        options = self.request.options
        request = replace(self.request, options=replace(options, from_logits=False)) if self.backward else self.request
        opened = request.around(files, x, self.x or TensorName(Path(f"--shape {self.name}")))
        workload = Workload(
            options, {name: source.read(everything(source.shape)) for name, source in opened.inputs.items()}
        )
        return workload.as_backward(seed) if self.backward else workload


@dataclass(frozen=True, kw_only=True)
class BenchJob(Job):
    command = "bench"
    subject: Subject | None
    cases: tuple[Case, ...]
    engines: tuple[str, ...] | None  # None: all that are installed
    threads: int | None
    rounds: int
    seed: int
    style: str

    @property
    def reads(self) -> list[TensorName]:
        return [*filter(None, [self.subject.x]), *self.subject.request.operands.values()] if self.subject else []

    def perform(self, files: Files, progress: Progress) -> Record:
        threads = self.threads or system.usable_cores()
        work: list[tuple[str, Callable[[], Workload]]] = [
            (case.name, partial(case.workload, self.seed)) for case in self.cases
        ]
        if self.subject:
            workload = self.subject.workload(files, self.seed)
            work = [(self.subject.name, lambda: workload)]
        with Race(self.engines or ("native", *PEERS), threads) as race:
            race.call_roll()
            for reason in race.missing.values():
                if self.engines:
                    raise BackendError(reason)
                files.note(reason)
            cases = []
            for done, (name, make) in enumerate(work):

                def report(share: float, done: int = done) -> None:
                    progress((done + share) / len(work))

                cases.append(self._time(race, name, make(), report))
        machine = {"processor": system.processor_name(), "threads": threads, "versions": race.versions}
        return machine | {"format": self.style, "cases": cases, "summary": _summarise(cases)}

    def _time(self, race: Race, name: str, workload: Workload, progress: Progress) -> Record:
        outcome = race.run(workload, self.rounds, progress)
        if self.engines and self.subject and outcome.refusals:
            raise BackendError(next(iter(outcome.refusals.values())))
        inputs: dict[str, Source] = {operand: InMemory(array) for operand, array in workload.inputs.items()}
        names = {operand: TensorName(Path(name if operand == "x" else operand)) for operand in inputs}
        seconds = {timing.backend: timing.median_seconds for timing in outcome.timings}
        peer = min((engine for engine in seconds if engine in PEERS), key=seconds.__getitem__, default=None)
        return describe(Opened(workload.bound()[0], inputs, inputs, names)) | {
            "name": name,
            "copy_gigabytes_per_second": outcome.copy_gigabytes_per_second,
            "results": [timing._asdict() for timing in outcome.timings],
            "refusals": outcome.refusals,
            "fastest_peer": peer,
            "speedup": seconds[peer] / seconds["native"] if peer and "native" in seconds else None,
        }


def _summarise(cases: list[Record]) -> Record | None:
    """Of native against each case's fastest peer."""
    speedups = {case["name"]: case["speedup"] for case in cases if case["speedup"]}
    if not speedups:
        return None
    worst = min(speedups, key=speedups.__getitem__)
    return {
        "geometric_mean": statistics.geometric_mean(speedups.values()),
        "least": speedups[worst],
        "least_case": worst,
    }
