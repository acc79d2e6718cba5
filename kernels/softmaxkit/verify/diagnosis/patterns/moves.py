"""Right values in the wrong place."""

import math
from collections.abc import Callable

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.sources import Shape
from softmaxkit.verify.diagnosis.patterns.residuals import Residuals

MOST_CANDIDATES = 4096  # rows
ALONG_EACH_AXIS = 256
GLIMPSE, LEAST_GLIMPSE = 16, 3  # entries that a row is recognised by
NEARER = 10.0  # than the right row, must the values be in their other place
# Whether each row, given by its first entry's index, has a failing row's observed values as its right ones.
Recognise = Callable[[int, Array, Array], Array]  # the failing row's number, the entries to go by, and the candidates


def within_rows(rows: Residuals) -> str | None:
    """Each row holds its own values, in another order."""
    expected, observed = rows.expected, rows.observed
    if not is_shuffled(expected, observed, rows.wrong):
        return None
    first = int(rows.wrong.sum(1).argmax())
    own, seen, length = expected[first], observed[first], expected.shape[1]
    shift = int(np.nan_to_num(seen, nan=-np.inf).argmax() - np.nan_to_num(own, nan=-np.inf).argmax())
    shift = (shift + length // 2) % length - length // 2
    for moved, how in ((own[::-1], "reversed"), (np.roll(own, shift), f"moved by {shift:+}")):
        if NEARER * _distance(moved, seen) < _distance(own, seen):
            return f"rows hold their right values, {how}"
    return "rows hold their right values in another order"


def is_shuffled(expected: Array, observed: Array, wrong: Array) -> bool:
    if len(np.unique(observed[wrong])) < 2 or np.isnan(observed[wrong]).any():
        return False
    return NEARER * _distance(np.sort(expected), np.sort(observed)) < _distance(expected, observed) and (
        NEARER * _distance(np.sort(expected), np.sort(observed), relative=True)
        < _distance(expected, observed, relative=True)
    )


def holds_the_same(expected: Array, observed: Array, rounding: float) -> bool:
    """Of whole tensors, whose sorted values would be near each other even if they were only drawn alike."""
    first, second = np.sort(expected), np.sort(observed)
    apart = np.abs(first - second) > rounding * np.abs(first) + 1e-7 * np.abs(first).max(
        initial=0, where=first > -np.inf
    )
    return bool(apart.mean() < 0.05) and is_shuffled(expected, observed, expected != observed)


def _distance(first: Array, second: Array, relative: bool = False) -> float:
    gaps = np.abs(first - second) / (np.abs(first) + np.abs(second) if relative else 1.0)
    return float(np.where((first == second) | np.isnan(first), 0.0, np.nan_to_num(gaps, nan=1.0, posinf=1.0)).sum())


def between_rows(rows: Residuals, firsts: Array, row_shape: Shape, recognise: Recognise) -> str | None:
    """Which row went where. `firsts` holds the index of each failing row's first entry."""
    found = []
    for number in np.unique(np.linspace(0, len(firsts) - 1, 4).astype(int)).tolist():
        seen = rows.observed[number]
        telling = np.flatnonzero(np.isfinite(seen) & ~rows.is_nothing(seen))
        entries = np.sort(telling[np.argsort(-np.abs(seen[telling[:256]]), kind="stable")[:GLIMPSE]])
        if len(np.unique(seen[entries])) < min(LEAST_GLIMPSE, max(2, len(seen))):
            continue
        candidates = _candidates(firsts[number], row_shape)
        fits = candidates[recognise(number, entries, candidates)]
        if 0 < len(fits) <= 2 and not (fits == firsts[number]).all(1).any():
            found.append(f"row {_named(firsts[number], row_shape)} holds that of {_named(fits[0], row_shape)}")
    is_proof = len(found) > 1 or (found and rows.observed.shape[1] > 4)
    return "the right results lie in other rows: " + "; ".join(found[:2]) if is_proof else None


def _candidates(first: Array, row_shape: Shape) -> Array:
    """All rows or, of many, those near it in C order and along each axis."""
    count, place = math.prod(row_shape), int(np.ravel_multi_index(tuple(first), row_shape))
    places = [np.arange(count)]
    if count > MOST_CANDIDATES:
        near = np.arange(-ALONG_EACH_AXIS // 2, ALONG_EACH_AXIS // 2)
        places = [(place + near) % count, np.abs(near)]
        for axis, length in enumerate(row_shape):
            stride = math.prod(row_shape[axis + 1 :])
            places += [place + ((start + near) % length - first[axis]) * stride for start in (first[axis], 0)]
    return np.stack(np.unravel_index(np.unique(np.concatenate(places)), row_shape), 1)


def _named(first: Array, row_shape: Shape) -> str:
    return str([int(at) for at, length in zip(first, row_shape, strict=True) if length > 1])
