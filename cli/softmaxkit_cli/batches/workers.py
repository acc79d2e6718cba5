"""Where tasks run: in this process, in several, or on a Dask cluster."""

import signal
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager
from typing import NamedTuple

from softmaxkit import system
from softmaxkit_cli.batches.lines import Task
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.jobs.base import Record

TASKS_AHEAD = 32  # for each worker
CLUSTER_TASKS_AHEAD = 512
CLUSTER_PATIENCE_SECONDS = 30
CLUSTER_RETRIES = 2


class Workers(NamedTuple):
    executor: Executor | None
    window: int  # how many tasks may be under way

    def submit(self, task: Task) -> Future[Record]:
        if self.executor:
            with _explaining_loss():
                return self.executor.submit(Task.execute, task)
        future: Future[Record] = Future()
        future.set_result(task.execute())
        return future

    def outcome(self, task: Task, future: Future[Record]) -> Record:
        with _explaining_loss():
            if isinstance(error := future.exception(), BrokenExecutor | CancelledError):
                raise error
        return task.failure(f"no worker could finish this job: {error!r}") if error else future.result()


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

    executor = ProcessPoolExecutor(count, initializer=_serve_parent)
    try:
        yield Workers(executor, TASKS_AHEAD * count)
    finally:
        executor.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    system.end_with_parent()


@contextmanager
def cluster(address: str) -> Iterator[Workers]:
    """The executor lets go of each result once it is here, so Dask never redoes a job that others have followed."""
    try:
        from distributed import Client
    except ImportError as error:
        raise CommandError("--scheduler needs Dask: pip install 'dask[distributed]'") from error
    try:
        client = Client(address, timeout=CLUSTER_PATIENCE_SECONDS / 3, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CommandError(
            f"no Dask scheduler answers at {address} ({error}); start one with dask scheduler"
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=CLUSTER_PATIENCE_SECONDS)
        except TimeoutError as error:
            raise CommandError(f"{address} has no workers; start one with dask worker {address}") from error
        yield Workers(client.get_executor(pure=False, retries=CLUSTER_RETRIES), CLUSTER_TASKS_AHEAD)
