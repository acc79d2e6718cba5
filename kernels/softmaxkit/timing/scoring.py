"""Interleaved rounds, and the ranking that comes of them."""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

from softmaxkit.errors import InputError
from softmaxkit.problem import Problem
from softmaxkit.streaming import Progress
from softmaxkit.timing import forms

# From the median absolute deviation to the half-width of a 95% interval of the median, for one sample.
INTERVAL = 1.4826 * 1.2533 * 1.96

Round = Callable[[], float]  # runs for a while, and returns the seconds of one call


class Entrant(NamedTuple):
    form: str
    first_call_seconds: float
    error_eps: float
    time_round: Round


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


class Transfer(NamedTuple):
    """Seconds to copy the inputs to the GPU, and the result back."""

    to_device: float
    to_host: float


class Outcome(NamedTuple):
    timings: list[Timing]  # fastest first
    refusals: dict[str, str]
    copy_gigabytes_per_second: float
    transfer: Transfer | None = None


def require_entries(problem: Problem) -> None:
    if not problem.size:
        raise InputError("the tensor is empty, so there is nothing to time", operand="x")


def compete(
    problem: Problem, entrants: Mapping[str, Entrant], copy: Round, rounds: int, progress: Progress
) -> tuple[list[Timing], float]:
    """The timings, fastest first, and the copy's gigabytes per second."""
    timers = {engine: entrant.time_round for engine, entrant in entrants.items()}
    times = interleave(timers | {forms.COPY: copy}, rounds, progress)
    medians = {engine: statistics.median(seconds) for engine, seconds in times.items()}
    copy_seconds, gigabytes = medians.pop(forms.COPY), forms.bytes_moved(problem) / 1e9
    timings = [
        Timing(
            backend=engine,
            form=entrants[engine].form,
            first_call_seconds=entrants[engine].first_call_seconds,
            median_seconds=median,
            uncertainty_seconds=_uncertainty(times[engine], median),
            gigabytes_per_second=gigabytes / median,
            ratio_to_fastest=median / min(medians.values()),
            share_of_copy=copy_seconds / median,
            error_eps=entrants[engine].error_eps,
        )
        for engine, median in sorted(medians.items(), key=lambda item: item[1])
    ]
    return timings, gigabytes / copy_seconds


def _uncertainty(times: list[float], median: float) -> float:
    return INTERVAL * statistics.median(abs(seconds - median) for seconds in times) / math.sqrt(len(times))


def interleave(timers: Mapping[str, Round], rounds: int, progress: Progress) -> dict[str, list[float]]:
    """The order rotates, so that no engine always follows the same one."""
    engines = list(timers)
    times: dict[str, list[float]] = {engine: [] for engine in engines}
    for number in range(rounds):
        first = number % len(engines)
        for engine in engines[first:] + engines[:first]:
            times[engine].append(timers[engine]())
        progress((number + 1) / rounds)
    return times
