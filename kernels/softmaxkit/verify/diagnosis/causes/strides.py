"""Rows that were taken to lie another distance apart than they do."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from softmaxkit.dtypes import F64, Array
from softmaxkit.verify.diagnosis.causes import fitting, sampling
from softmaxkit.verify.diagnosis.causes.reading import gather
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample

ENTRIES, MOST_ROWS, MOST_COLUMNS = 1 << 10, 64, 256  # from the tensor's start, that a stride is fitted on
WIDEST_GAP = 64  # between rows, that is tried entry by entry
TRIED = 3


def wrong_stride(sample: Sample) -> Replays:
    """What lay between the rows is unknown, and so are the sums. The first row starts in the right place."""
    origin, problem, length = sample.origin, sample.origin.evidence.problem, sample.length
    is_first_wrong = not any(origin.evidence.failure.first_failing_row)
    if problem.axes != (len(problem.shape) - 1,) or problem.size < 3 * length or (is_first_wrong and not sample.loose):
        return
    columns, name = np.arange(min(length, MOST_COLUMNS)), "dy" if sample.backward else "x"
    count = min(math.prod(problem.row_shape), MOST_ROWS, max(8, ENTRIES // len(columns)))
    firsts = np.stack(np.unravel_index(np.arange(count), problem.row_shape), 1)
    indices = sampling.indices_of(problem.shape, problem.axes, firsts, columns)
    rows = replace(sampling.read_entries(origin, indices, np.arange(count) > 0, columns, length), open_ended=True)
    rows = replace(rows, excused=np.zeros(rows.observed.shape, bool))
    if (rows.judged(fitting.anchored(rows, rows.right, fewest=1)) > 1).mean() < 0.05:
        return
    found = sorted(_misread(rows, name, sample.loose), key=lambda one: one[0])
    yield from (replay for _, replay in found[:TRIED])


def _misread(rows: Sample, name: str, is_rough: bool) -> Iterator[tuple[float, Replay]]:
    """Each way to read the rows that has enough values to go by, and how far those are off."""
    problem, length, (count, width) = rows.origin.evidence.problem, rows.length, rows.observed.shape
    rounded_up = [-(-length // step) * step for step in (128, 256, 512, 1024)]
    strides = {*range(length + 1, length + WIDEST_GAP + 1), *rounded_up, 2 * length, 3 * length, 4 * length} - {length}
    ways = [way for stride in sorted(strides) for way in ((length, stride), (stride, length))]
    taken, true = np.array(ways).T[:, :, None, None]
    row, column = np.divmod(np.arange(count)[:, None] * taken + np.arange(width), true)
    known = (column < length) & (row * length + column < problem.size)
    places = np.unravel_index((row * length + column) * known, problem.shape)
    values = gather(rows.origin.sources[name], places).astype(F64)
    unmoved, telling = _misfits(rows), rows.telling & (fitting.weights(rows) > 0)
    for way, own_known, own_values in zip(ways, known, values, strict=True):
        moved = own_known & telling & (own_values != rows.wide(name))
        if np.count_nonzero(moved) - np.count_nonzero(moved.any(1)) < (6 if rows.eps_out < 1e-4 else 12):
            continue
        read = replace(rows.given(**{name: np.where(own_known, own_values, 0.0)}), excused=~own_known)
        misfit = float(_misfits(read)[moved].mean())
        if misfit < max(1.0, is_rough * float(unmoved[moved].mean()) / 2):
            summary = f"read the rows of {name} {way[0]} entries apart, although they lie {way[1]} apart"
            yield misfit, Replay(read, summary, {"tensor": name, "taken": way[0], "stride": way[1]}, proof=Proof.FITTED)


def _misfits(rows: Sample) -> Array:
    """Of each entry's proportion to the others in its row."""
    gap = fitting.departure(rows, fitting.anchored(rows, rows.right, fewest=1))
    return np.asarray(np.log1p(np.abs(gap) * fitting.weights(rows)))
