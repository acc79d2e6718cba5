"""The table of conformance cases: for each, the inputs that make one kind of fault show."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from softmaxkit.dtypes import Array
from softmaxkit.sources import Shape

Maker = Callable[[Generator, Shape], Array]
VECTOR_WIDTHS = (4, 8, 16, 32, 64, 128, 1024)
TAIL_LENGTHS = sorted({1, 2, *(width + step for width in VECTOR_WIDTHS for step in (-1, 0, 1))})


def normal(spread: float, centre: float = 0.0) -> Maker:
    return lambda rng, shape: rng.normal(centre, spread, shape)


class Template(NamedTuple):
    feature: str
    name: str
    purpose: str
    shape: Shape
    x: Maker | None = normal(2)  # attention has q, k and v among its operands instead
    options: Mapping[str, Any] = {}
    operands: Mapping[str, Maker] = {}  # each is given x's shape


def _blocks_of_infinity(rng: Generator, shape: Shape) -> Array:
    """An online softmax that starts on -inf computes -inf - -inf."""
    x = rng.normal(0, 2, shape)
    x[0, :256] = x[1, 128:256] = x[2, 1:] = x[3, :-1] = x[4, ::2] = -np.inf
    return x


def _some_rows_infinite(rng: Generator, shape: Shape) -> Array:
    x = rng.normal(0, 2, shape)
    x[1::2] = -np.inf
    return x


def _with_nan(rng: Generator, shape: Shape) -> Array:
    return np.where((np.eye(shape[0], shape[1]) > 0) & (np.arange(shape[-1]) % 2 == 0), np.nan, rng.normal(0, 2, shape))


def _high_when_odd(rng: Generator, shape: Shape) -> Array:
    return np.asarray(rng.normal(0, 2, shape) + 200 * _odd_rows_and_entries(shape))


def _odd_rows_and_entries(shape: Shape) -> Array:
    return np.asarray(np.outer(np.arange(shape[0]) % 2, np.arange(shape[1]) % 2) > 0)


def _ramp(rng: Generator, shape: Shape) -> Array:
    return np.asarray(rng.permuted(np.broadcast_to(np.linspace(-150, 0, shape[-1]), shape), axis=-1))


def _one_winner(rng: Generator, shape: Shape) -> Array:
    """The winner moves along the row, so a maximum that misses a lane overflows."""
    return np.asarray(rng.normal(-90, 2, shape) + 180 * np.eye(shape[0], shape[1]))


def _scattered(rng: Generator, shape: Shape) -> Array:
    return np.asarray((rng.random(shape) < 0.6) | (np.arange(shape[-1]) == 1))


def _some_rows_empty(rng: Generator, shape: Shape) -> Array:
    return np.asarray(_scattered(rng, shape) & (np.arange(shape[0]) % 2 == 0)[:, None])


def _right_padding(rng: Generator, shape: Shape) -> Array:
    lengths = np.linspace(shape[-1], 2, shape[0]).reshape(-1, 1, 1, 1)
    return np.asarray(np.arange(shape[-1]) < lengths)


def left_padding(rng: Generator, shape: Shape) -> Array:
    return _right_padding(rng, shape)[..., ::-1]


def _lengths(rng: Generator, shape: Shape) -> Array:
    return np.arange(shape[0], dtype=np.int32)


def per_head(rng: Generator, shape: Shape) -> Array:
    return rng.normal(2, 1, shape[1])


def shared_bias(rng: Generator, shape: Shape) -> Array:
    return rng.normal(0, 2, (1, *shape[1:]))


def _plain() -> Iterator[Template]:
    for length in TAIL_LENGTHS:
        purpose = "zero lanes in the sum, or a last partial vector left out"
        yield Template("tails", f"length-{length}", purpose, (5, length), normal(1, -3))
    yield Template("tails", "rows-1031", "rows left unwritten by a rounded-down tile count", (1031, 10))
    case = functools.partial(Template, "range")
    yield case("near-12", "exp overflows f16 without the shift", (4, 37), normal(1, 12))
    yield case("near-90", "exp overflows f32 without the shift", (4, 37), normal(2, 90))
    yield case("near-800", "exp overflows f64 without the shift", (4, 37), normal(2, 800))
    yield case("near-50000", "a logsumexp that is rounded before it is subtracted", (8, 37), normal(2, 50_000))
    for centre in (90, 200, 900):
        yield case(f"near-minus-{centre}", "a maximum that starts at 0", (4, 37), normal(2, -centre))
    yield case("wide", "clipped logits, or the log of a rounded probability", (4, 151), _ramp)
    yield case("spread", "rounding to 16 bits, an undeclared cap, a coarse exp", (16, 100), normal(8))
    yield case("one-winner", "a maximum that misses a lane", (67, 67), _one_winner)
    case = functools.partial(Template, "long")
    yield case("flat-4099", "a sum in 16 bits stops growing", (3, 4099), normal(0.1))
    yield case("flat-70001", "the sum overflows f16", (2, 70_001), normal(0.001))
    yield case("vocabulary", "a row split into blocks, with its maximum in any of them", (2, 151_936), normal(3))
    case = functools.partial(Template, "infinities")
    yield case("nan", "a NaN that the maximum or exp swallows", (4, 19), _with_nan)
    yield case("infinite-blocks", "whole blocks of -inf in an online softmax", (5, 300), _blocks_of_infinity)
    yield case("infinite-rows", "rows of nothing but -inf", (4, 19), _some_rows_infinite)


def _on_other_axes() -> Iterator[Template]:
    for axis in range(3):
        purpose = "another axis, flattened axes or a permuted layout"
        yield Template("axes", f"axis-{axis}", purpose, (3, 19, 5, 7), options={"axis": axis})
    yield Template("axes", "square", "another axis of the same length", (9, 9, 9), options={"axis": 1})
    yield Template("axes", "column", "a serial sum down a long axis", (70_001, 3), normal(0.001), {"axis": 0})
    for layout, lanes in (("nchw8c", 8), ("nchw16c", 16), ("nc4hw4", 4)):
        options = {"axis": 1, "layout": layout, "channels": 3 * lanes - 3}
        purpose = "padding lanes in the sum, or blocks read as dense"
        yield Template("layout", layout, purpose, (2, 3, 3, 5, lanes), normal(1, -3), options)


def _masked() -> Iterator[Template]:
    case, mask = functools.partial(Template, "mask"), {"mask": _scattered}
    yield case("mask", "a mask inverted, ignored, added or applied afterwards", (8, 37), operands=mask)
    yield case("padding", "a key mask laid on other axes", (6, 6, 6, 6), operands={"mask": _right_padding})
    yield case("low-logits", "a finite fill such as -10000", (8, 37), normal(2, -10_000), operands=mask)
    operands: dict[str, Maker] = {"mask": lambda rng, shape: ~_odd_rows_and_entries(shape)}
    yield case("high-dropped", "a maximum that takes in dropped entries", (8, 37), _high_when_odd, operands=operands)
    yield case("empty-rows", "NaN where nothing is kept", (8, 37), operands={"mask": _some_rows_empty})
    yield Template(
        "lengths", "lengths", "every length from 0 to the whole row", (36, 35), operands={"lengths": _lengths}
    )
    case = functools.partial(Template, "causal")
    yield case("causal", "a diagonal that is off by one", (2, 2, 33, 33), options={"causal": True})
    for alignment in ("top-left", "bottom-right"):
        for queries, keys in ((5, 19), (19, 5), (1, 33)):
            name = f"{alignment}-{queries}x{keys}"
            yield case(name, "the other alignment", (2, 2, queries, keys), options={"causal": alignment})
    operands = {"mask": left_padding}
    yield case(
        "left-padding", "empty rows in a causal batch", (3, 2, 9, 9), options={"causal": True}, operands=operands
    )
    for queries, window in ((33, 8), (5, 4)):
        options = {"causal": "bottom-right", "window": window}
        yield Template(
            "window", f"window-{window}", "one key too many or too few", (2, 2, queries, 33), options=options
        )


def _transformed() -> Iterator[Template]:
    yield Template("scale", "scale", "a scale left out or applied twice", (8, 37), normal(16), {"scale": 0.125})
    yield Template("scale", "negative-scale", "a maximum taken before scaling", (8, 37), normal(40), {"scale": -1.5})
    yield Template("scale", "temperature", "multiplying by the temperature", (8, 37), options={"temperature": 0.7})
    heads, options = (2, 3, 5, 19), {"scale": 0.5}
    yield Template("bias", "bias", "a bias that is scaled too", heads, options=options, operands={"bias": shared_bias})
    yield Template(
        "softcap", "softcap", "a cap left out, or before the scale", heads, normal(40), options | {"softcap": 30.0}
    )
    capped = {"softcap": 5.0}
    yield Template(
        "softcap", "masked-softcap", "a mask before the cap", (8, 37), normal(4), capped, {"mask": _scattered}
    )
    yield Template("sinks", "sinks", "a sink left out, or scaled", heads, options=options, operands={"sinks": per_head})


def _backward() -> Iterator[Template]:
    case, dy = functools.partial(Template, "backward"), {"dy": normal(1, 0.5)}
    for length in (7, 33, 1025):
        yield case(f"backward-{length}", "a wrong formula, or a tail left out of its sum", (5, length), operands=dy)
    yield case("backward-axis-1", "a sum along another axis", (3, 19, 5), options={"axis": 1}, operands=dy)
    options = {"from_logits": True, "scale": 0.125}
    yield case("backward-from-logits", "a gradient without its scale", (5, 37), normal(16), options, dy)
    case = functools.partial(Template, "masked-backward")
    yield case("backward-mask", "dropped entries in the sum", (8, 37), operands=dy | {"mask": _scattered})
    yield case("backward-empty-rows", "NaN where nothing is kept", (8, 37), operands=dy | {"mask": _some_rows_empty})


TEMPLATES = (*_plain(), *_on_other_axes(), *_masked(), *_transformed(), *_backward())
