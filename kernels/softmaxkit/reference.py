"""The definition of every operation, in plain float64 NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape

# Combines each row's entries with `np.maximum` or `np.add`, keeping the axes. It is a parameter so that a
# row can be larger than the tile at hand.
OverRows = Callable[[np.ufunc, Array], Array]


class Normalised(NamedTuple):
    y: Array
    log_y: Array
    log_total: Array  # for each row
    empty: Array  # for each row


class Definition(NamedTuple):
    forward: Callable[[Normalised], Array]
    # dz, from y, dy, the sum over a row's kept entries, and the subtraction (`gradient_size` adds instead).
    backward: Callable[[Array, Array, Callable[[Array], Array], np.ufunc], Array]


DEFINITIONS = {
    "softmax": Definition(lambda row: row.y, lambda y, dy, total, less: y * less(dy, total(y * dy))),
    "log-softmax": Definition(lambda row: row.log_y, lambda y, dy, total, less: less(dy, y * total(dy))),
    "logsumexp": Definition(lambda row: row.log_total, lambda y, dy, total, less: y * dy),
}


def evaluate(problem: Problem, arrays: Arrays, origin: Shape, over_rows: OverRows) -> Array:
    """The float64 result for the region that starts at `origin`."""
    values, kept = _as_float64(arrays), kept_entries(problem, arrays, origin)
    with np.errstate(all="ignore"):
        result = (_backward if problem.backward else _forward)(problem, values, kept, over_rows)
        result = result + values.get("add_to", 0.0)
    if "padding" in problem.ramps:
        return without_padding(problem, result, origin)
    return result


def without_padding(problem: Problem, result: Array, origin: Shape) -> Array:
    inside = ramp_values(problem, "padding", origin) < 0
    return np.where(inside.any(problem.axes, keepdims=True) if problem.per_row else inside, result, 0.0)


def gradient_size(problem: Problem, arrays: Arrays, origin: Shape, over_rows: OverRows) -> Array:
    """What a gradient's error is measured against: its formula with every term made positive."""
    values = _as_float64(arrays)
    values["dy"] = abs(values["dy"])
    with np.errstate(all="ignore"):
        size = _backward(problem, values, kept_entries(problem, arrays, origin), over_rows, np.add)
    return np.asarray(np.abs(size) + np.abs(values.get("add_to", 0.0)))


def over_whole_rows(problem: Problem) -> OverRows:
    def over_rows(combine: np.ufunc, values: Array) -> Array:
        # NumPy sums pairwise only along contiguous memory; a serial sum of a long column loses digits.
        last = tuple(range(-len(problem.axes), 0))
        rows = np.ascontiguousarray(np.moveaxis(np.broadcast_to(values, problem.shape), problem.axes, last))
        return np.asarray(combine.reduce(rows, axis=last, initial=identity_of(combine))).reshape(problem.row_shape)

    return over_rows


def identity_of(combine: np.ufunc) -> float:
    return -np.inf if combine is np.maximum else 0.0


def _as_float64(arrays: Arrays) -> dict[str, Array]:
    return {name: array.astype(np.float64) for name, array in arrays.items() if name not in ("mask", "out")}


def kept_entries(problem: Problem, arrays: Arrays, origin: Shape) -> Array:
    """True where the mask, lengths, causal and window all keep an entry. Broadcasts to x."""
    kept = arrays.get("mask", np.ones((1,) * len(origin), bool))
    for name in problem.ramps:
        kept = kept & (ramp_values(problem, name, origin) < arrays.get(name, 0))
    return kept


def ramp_values(problem: Problem, name: str, origin: Shape) -> Array:
    ramp = problem.ramps[name]
    indices = np.indices(problem.shape, sparse=True)
    terms = (step * index for step, index in zip(ramp.steps, indices, strict=True) if step)
    return np.asarray(sum(terms, start=ramp.at(origin)))


def logits(problem: Problem, x: Array, bias: Array | float) -> Array:
    """z. Finite inputs saturate at the compute type's range, and infinite ones stay as they are."""
    options, largest = problem.options, float(np.finfo(problem.compute_dtype).max)
    scores = options.scale * x
    if options.softcap:
        scores = options.softcap * np.tanh(scores / options.softcap)
    z = np.clip((scores + bias) / options.temperature, -largest, largest)
    return np.where(np.isinf(x), x, np.where(np.isinf(bias), x + bias, z))


def slope(problem: Problem, x: Array) -> Array | float:
    """dz/dx."""
    options, linear = problem.options, problem.options.scale / problem.options.temperature
    if options.softcap:
        return np.asarray(linear / np.cosh(options.scale * np.nan_to_num(x, nan=np.nan) / options.softcap) ** 2)
    return linear


def _normalise(problem: Problem, values: Arrays, kept: Array, over_rows: OverRows) -> Normalised:
    z = np.where(kept, logits(problem, values["x"], values.get("bias", 0.0)), -np.inf)
    sink = values.get("sinks", -np.inf)
    largest = np.maximum(over_rows(np.maximum, z), sink)
    empty = largest == -np.inf
    peak = np.where(empty, 0.0, np.where(largest == np.inf, np.nan, largest))
    terms = np.exp(z - peak)
    # The total is 1 + rest. Summing the winners apart keeps a tiny rest exact, for log1p.
    winners = over_rows(np.add, (z == peak).astype(np.float64)) + (sink == peak) + empty
    others = over_rows(np.add, np.where(z == peak, 0.0, terms))
    rest = others + np.where(sink == peak, 0.0, np.exp(sink - peak)) + (winners - 1)
    log_total = np.where(largest == np.inf, np.inf, peak + np.log1p(rest))
    return Normalised(terms / (1 + rest), z - peak - np.log1p(rest), log_total, empty)


def _forward(problem: Problem, values: Arrays, kept: Array, over_rows: OverRows) -> Array:
    normalised = _normalise(problem, values, kept, over_rows)
    result = DEFINITIONS[problem.options.op].forward(normalised)
    result = result if problem.per_row else np.where(kept, result, problem.operation.nothing)
    return np.where(normalised.empty, problem.empty_fill, result)


def _backward(
    problem: Problem, values: Arrays, kept: Array, over_rows: OverRows, less: np.ufunc = np.subtract
) -> Array:
    operation, x = problem.operation, values["x"]
    if problem.takes_logits:
        y, _, _, empty = _normalise(problem, values, kept, over_rows)
    else:
        y = np.exp(x) if operation.logarithmic else x
        empty = over_rows(np.add, (kept & (x != operation.nothing)).astype(np.float64)) == 0

    def total(terms: Array) -> Array:
        return over_rows(np.add, np.where(kept, terms, 0.0))

    dz = DEFINITIONS[operation.name].backward(y, values["dy"], total, less)
    return np.where(kept & ~empty, dz * slope(problem, x), 0.0)
