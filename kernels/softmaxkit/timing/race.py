"""Times engines on the CPU, on one workload after another."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from softmaxkit.children import ChildDiedError
from softmaxkit.errors import BackendError
from softmaxkit.streaming import Progress
from softmaxkit.timing import forms, worker
from softmaxkit.timing.accuracy import Yardstick
from softmaxkit.timing.scoring import Entrant, Outcome, Round, compete, require_entries
from softmaxkit.timing.worker import Worker
from softmaxkit.timing.workloads import Workload

ROUND_SECONDS = 0.03


class Race(ExitStack):
    """Engines that aren't installed end up in `missing`."""

    def __init__(self, engines: Sequence[str], threads: int) -> None:
        super().__init__()
        self.workers: dict[str, Worker] = {}
        for engine in (*engines, forms.COPY):
            self._start(engine, threads)
        self.versions: dict[str, str] = {}
        self.missing: dict[str, str] = {}

    def _start(self, engine: str, threads: int) -> Worker:
        self.workers[engine] = Worker(engine, threads)
        self.callback(self.workers[engine].child.close)
        return self.workers[engine]

    def call_roll(self) -> None:
        for engine, one in list(self.workers.items()):
            try:
                self.versions[engine] = one.ask(worker.version)
            except BackendError as error:
                if engine == forms.COPY:
                    raise
                self.missing[engine] = str(error)
                self.workers.pop(engine).child.close()
        del self.versions[forms.COPY]

    def run(self, workload: Workload, rounds: int, progress: Progress) -> Outcome:
        problem, arrays = workload.bound()
        require_entries(problem)
        sample, entered, refusals = Yardstick(problem, arrays), {}, {}
        self.workers[forms.COPY].ask(worker.take_copy, workload)
        for engine in self.versions:
            try:
                entered[engine] = _enter(self.workers[engine], workload, sample)
            except BackendError as error:
                refusals[engine] = str(error)
                if isinstance(error, ChildDiedError):
                    self._start(engine, self.workers[engine].threads).ask(worker.version)
        timings, copy_speed = compete(problem, entered, _round_of(self.workers[forms.COPY]), rounds, progress)
        return Outcome(timings, refusals, copy_speed)


def _round_of(one: Worker) -> Round:
    return partial(one.ask, worker.time_round, ROUND_SECONDS)


def _enter(one: Worker, workload: Workload, sample: Yardstick) -> Entrant:
    form, first, parts = one.ask(worker.take, workload, sample.regions)
    return Entrant(form, first, sample.error(parts), _round_of(one))
