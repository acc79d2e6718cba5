"""Runs tasks side by side, with the results that they would have one after another."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from softmaxkit_cli.batches.journal import Journal
from softmaxkit_cli.batches.lines import Task
from softmaxkit_cli.batches.places import Place, share_a_file
from softmaxkit_cli.batches.workers import Workers
from softmaxkit_cli.records import Record

QUIET_SECONDS = 2.0  # without a result, before asking whether any worker is left


@dataclass(eq=False)
class _Slot:
    task: Task
    blockers: int = 0
    followers: list[_Slot] = field(default_factory=list)
    record: Record | None = None


class Schedule:
    """Looks only `workers.window` tasks ahead, so memory doesn't grow with their number."""

    def __init__(self, workers: Workers, journal: Journal) -> None:
        self.workers, self.journal = workers, journal
        self._unfinished: dict[_Slot, None] = {}
        self._writers: dict[_Slot, None] = {}  # those of the unfinished that write
        self._ready: deque[_Slot] = deque()
        self._done: SimpleQueue[tuple[_Slot, Future[Record]]] = SimpleQueue()
        self._unwritten: dict[str, dict[Place, int]] = {}  # by path: the line that failed to write each

    def results(self, tasks: Iterator[Task]) -> Iterator[Record]:
        """In the tasks' order."""
        window: deque[_Slot] = deque()
        while True:
            if window and window[0].record:
                yield window.popleft().record or {}
            elif self._ready:
                self._start(self._ready.popleft())
            elif self._done.empty() and len(window) < self.workers.window and (task := next(tasks, None)):
                window.append(self._admit(task))
            elif window:
                slot, future = self._next_done()
                self._finish(slot, self.workers.outcome(slot.task, future))
            else:
                return

    def _next_done(self) -> tuple[_Slot, Future[Record]]:
        while True:
            try:
                return self._done.get(timeout=QUIET_SECONDS)
            except Empty:
                self.workers.require_alive()

    def _admit(self, task: Task) -> _Slot:
        slot = _Slot(task)
        for earlier in self._unfinished if task.writes else self._writers:
            other = earlier.task
            if share_a_file(other.writes, task.reads + task.writes) or share_a_file(task.writes, other.reads):
                earlier.followers.append(slot)
                slot.blockers += 1
        self._unfinished[slot] = None
        if task.writes:
            self._writers[slot] = None
        if not slot.blockers:
            self._ready.append(slot)
        return slot

    def _start(self, slot: _Slot) -> None:
        task = slot.task
        if reason := task.refusal or self._missing_input(task):
            self._finish(slot, task.failure(reason))
        elif record := self.journal.still_valid(task):
            self._finish(slot, record, fresh=False)
        else:
            self.workers.submit(task).add_done_callback(self._arrival(slot))

    def _arrival(self, slot: _Slot) -> Callable[[Future[Record]], None]:
        return lambda future: self._done.put((slot, future))

    def _finish(self, slot: _Slot, record: Record, fresh: bool = True) -> None:
        task = slot.task
        slot.record = record | {"line": task.line, "job": task.text}
        if fresh:
            self.journal.remember(slot.record)
        for place in task.writes:
            if record["status"] == "error":
                self._unwritten.setdefault(place.path, {})[place] = task.line
            elif place.name is None:
                self._unwritten.pop(place.path, None)
            else:
                self._unwritten.get(place.path, {}).pop(place, None)
        del self._unfinished[slot]
        self._writers.pop(slot, None)
        for follower in slot.followers:
            follower.blockers -= 1
            if not follower.blockers:
                self._ready.append(follower)
        slot.followers.clear()

    def _missing_input(self, task: Task) -> str | None:
        for read in task.reads if self._unwritten else ():
            for path in self._unwritten if read.is_folder else (read.path,):
                for place, line in self._unwritten.get(path, {}).items():
                    if place.overlaps(read):
                        return f"line {line} failed to write {place}, which this job reads"
        return None
