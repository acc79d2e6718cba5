"""Times engines on the CPU, on one workload after another."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from softmaxkit import backends, dtypes
from softmaxkit.children import ChildDiedError
from softmaxkit.errors import BackendError
from softmaxkit.streaming import Progress
from softmaxkit.timing import forms, worker
from softmaxkit.timing.accuracy import Yardstick
from softmaxkit.timing.scoring import Entrant, Outcome, Round, compete, require_entries
from softmaxkit.timing.worker import Worker
from softmaxkit.timing.workloads import Workload

ROUND_SECONDS = 0.03
MOST_ERROR = 0.5  # relative, in a kernel of the user's: a rough exp has less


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
    error = sample.error(parts)
    if backends.is_own(one.engine) and not error * float(dtypes.limits(parts[0].dtype).eps) < MOST_ERROR:
        raise BackendError("its result is wrong, so it is not ranked; `cases --backend` says why")
    return Entrant(form, first, error, _round_of(one))
