"""Wrong formulas for the backward pass."""

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.causes.replay import Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample

MOST_DRIFT = 256.0  # so that one huge logit can't let every value match


def passed_through(sample: Sample) -> Replays:
    dy, summary = sample.wide("dy"), "returned dy as the gradient"
    yield _formula(sample, dy, dy, summary)
    yield Replay(sample, summary, expected=dy + sample.wide("add_to"), allowed=sample.rounding_of(dy))


def diagonal_only(sample: Sample) -> Replays:
    y = np.exp(sample.log_y)
    size = sample.wide("dy") * (y if sample.options.op == "softmax" else 1.0)
    formula = "y (1 - y) dy" if sample.options.op == "softmax" else "(1 - y) dy"
    yield _formula(sample, (1 - y) * size, size, f"used only the Jacobian's diagonal: dx = {formula}")


def includes_dropped(sample: Sample) -> Replays:
    if sample.options.op == "log-softmax" and sample.keeps:
        y, dy = np.exp(sample.log_y), sample.wide("dy")
        summary = "summed dy over dropped entries too, as log_softmax after masked_fill does in PyTorch"
        yield _formula(sample, dy - y * _sum(dy), np.abs(dy) + y * _size_of_sum(dy), summary)


def wrong_formula(sample: Sample) -> Replays:
    y, dy = np.exp(sample.log_y), np.where(sample.kept, sample.wide("dy"), 0.0)
    weighted, size = _sum(y * dy), np.abs(dy) + _size_of_sum(y * dy)
    formulas = {
        "softmax": (y * (dy - weighted), y * size, "y (dy - sum(y dy)), the gradient of softmax"),
        "log-softmax": (dy - y * _sum(dy), np.abs(dy) + y * _size_of_sum(dy), "dy - y sum(dy), that of log-softmax"),
        "unweighted": (dy - weighted, size, "dy - sum(y dy)"),
        "sum of dy": (y * (dy - _sum(dy)), y * (np.abs(dy) + _size_of_sum(dy)), "y (dy - sum(dy))"),
    }
    for name, (dz, terms, formula) in formulas.items():
        if name != sample.options.op:
            yield _formula(sample, dz, terms, f"computed dx = {formula}")._replace(parameters={"formula": name})
    other = sample.sibling
    summary = f"took the saved output for that of {other}, and ran its backward pass"
    if not sample.takes_logits:
        yield Replay(sample.changed(op=other), summary, {"formula": other}, {"op": other})


def _formula(sample: Sample, dz: Array, size: Array, summary: str) -> Replay:
    """`size` is the formula with the size of each term."""
    expected = sample.gradient_of(dz)
    # A probability that comes from logits has the rounding error of its logarithm.
    drift = np.abs(np.nan_to_num(sample.log_y, neginf=0.0)) + np.abs(sample.peak) if sample.takes_logits else 0.0
    terms = (
        np.abs(size * sample.slope) * (1 + np.minimum(drift, MOST_DRIFT) / 16)
        + np.abs(expected)
        + np.abs(sample.wide("add_to"))
    )
    underflow = sample.floor * np.abs(sample.wide("dy") * sample.slope)
    return Replay(sample, summary, expected=expected, allowed=sample.rounding_of(terms) + underflow)


def _size_of_sum(values: Array) -> Array:
    """Rounding errors add up like a random walk. The sum of the sizes would hide the terms of a long row."""
    return np.asarray(np.abs(_sum(values)) + 4 * np.sqrt(_sum(np.square(values))))


def _sum(values: Array) -> Array:
    return np.asarray(values.sum(1, keepdims=True))
