"""Where tasks run: in this process, in several, or on a Dask cluster."""

import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from softmaxkit import imports
from softmaxkit_cli.batches.lines import Task
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.records import Record

CLEANING_SECONDS = 5  # The longest that an interrupted batch waits for a worker to remove its temporary files.
TASKS_AHEAD = 32  # for each worker
CLUSTER_TASKS_AHEAD = 512
CLUSTER_PATIENCE_SECONDS = 30
CLUSTER_RETRIES = 2


class Workers(NamedTuple):
    executor: Executor | None
    window: int  # how many tasks may be under way
    side_by_side: int = 1  # on one machine
    require_alive: Callable[[], None] = lambda: None  # called while no result comes

    def submit(self, task: Task) -> Future[Record]:
        if self.executor:
            with _explaining_loss():
                return self.executor.submit(_execute, task, self.side_by_side)
        future: Future[Record] = Future()
        future.set_result(task.execute())
        return future

    def outcome(self, task: Task, future: Future[Record]) -> Record:
        with _explaining_loss():
            if isinstance(error := future.exception(), BrokenExecutor | CancelledError):
                raise error
        return task.failure(f"no worker could finish this job: {error!r}") if error else future.result()


def _execute(task: Task, side_by_side: int) -> Record:
    try:
        return task.execute(side_by_side)
    except SystemExit:  # The worker was told to end, but the pool would give it the next task.
        os._exit(1)


@contextmanager
def _explaining_loss() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, CancelledError, OSError) as error:
        raise CommandError(f"the workers were lost ({error!r}); with -o FILE, --resume continues from here") from error


@contextmanager
def local(count: int) -> Iterator[Workers]:
    if count == 1:
        yield Workers(None, 1)
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import active_children, get_context

    # The default, a fork server, starts no sooner and leaves its socket in the temporary folder if we are killed.
    executor = ProcessPoolExecutor(count, get_context("spawn"), _serve_parent)
    try:
        yield Workers(executor, TASKS_AHEAD * count, count)
    except KeyboardInterrupt:
        executor.terminate_workers()  # A job may hang, so it isn't waited for.
        for worker in active_children():  # They end at once when we do, so they need time to remove their files first.
            worker.join(CLEANING_SECONDS)
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, _stop_job)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _stop_job(*_: object) -> None:
    """Unwind the job, so that it removes its temporary files. The pool signals again once any worker has ended."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(1)


def _end_with_parent() -> None:
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def cluster(address: str) -> Iterator[Workers]:
    """The executor lets go of each result once it is here, so Dask never redoes a job that others have followed."""
    distributed = imports.load_extra("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, timeout=CLUSTER_PATIENCE_SECONDS / 3, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CommandError(
            f"no Dask scheduler answers at {address} ({error}); start one with dask scheduler"
        ) from error
    with client:
        require_alive = partial(_await_worker, client, address)
        require_alive()
        slots = Counter[str]()  # by host
        for worker, threads in client.nthreads().items():
            slots[worker.rpartition(":")[0]] += threads
        executor = client.get_executor(pure=False, retries=CLUSTER_RETRIES)
        yield Workers(executor, CLUSTER_TASKS_AHEAD, max(slots.values(), default=1), require_alive)


def _await_worker(client: Any, address: str) -> None:
    with _explaining_loss():
        try:
            client.wait_for_workers(1, timeout=CLUSTER_PATIENCE_SECONDS)
        except TimeoutError as error:
            advice = f"start one with dask worker {address}. With -o FILE, --resume keeps what is done"
            raise CommandError(f"{address} has no workers; {advice}") from error
