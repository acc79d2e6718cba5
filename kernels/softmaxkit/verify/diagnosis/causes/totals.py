"""Faults of a result that has one value for each row."""

import math

import numpy as np

from softmaxkit.verify.diagnosis.causes.replay import Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample


def lse_base(sample: Sample) -> Replays:
    for base in (2, 10):
        expected, summary = sample.right / math.log(base), f"gave the logarithm in base {base}"
        yield Replay(sample, summary, {"base": base}, expected=expected, allowed=sample.rounding_of(abs(expected) + 1))


def shift_not_restored(sample: Sample) -> Replays:
    expected, summary = sample.right - sample.peak, "left out the maximum that it had subtracted"
    yield Replay(
        sample, summary, expected=expected, allowed=sample.rounding_of(abs(expected) + np.abs(sample.peak) + 1)
    )
