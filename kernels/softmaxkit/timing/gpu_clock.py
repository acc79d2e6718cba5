"""Times work on the GPU by the GPU's own events."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

CALLS = 10  # in a round
EVICTING_BYTES = 256 << 20  # several times the L2 cache of an H100 or H200
HEAD_START_CYCLES = 1_000_000  # about 0.5 ms, for the host to queue a whole call


class Clock:
    def __init__(self, where: Any) -> None:
        self._evicting = torch.zeros(EVICTING_BYTES // 4, dtype=torch.float32, device=where)

    def time_round(self, run: Callable[[], object]) -> float:
        """The median seconds that the device spends on a call, from a cold cache."""
        events = [self._bracket(run) for _ in range(CALLS)]
        torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1e3

    def _bracket(self, run: Callable[[], object]) -> tuple[Any, Any]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._evicting.sum()  # writing instead would leave dirty lines for the timed call to flush
        torch.cuda._sleep(HEAD_START_CYCLES)  # an idle device would count the host's launch time too
        start.record()
        run()
        end.record()
        return start, end


def waited_for[Returned](work: Callable[[], Returned]) -> tuple[Returned, float]:
    """What `work` returns, and the seconds until both host and device have finished it."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    returned = work()
    torch.cuda.synchronize()
    return returned, time.perf_counter() - start
