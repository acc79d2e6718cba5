"""Softmax along other axes than those asked for."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from softmaxkit.sources import Shape
from softmaxkit.verify.diagnosis.causes import fitting, sampling
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays, match
from softmaxkit.verify.diagnosis.causes.sample import Sample

BUDGET = 1 / 8  # of a sample's, since several sets of axes are tried
LEAST_MASS = 1e-3  # of an excerpt, over its share of the row's length


def wrong_axis(sample: Sample) -> Replays:
    problem = sample.origin.evidence.problem
    for axis, length in reversed(list(enumerate(problem.shape))):
        if _moving(problem.shape, (axis,)) != _moving(problem.shape, problem.axes):
            summary = f"normalised along axis {axis}" + (", which has length 1" if length == 1 else "")
            for replay in _along(sample, (axis,), summary, {"axis": axis}, {"axis": axis}):
                # An excerpt along one axis can't tell that axis from a flattened set that holds it.
                if not (replay.sample.open_ended and match(replay) and any(map(match, flattened_axes(sample)))):
                    yield replay


def flattened_axes(sample: Sample) -> Replays:
    problem = sample.origin.evidence.problem
    rank, tried = len(problem.shape), {_moving(problem.shape, problem.axes)}
    # ONNX flattens from the axis that was asked for, and from axis 1 by default.
    for first in dict.fromkeys([problem.axes[0], *range(1, rank - 1), 0]):
        axes = tuple(range(first, rank))
        moving = _moving(problem.shape, axes)
        if len(moving) > 1 and moving not in tried:
            tried.add(moving)
            summary = f"normalised all axes from {first} on together, as ONNX does before opset 13"
            yield from _along(sample, axes, summary, {"axes": list(axes)}, {"axis": first, "flatten": True})


def _moving(shape: Shape, axes: Shape) -> Shape:
    return tuple(axis for axis in axes if shape[axis] > 1)


def _along(sample: Sample, axes: Shape, summary: str, parameters: dict[str, Any], accept: dict[str, Any]) -> Replays:
    evidence = sample.origin.evidence
    rows = _crossing_rows(sample, axes)
    if evidence.inputs.keys() & {"lengths", "sinks"} or (evidence.options.flatten and "flatten" not in accept):
        accept = {}  # a value for each row fits no other axes, and no flag takes back another
    if rows.length == 1 and rows.takes_logits and "sinks" not in rows.inputs:
        # The result is exactly 1 or 0, and a gradient's usual allowance would let any small value match that.
        yield Replay(rows, summary, parameters, accept, allowed=rows.rounding_of(rows.right))
    elif not rows.open_ended:
        yield Replay(rows, summary, parameters, accept)
    elif _spans_rows(rows) and (not rows.takes_logits or (not rows.backward and _is_one_sum(rows, sample))):
        yield Replay(rows, summary, parameters, accept, proof=Proof.PATTERN)


def _crossing_rows(sample: Sample, axes: Shape) -> Sample:
    """Rows along `axes`: through the sampled rows' worst entries, and through others spread over them."""
    length = math.prod(sample.origin.evidence.problem.shape[axis] for axis in axes)
    count = min(sampling.MOST_ROWS, max(1, sampling.USUAL_ENTRIES // 2 // length))
    rows = np.linspace(0, len(sample.failing) - 1, count).astype(int)
    spread = np.linspace(0, len(sample.columns) - 1, count).astype(int)
    errors = np.where((sample.shares > 1) & (sample.seen != sample.right), np.abs(sample.seen - sample.right), -1.0)
    entries = np.where(np.arange(count) % 2, spread, errors.argmax(1)[rows])
    through = np.stack([index[rows, entries] for index in sample.indices], 1)
    crossing = sampling.read_rows(sample.origin, axes, through, sample.failing[rows], BUDGET)
    return replace(crossing, options=sample.options)


def _spans_rows(rows: Sample) -> bool:
    """Whether an excerpt has telling entries in several of the rows that were asked for."""
    telling, axes = fitting.weights(rows)[0] > 0, rows.origin.evidence.problem.axes
    return any(len(np.unique(index[0, telling])) > 1 for axis, index in enumerate(rows.indices) if axis not in axes)


def _is_one_sum(rows: Sample, sample: Sample) -> bool:
    """An excerpt shows only proportions, so its mass must also suit a row that sums to 1."""
    shift = fitting.row_shifts(sample)
    if fitting.only_sums_differ(sample) and shift[sample.failing].min() > math.log(0.6):
        return False  # rows that share one sum can't each hold most of it
    mass = np.exp(rows.log_seen).sum(1)
    return bool(((mass > LEAST_MASS * len(rows.columns) / rows.length) & (mass < 1.1)).all())
