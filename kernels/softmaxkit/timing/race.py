"""Times engines on one workload after another, in interleaved rounds."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from softmaxkit.errors import BackendError, InputError
from softmaxkit.streaming import Progress
from softmaxkit.timing import forms
from softmaxkit.timing.accuracy import Sample
from softmaxkit.timing.worker import Worker
from softmaxkit.timing.workloads import Workload

ROUND_SECONDS = 0.03
# From the median absolute deviation to the half-width of a 95% interval of the median, for one sample.
INTERVAL = 1.4826 * 1.2533 * 1.96


class Timing(NamedTuple):
    backend: str
    form: str
    first_call_seconds: float
    median_seconds: float
    uncertainty_seconds: float
    gigabytes_per_second: float
    ratio_to_fastest: float
    share_of_copy: float
    error_eps: float


class Outcome(NamedTuple):
    timings: list[Timing]  # fastest first
    refusals: dict[str, str]
    copy_gigabytes_per_second: float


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
        if not problem.size:
            raise InputError("the tensor is empty, so there is nothing to time", operand="x")
        sample, entered, refusals = Sample(problem, arrays), {}, {}
        self.workers[forms.COPY].ask("take", workload)
        for engine in self.versions:
            try:
                entered[engine] = _enter(self.workers[engine], workload, sample)
            except BackendError as error:
                refusals[engine] = str(error)
        times = self._interleave([*entered, forms.COPY], rounds, progress)
        medians = {engine: statistics.median(seconds) for engine, seconds in times.items()}
        copy, gigabytes = medians.pop(forms.COPY), forms.bytes_moved(problem) / 1e9
        timings = []
        for engine, median in sorted(medians.items(), key=lambda item: item[1]):
            form, first, error_eps = entered[engine]
            spread = (
                INTERVAL * statistics.median(abs(seconds - median) for seconds in times[engine]) / math.sqrt(rounds)
            )
            ratio = median / min(medians.values())
            timings.append(
                Timing(engine, form, first, median, spread, gigabytes / median, ratio, copy / median, error_eps)
            )
        return Outcome(timings, refusals, gigabytes / copy)

    def _interleave(self, engines: list[str], rounds: int, progress: Progress) -> dict[str, list[float]]:
        """The order rotates, so that no engine always follows the same one."""
        times: dict[str, list[float]] = {engine: [] for engine in engines}
        for number in range(rounds):
            first = number % len(engines)
            for engine in engines[first:] + engines[:first]:
                times[engine].append(self.workers[engine].ask("time_round", ROUND_SECONDS))
            progress((number + 1) / rounds)
        return times


def _enter(worker: Worker, workload: Workload, sample: Sample) -> tuple[str, float, float]:
    """An engine's fastest form whose NaNs and infinities are right, its first call's seconds, and its error."""
    worker.ask("take", workload)
    form, first, parts = worker.ask("next_form", sample.regions)
    if form == "direct" and not sample.agrees_on_non_finite(parts):
        form, first, parts = worker.ask("next_form", sample.regions)
    return form, first, sample.error(parts)
