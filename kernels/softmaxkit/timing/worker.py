"""One engine in a process of its own, so that its threads can be frozen while another engine is timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxkit import backends, system
from softmaxkit.backends import onednn_api, own
from softmaxkit.backends.recipe import Run
from softmaxkit.children import Child
from softmaxkit.dtypes import Array
from softmaxkit.sources import Region
from softmaxkit.timing import forms
from softmaxkit.timing.workloads import Workload

LEAST_CALLS = 3

_runs: list[Run] = []  # in a worker: what it times. The fastest counts


class Worker:
    """The parent's handle on the process, which is frozen between requests."""

    def __init__(self, engine: str, threads: int) -> None:
        self.engine, self.threads = engine, threads
        self.child = Child(engine, preload=onednn_api.location() if engine == "onednn" else None)

    def ask(self, request: Callable[..., Any], *arguments: object) -> Any:
        """One of the functions below."""
        system.set_running(self.child.process.pid, True)
        try:
            return self.child.call(
                request,
                self.engine,
                self.threads,
                *arguments,
                seconds=own.SECONDS if backends.is_own(self.engine) else None,
            )
        finally:
            if self.child.process.poll() is None:
                system.set_running(self.child.process.pid, False)


def version(engine: str, threads: int) -> str:
    system.keep_to_cores(threads)
    return backends.load("native" if engine == forms.COPY else engine).version()


def take_copy(engine: str, threads: int, workload: Workload) -> None:
    _runs.clear()
    _runs.extend(forms.copies(workload.bound()[0], threads))


def take(engine: str, threads: int, workload: Workload, regions: list[Region]) -> tuple[str, float, list[Array]]:
    """The engine's form, the seconds to prepare and first run it, and parts of its result."""
    _runs.clear()
    start = time.perf_counter()
    contender = forms.contender(engine, workload, threads)
    returned, seconds = contender.run(), time.perf_counter() - start
    _runs.append(contender.run)
    shape, dtype, _ = workload.bound()[0].operands["out"]
    with np.errstate(all="ignore"):
        result = contender.result_of(returned).reshape(shape)
        return contender.form, seconds, [result[region].astype(dtype) for region in regions]


def take_run(engine: str, threads: int, prepare: Callable[[], Run]) -> None:
    _runs[:] = [prepare()]
    _runs[0]()


def time_round(engine: str, threads: int, seconds: float) -> float:
    return min(_median_call(run, seconds / len(_runs)) for run in _runs)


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
