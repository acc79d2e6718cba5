"""`bench`: engines side by side."""

import math
import statistics
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from softmaxkit import backends, dtypes, system
from softmaxkit.errors import BackendError
from softmaxkit.sources import InMemory, Shape, Source, everything
from softmaxkit.streaming import Progress, part_of
from softmaxkit.timing import series
from softmaxkit.timing.engines import CPU_PEERS, CUDA, GPU_PEERS, has_gpu_driver
from softmaxkit.timing.race import Race
from softmaxkit.timing.scoring import Outcome
from softmaxkit.timing.series import SeriesTiming
from softmaxkit.timing.workloads import Benchmark, Workload, normal
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.jobs.request import Opened, Request, describe
from softmaxkit_cli.records import Record

if TYPE_CHECKING:
    from softmaxkit.timing.gpu_race import GpuRace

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
    cases: tuple[Benchmark, ...]
    engines: tuple[str, ...] | None  # None: all that are installed
    own: tuple[str, ...] = ()  # the user's kernels
    threads: int | None
    series: bool
    rounds: int
    seed: int
    style: str

    @property
    def reads(self) -> list[TensorName]:
        return [*filter(None, [self.subject.x]), *self.subject.request.operands.values()] if self.subject else []

    def perform(self, files: Files, progress: Progress) -> Record:
        threads = self.threads or system.usable_cores()
        if self.series:
            timed = series.time_series(threads, self.rounds, self.seed, progress)
            return self._record(
                threads, {name: backends.load(name).version() for name in ("native", "torch")}, [], timed
            )
        work: list[tuple[str, Callable[[], Workload]]] = [
            (case.name, partial(case.workload, self.seed)) for case in self.cases
        ]
        if self.subject:
            workload = self.subject.workload(files, self.seed)
            work = [(self.subject.name, lambda: workload)]
        gpu, cases = self._gpu_race(files), []
        with ExitStack() as stack:
            cpu = self._cpu_race(stack, files, threads)
            races = [race for race in (cpu, gpu) if race]
            for done, (name, make) in enumerate(work):
                made, report = make(), part_of(progress, done, len(work))
                for number, race in enumerate(races):
                    outcome = race.run(made, self.rounds, part_of(report, number, len(races)))
                    named = [reason for engine, reason in outcome.refusals.items() if engine in (self.engines or ())]
                    if self.subject and named and race is cpu:
                        raise BackendError(named[0])
                    cases.append(_describe_case(name, made, outcome))
                    _note_stalls(files, cases[-1], threads)
        return self._record(threads, (cpu.versions if cpu else {}) | ({CUDA: gpu.version} if gpu else {}), cases)

    def _record(
        self, threads: int, versions: dict[str, str], cases: list[Record], timed: Iterable[SeriesTiming] = ()
    ) -> Record:
        return {
            "processor": system.processor_name(),
            "threads": threads,
            "versions": versions,
            "format": self.style,
            "cases": cases,
            "series": [one._asdict() for one in timed],
            "summary": _summarise([(case["name"], case["speedup"]) for case in cases if case["device"] == "cpu"]),
            "gpu_summary": _summarise_gpu([case for case in cases if case["device"] == "gpu"]),
        }

    def _cpu_race(self, stack: ExitStack, files: Files, threads: int) -> Race | None:
        engines = [engine for engine in self.engines or ("native", *CPU_PEERS) if engine != CUDA]
        if not engines:
            return None
        race = stack.enter_context(Race([*engines, *self.own], threads))
        race.call_roll()
        for engine, reason in race.missing.items():
            if engine in self.own:
                raise BackendError(reason)
            self._go_without(files, reason)
        return race

    def _gpu_race(self, files: Files) -> GpuRace | None:
        if not (CUDA in self.engines if self.engines else has_gpu_driver()):
            return None
        try:
            backends.load(CUDA)
            from softmaxkit.timing.gpu_race import GpuRace

            return GpuRace()
        except BackendError as error:
            self._go_without(files, str(error))
            return None

    def _go_without(self, files: Files, reason: str) -> None:
        """An engine that was asked for by name is never left out."""
        if self.engines:
            raise BackendError(reason)
        files.note(reason)


def _note_stalls(files: Files, case: Record, threads: int) -> None:
    """Threads that spin while they wait for one another lose a whole time slice when a core is taken."""
    for result in case["results"] if threads > 1 else ():
        if result["median_seconds"] > 2e-3 and result["share_of_copy"] < 1e-3 and result["backend"] != "reference":
            files.note(f"{result['backend']} seems to have waited for a busy core; time it again, or with --threads 1")


def _describe_case(name: str, workload: Workload, outcome: Outcome) -> Record:
    inputs: dict[str, Source] = {operand: InMemory(array) for operand, array in workload.inputs.items()}
    names = {operand: TensorName(Path(name if operand == "x" else operand)) for operand in inputs}
    device, ours, peers = ("gpu", CUDA, GPU_PEERS) if outcome.transfer else ("cpu", "native", CPU_PEERS)
    results = [timing._asdict() for timing in outcome.timings]
    peer = next((timing.backend for timing in outcome.timings if timing.backend in peers), None)
    return describe(Opened(workload.bound()[0], inputs, inputs, names)) | {
        "name": name,
        "device": device,
        "copy_gigabytes_per_second": outcome.copy_gigabytes_per_second,
        "transfer_seconds": outcome.transfer._asdict() if outcome.transfer else None,
        "results": results,
        "refusals": outcome.refusals,
        "fastest_peer": peer,
        "speedup": _speedup(results, ours, peer),
    }


def _speedup(results: list[Record], ours: str, peer: str | None) -> float | None:
    seconds: dict[str | None, float] = {result["backend"]: result["median_seconds"] for result in results}
    return seconds[peer] / seconds[ours] if peer in seconds and ours in seconds else None


def _summarise_gpu(cases: list[Record]) -> Record | None:
    """Of cuda's speed over each peer's, and over the copy's."""
    if not cases:
        return None
    ratios = {peer: [(case["name"], _speedup(case["results"], CUDA, peer)) for case in cases] for peer in GPU_PEERS}
    ratios["copy"] = [
        (case["name"], one["share_of_copy"]) for case in cases for one in case["results"] if one["backend"] == CUDA
    ]
    return {name: _summarise(pairs) for name, pairs in ratios.items()}


def _summarise(ratios: list[tuple[str, float | None]]) -> Record | None:
    """Of a ratio by case, over the cases that have one."""
    known = {name: ratio for name, ratio in ratios if ratio}
    if not known:
        return None
    worst = min(known, key=known.__getitem__)
    return {"geometric_mean": statistics.geometric_mean(known.values()), "least": known[worst], "least_case": worst}
