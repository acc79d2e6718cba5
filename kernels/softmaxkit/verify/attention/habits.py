"""Ways of computing 16-bit attention that are right, although they err by more than the bound. Each is replayed."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from softmaxkit.dtypes import F32, Array
from softmaxkit.sources import Mapped, Region, Shape, Source
from softmaxkit.verify.attention.attending import PRODUCT, Held
from softmaxkit.verify.attention.heads import Heads
from softmaxkit.verify.attention.walk import AttentionWalk
from softmaxkit.verify.bound.roundings import ROUNDINGS
from softmaxkit.verify.check.walk import Accepted, Run, Walked
from softmaxkit.verify.precision import Precision

TRIED_QUERIES, TRIED_KEYS, MOST_REGIONS = 16, 1 << 13, 4  # in a region, and over all regions
GROSS = 100  # An error of this many tolerances isn't worth trying habits on if rows are long, which takes seconds.
MOST_LEFT = 0.5  # of the failing rows tried, beside a habit


def replayed(walked: Walked, run: Run, narrow: Precision) -> Accepted | None:
    walk = walked.walk
    assert isinstance(walk, AttentionWalk)
    if walk.tolerance.compute or not walk.tolerance.is_derived:
        return None
    regions = around(walk, walked.witnesses.failing)
    if narrow.dtype and walk.heads.q.dtype.itemsize > 2:
        dtype = narrow.dtype
        typed = Heads(*(Mapped(one, dtype, lambda values: values.astype(dtype)) for one in walk.heads))
        habit = replace(walk, inputs={**walk.inputs, "x": typed})
        if _shares(habit, regions).max() <= 1:
            return Accepted(
                f"q, k and v hold {narrow.name} values, so the weights may be rounded to that too", run(habit)
            )
    before = _shares(walk, regions)
    if walk.heads.shape[3] > TRIED_KEYS and np.median(before[before > 1]) > GROSS:
        return None
    trials = [(_shares(habit, regions), note, habit) for note, habit in _habits(walk, narrow)]
    trials.sort(key=lambda trial: float(np.fmin(trial[0], 10).sum()))
    # Habits that agree on these rows may differ on others, so each walk's failing rows weed out the rest.
    candidates, nearest = [(note, habit) for after, note, habit in trials if after.max() <= 1], None
    while candidates:
        note, habit = candidates.pop(0)
        accepted = Accepted(note, run(habit))
        if not accepted.walked.failing_rows:
            return accepted
        nearest, regions = nearest or accepted, around(walk, accepted.walked.witnesses.failing)
        candidates = [(note, habit) for note, habit in candidates if _shares(habit, regions).max() <= 1]
    after, note, habit = trials[0]
    is_better = np.count_nonzero(after > 1) <= MOST_LEFT * np.count_nonzero(before > 1)
    return nearest or (Accepted(note, run(habit)) if is_better and np.median(after) < np.median(before) else None)


def around(walk: AttentionWalk, rows: tuple[Shape, ...]) -> list[Region]:
    """A few queries of one head at each of some rows."""
    _, _, queries, keys = walk.heads.shape
    corners = dict.fromkeys((*row[:2], row[2] - row[2] % TRIED_QUERIES) for row in rows)
    return [
        (slice(batch, batch + 1), slice(head, head + 1), slice(query, min(query + TRIED_QUERIES, queries)))
        for batch, head, query in list(corners)[: min(MOST_REGIONS, max(1, TRIED_KEYS // keys))]
    ]


def _shares(walk: AttentionWalk, regions: list[Region]) -> Array:
    return np.concatenate([walk.shares_of(region).ravel() for region in regions])


def _habits(walk: AttentionWalk, narrow: Precision) -> Iterator[tuple[str, AttentionWalk]]:
    heads, scale, eager = (
        walk.heads,
        walk.options.scale,
        f"the scores were held in {narrow.name}, as eager attention does",
    )
    is_exact = math.frexp(scale)[0] == 0.5
    for rounding in (PRODUCT, *ROUNDINGS[: 1 if is_exact else -1], ROUNDINGS[-1]):
        yield eager, replace(walk, held=Held(narrow, rounding))

    def times(source: Source, factor: float) -> Source:
        return Mapped(source, source.dtype, lambda values: (values.astype(F32) * F32.type(factor)).astype(narrow.dtype))

    def prescaled(left: float, **tensors: Source) -> AttentionWalk:
        inputs = {**walk.inputs, "x": heads._replace(**tensors)}
        return replace(walk, options=replace(walk.options, scale=left), inputs=inputs)

    early = f"q was scaled in {narrow.name}, before its product with k"
    yield early, prescaled(math.log(2), q=times(heads.q, scale / math.log(2)))
    if not is_exact:
        yield early, (habit := prescaled(1.0, q=times(heads.q, scale)))
        yield f"{early}, and {eager}", replace(habit, held=Held(narrow, ROUNDINGS[0]))
    # ONNX's definition puts the scale's root on both sides, as a number of their type or not.
    for root in dict.fromkeys([scale**0.5, float(np.asarray(scale**0.5).astype(narrow.dtype))]) if scale > 0 else ():
        habit = prescaled(1.0, q=times(heads.q, root), k=times(heads.k, root))
        both = f"q and k were each scaled in {narrow.name}"
        yield from ((both, habit), (f"{both}, and {eager}", replace(habit, held=Held(narrow, ROUNDINGS[0]))))
