"""Times engines on the CPU, on one workload after another."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from softmaxkit.errors import BackendError
from softmaxkit.streaming import Progress
from softmaxkit.timing import forms
from softmaxkit.timing.accuracy import Sample
from softmaxkit.timing.scoring import Entrant, Outcome, Round, compete, require_entries
from softmaxkit.timing.worker import Worker
from softmaxkit.timing.workloads import Workload

ROUND_SECONDS = 0.03


class Race(ExitStack):
    """Engines that aren't installed end up in `missing`."""

    def __init__(self, engines: Sequence[str], threads: int) -> None:
        super().__init__()
        self.workers = {engine: Worker(engine, threads) for engine in (*engines, forms.COPY)}
        for worker in self.workers.values():
            self.callback(worker.close)
        self.versions: dict[str, str] = {}
        self.missing: dict[str, str] = {}

    def call_roll(self) -> None:
        for engine, worker in list(self.workers.items()):
            try:
                self.versions[engine] = worker.ask("version")
            except BackendError as error:
                if engine == forms.COPY:
                    raise
                self.missing[engine] = str(error)
                self.workers.pop(engine).close()
        del self.versions[forms.COPY]

    def run(self, workload: Workload, rounds: int, progress: Progress) -> Outcome:
        problem, arrays = workload.bound()
        require_entries(problem)
        sample, entered, refusals = Sample(problem, arrays), {}, {}
        self.workers[forms.COPY].ask("take", workload)
        for engine in self.versions:
            try:
                entered[engine] = _enter(self.workers[engine], workload, sample)
            except BackendError as error:
                refusals[engine] = str(error)
        timings, copy_speed = compete(problem, entered, _round_of(self.workers[forms.COPY]), rounds, progress)
        return Outcome(timings, refusals, copy_speed)


def _round_of(worker: Worker) -> Round:
    return partial(worker.ask, "time_round", ROUND_SECONDS)


def _enter(worker: Worker, workload: Workload, sample: Sample) -> Entrant:
    """With the engine's fastest form whose NaNs and infinities are right."""
    worker.ask("take", workload)
    form, first, parts = worker.ask("next_form", sample.regions)
    if form == "direct" and not sample.agrees_on_non_finite(parts):
        form, first, parts = worker.ask("next_form", sample.regions)
    return Entrant(form, first, sample.error(parts), _round_of(worker))
