"""One engine in a process of its own, so that its threads can be frozen while another engine is timed."""

import os
import pickle
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import numpy as np

from softmaxkit import backends, system
from softmaxkit.backends.recipe import Run
from softmaxkit.dtypes import Array
from softmaxkit.errors import BackendError, SoftmaxkitError
from softmaxkit.sources import Region
from softmaxkit.timing import forms
from softmaxkit.timing.workloads import Workload

LEAST_CALLS = 3


class Contender:
    """What runs in the worker process. Each method answers one request."""

    def __init__(self, engine: str, threads: int) -> None:
        self.engine, self.threads = engine, threads
        self.runs: list[Run] = []

    def version(self) -> str:
        return backends.load("native" if self.engine == forms.COPY else self.engine).version()

    def take(self, workload: Workload) -> None:
        self.runs = []
        if self.engine == forms.COPY:
            self.runs = forms.copies(workload.bound()[0], self.threads)
        else:
            self.forms, self.shape = forms.forms(self.engine, workload, self.threads), workload.inputs["x"].shape

    def next_form(self, regions: list[Region]) -> tuple[str, float, list[Array]]:
        """The next form that runs: its name, the seconds to prepare and first run it, and parts of its result."""
        refusal = BackendError("no other form")
        for name, prepare in self.forms:
            start = time.perf_counter()
            try:
                self.runs = [prepare()]
                result = self.runs[0]()
            except BackendError as error:
                refusal = error
                continue
            seconds = time.perf_counter() - start
            return name, seconds, [np.asarray(result).reshape(self.shape or (1,))[region].copy() for region in regions]
        raise refusal

    def time_round(self, seconds: float) -> float:
        return min(_median_call(run, seconds / len(self.runs)) for run in self.runs)


def _median_call(run: Run, seconds: float) -> float:
    """The first calls don't count: they wake threads and fill caches."""
    clock = time.perf_counter
    warm = clock() + seconds / 4
    while clock() < warm:
        run()
    times: list[float] = []
    stop = clock() + seconds
    while len(times) < LEAST_CALLS or clock() < stop:
        start = clock()
        run()
        times.append(clock() - start)
    return statistics.median(times)


class Worker:
    """The parent's handle on a contender. The process is frozen between requests."""

    def __init__(self, engine: str, threads: int) -> None:
        self.engine = engine
        words = [sys.executable, "-P", "-m", __name__, engine, str(threads)]
        self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, method: str, *arguments: object) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            system.set_running(self.process.pid, True)
            pickle.dump((method, arguments), self.process.stdin, protocol=5)
            self.process.stdin.flush()
            succeeded, answer = pickle.load(self.process.stdout)
            system.set_running(self.process.pid, False)
        except (OSError, EOFError) as error:
            raise SoftmaxkitError(f"the process that runs {self.engine} died; it may have run out of memory") from error
        if not succeeded:
            raise BackendError(answer)
        return answer

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError):
            self.process.__exit__(None, None, None)


def _serve(engine: str, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    system.end_with_parent()
    system.keep_to_cores(threads)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # an engine that prints must not corrupt the answers
    contender = Contender(engine, threads)
    with suppress(EOFError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = True, getattr(contender, method)(*arguments)
            except Exception as error:
                answer = False, str(error) if isinstance(error, SoftmaxkitError) else f"{engine} failed: {error!r}"
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
