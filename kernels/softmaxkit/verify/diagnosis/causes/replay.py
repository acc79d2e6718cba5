"""A guess at what the other implementation did, and the test of whether it gives the observed values."""

from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.sample import Sample

CHAIN_LIMIT = 2.0  # for a kernel that also rounds exp, the sum and the division to 16 bits
LARGEST_SHARE = 1e6  # so that a mean of squares is finite


class Proof(IntEnum):
    """How much freedom a replay had. The less, the more a match says."""

    EXACT = 0  # its parameters come from a short list
    FITTED = 1
    PATTERN = 2  # some values can't be predicted, only recognised


class Replay(NamedTuple):
    sample: Sample  # the problem that the other implementation solved
    summary: str
    parameters: Mapping[str, Any] = {}
    accept_with: Mapping[str, Any] = {}
    expected: Array | None = None  # its result, if that is not the right one for `sample`
    allowed: Array | None = None  # each entry's allowance, where the check's own doesn't suit the result
    limit: float = 1.0  # of the shares, higher for a fault that magnifies rounding
    proof: Proof = Proof.EXACT
    is_recognised: bool = False  # the cause has made a test of its own, since it can't predict the values


Replays = Iterator[Replay]
Suspect = Callable[[Sample], Replays]


class Match(NamedTuple):
    replay: Replay
    error: float  # root mean square of the shares
    worst: float


def match(replay: Replay) -> Match | None:
    """How well the replay gives every sampled row, failing or passing; None if it doesn't."""
    sample, expected = replay.sample, replay.sample.right if replay.expected is None else replay.expected
    if replay.is_recognised:
        return Match(replay, 0.0, 0.0)
    expected = sample.or_excused(expected, sample.seen)
    if replay.allowed is not None and sample.origin.shows_entries:
        if replay.expected is not None and _shares_within(sample.seen, sample.right, replay.allowed).max() <= 1:
            return None  # the allowance explains the failure, not the fault
        return _matched(replay, _shares_within(sample.seen, expected, replay.allowed))
    if sample.open_ended:
        expected = fitting.anchored(sample, expected)
    if sample.origin.shows_entries and _plainly_differs(sample, expected):
        return None
    if replay.expected is not None or sample.open_ended:
        return _matched(replay, sample.judged(expected))
    # A fault may empty a row, and many engines then give NaN. No option would accept both that and the fault.
    emptied = sample.empty & (sample.shares > 1)
    if (
        emptied.any()
        and np.isnan(sample.seen[sample.empty[:, 0]]).all()
        and (sample.failing & ~sample.empty[:, 0]).any()
    ):
        return _matched(replay._replace(accept_with={}), np.where(emptied, 0.0, sample.shares))
    return _matched(replay, sample.shares)


def mean_error(shares: Array) -> float:
    return float(np.sqrt(np.mean(np.square(np.minimum(shares, LARGEST_SHARE), dtype=np.float64))))


def _matched(replay: Replay, shares: Array) -> Match | None:
    return Match(replay, mean_error(shares), float(shares.max())) if shares.max() <= replay.limit else None


def _shares_within(seen: Array, expected: Array, allowed: Array) -> Array:
    same = (seen == expected) | (np.isnan(seen) & np.isnan(expected)) | (np.isneginf(expected) & (seen <= HIGHEST_FILL))
    return np.where(same, 0.0, np.fmin(np.abs((seen - expected) / allowed), np.inf))


def _plainly_differs(sample: Sample, expected: Array) -> bool:
    """Turns most guesses down at a fraction of the judge's cost."""
    if sample.backward:
        margin = np.abs(sample.wide("dy") * sample.slope).max(1, keepdims=True)
        margin = margin * (1.0 if sample.options.op == "log-softmax" else np.exp(sample.log_y.max(1, keepdims=True)))
    else:
        margin = np.asarray(1.0 if sample.logarithmic else 0.0)
    far = np.abs(sample.seen - expected) > 0.3 * (np.abs(expected) + margin) + 4 * sample.floor
    return bool(sample.or_excused(far & sample.kept, False).any())
