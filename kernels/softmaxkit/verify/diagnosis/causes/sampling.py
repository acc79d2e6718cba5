"""Chooses rows of a failed check, and reads them within a budget of entries and bytes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import Array
from softmaxkit.operands import OPERANDS
from softmaxkit.sources import Shape
from softmaxkit.verify.diagnosis.causes.reading import Indices, bytes_per_entry, gather
from softmaxkit.verify.diagnosis.causes.sample import Origin, Sample, log_sum
from softmaxkit.verify.diagnosis.evidence import Evidence

MOST_ROWS = 48
USUAL_ENTRIES = 1 << 13  # of a sample, unless that leaves too few rows
LONGEST_WHOLE_ROW = 1 << 16
LONGEST_PLAIN_ROW = 160_000  # most vocabularies, in problems with few faults to try
LONGEST_SUMMED_ROW = 1 << 21
MOST_BYTES = 1 << 30  # as `bytes_per_entry` counts them
EXCERPT_RUNS, RUN_ENTRIES = 4, 1024


def sample_of(origin: Origin) -> Sample:
    evidence = origin.evidence
    length, axes = evidence.problem.row_length, evidence.problem.axes
    fewest = 6 if length <= USUAL_ENTRIES else 3 if length <= LONGEST_WHOLE_ROW // 2 else 2
    count = min(MOST_ROWS, max(fewest, USUAL_ENTRIES // length))
    passing = _spread(list(dict.fromkeys(_passing_rows(evidence))), max(1, count // 3))
    failing = _failing_rows(evidence, count - len(passing))
    rows = np.array(failing + passing)
    sample = read_rows(origin, axes, rows, np.arange(len(rows)) < len(failing))
    if sample.is_excerpt and sample.takes_logits:
        sample = _with_the_rest(sample, rows)
    # The check also passes an empty row that is uniform, which no replay gives.
    excused = sample.empty[:, 0] & ~sample.failing & (sample.seen != sample.right).any(1)
    return sample.part(~excused)


def read_rows(origin: Origin, axes: Shape, through: Array, failing: Array, budget: float = 1.0) -> Sample:
    """The rows along `axes` through these indices: whole if that is within a share of the budget, or else excerpts."""
    length = math.prod(origin.evidence.problem.shape[axis] for axis in axes)
    cost = len(through) * length * sum(bytes_per_entry(source, axes) for source in origin.sources.values())
    longest = LONGEST_PLAIN_ROW if _is_plain(origin.evidence) else LONGEST_WHOLE_ROW
    is_dear = length > EXCERPT_RUNS * RUN_ENTRIES and (length > longest or cost > MOST_BYTES * budget)
    if is_dear and origin.shows_entries:
        columns = excerpt(origin.evidence.problem.shape, axes, origin.evidence.failure.worst_entry)
    else:
        columns = np.arange(length)
    return read_entries(
        origin, indices_of(origin.evidence.problem.shape, axes, through, columns), failing, columns, length
    )


def read_entries(origin: Origin, indices: Indices, failing: Array, columns: Array, length: int) -> Sample:
    indices = tuple(np.broadcast_to(index, (len(failing), len(columns))) for index in indices)
    inputs = {name: gather(source, indices) for name, source in origin.sources.items()}
    observed, lengths = inputs.pop("observed"), inputs.pop("lengths", 0)
    keeps = {"mask": inputs.pop("mask")} if "mask" in inputs else {}
    for name, ramp in origin.judge.problem.ramps.items():
        count = sum((step * index for step, index in zip(ramp.steps, indices, strict=True)), start=ramp.start)
        keeps[name] = np.asarray(count < (lengths if name == "lengths" else 0))
    per_row = ("row", "result") if origin.evidence.options.operation.per_row else ("row",)
    inputs = {name: array[:, :1] if OPERANDS[name].extent in per_row else array for name, array in inputs.items()}
    fill = origin.judge.problem.options.empty_rows
    options = replace(origin.evidence.options, axis=-1, flatten=False, causal=False, window=None, empty_rows=fill)
    # Replays pass on f64 values, which must not make the bound any tighter.
    compute = dtypes.name_of(origin.judge.compute_dtype)
    tolerance = replace(origin.evidence.tolerance, compute=compute)  # type: ignore[arg-type]
    sample = Sample(origin, options, tolerance, inputs, observed, indices, keeps, failing, columns, length)
    return origin.completed(replace(sample, open_ended=sample.is_excerpt).keeping())


def _is_plain(evidence: Evidence) -> bool:
    options = evidence.options
    return not (evidence.problem.drops or "bias" in evidence.inputs or options.softcap or options.from_logits)


def excerpt(shape: Shape, axes: Shape, worst_entry: Shape | None) -> Array:
    """The columns that stand for a long row: a few runs from its start to its end, and the one with the worst entry."""
    lengths = [shape[axis] for axis in axes]
    starts = np.linspace(0, math.prod(lengths) - RUN_ENTRIES, EXCERPT_RUNS).astype(np.int64)
    if worst_entry:
        worst = np.ravel_multi_index([worst_entry[axis] for axis in axes], lengths)
        starts = np.append(starts, np.clip(worst - RUN_ENTRIES // 2, 0, starts[-1]))
    return np.unique(starts[:, None] + np.arange(RUN_ENTRIES))


def indices_of(shape: Shape, axes: Shape, through: Array, columns: Array) -> Indices:
    """Of some columns of the rows through these indices."""
    along = dict(zip(axes, np.unravel_index(columns, [shape[axis] for axis in axes]), strict=True))
    return tuple(along[axis][None] if axis in along else through[:, axis, None] for axis in range(len(shape)))


def _with_the_rest(sample: Sample, rows: Array) -> Sample:
    """Puts what an excerpt leaves out of each row's sum into its sink: read if that is affordable, or else guessed."""
    origin, axes, length = sample.origin, sample.origin.evidence.problem.axes, sample.length
    cost = len(rows) * length * sum(bytes_per_entry(source, axes) for source in origin.sources.values())
    if length > LONGEST_SUMMED_ROW or cost > MOST_BYTES:
        return sample.with_term(log_sum(sample.z) + math.log(length / len(sample.columns) - 1))
    z, rest = np.empty((len(rows), length), origin.judge.problem.compute_dtype), []
    for start in range(0, length, LONGEST_WHOLE_ROW):
        columns = np.arange(start, min(length, start + LONGEST_WHOLE_ROW))
        piece = read_entries(
            origin, indices_of(origin.evidence.problem.shape, axes, rows, columns), sample.failing, columns, length
        ).z
        z[:, start : start + len(columns)] = piece
        rest.append(log_sum(np.where(np.isin(columns, sample.columns), -np.inf, piece)))
    return replace(sample.with_term(log_sum(np.hstack(rest))), whole_logits=z, open_ended=sample.backward)


def _failing_rows(evidence: Evidence, count: int) -> list[Shape]:
    """The worst, then others from all over the list, and the first."""
    others = [row for row in dict.fromkeys(evidence.failure.failing_rows) if row != evidence.failure.first_failing_row]
    chosen = _spread(others, max(1, count - 1))
    return [*chosen, evidence.failure.first_failing_row][:count]


def _passing_rows(evidence: Evidence) -> list[Shape]:
    return [
        *([] if evidence.failure.last_passing_row is None else [evidence.failure.last_passing_row]),
        *evidence.failure.passing_rows,
    ]


def _spread(rows: Sequence[Shape], count: int) -> list[Shape]:
    count = min(count, len(rows))
    return [rows[place * len(rows) // count] for place in range(count)]
