"""The table of attention's conformance cases. A template's shape is that of the scores, [B,H,Q,K]."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from softmaxkit.dtypes import Array
from softmaxkit.sources import Shape
from softmaxkit.verify.conformance.templates import Maker, Template, left_padding, per_head, shared_bias

DEPTH = 64
CAUSAL, CACHED = {"causal": True}, {"causal": "bottom-right"}


def _queries(spread: float, centre: float = 0.0) -> Maker:
    return lambda rng, shape: rng.normal(centre, spread, (*shape[:3], DEPTH))


def _keys(group: int, centre: float = 0.0) -> Maker:
    return lambda rng, shape: rng.normal(centre, 1, (shape[0], shape[1] // group, shape[3], DEPTH))


def _one_hot(rng: Generator, shape: Shape) -> Array:
    """The output is then the probabilities themselves."""
    return np.broadcast_to(np.eye(shape[3], DEPTH), (*shape[:2], shape[3], DEPTH))


def _rising(rng: Generator, shape: Shape) -> Array:
    """Later keys are longer, so the maximum rises from block to block."""
    return np.asarray(_keys(1)(rng, shape) * np.linspace(0.5, 2, shape[3])[:, None])


def _lengths(rng: Generator, shape: Shape) -> Array:
    return np.linspace(shape[3] - 3, 5, shape[0]).astype(np.int32).reshape(-1, 1, 1, 1)


def _unused_slots(rng: Generator, shape: Shape) -> Array:
    return np.where(np.arange(shape[3])[:, None] < _lengths(rng, shape), _keys(1)(rng, shape), np.nan)


def _case(
    feature: str,
    name: str,
    purpose: str,
    shape: Shape,
    options: Mapping[str, Any] | None = None,
    group: int = 1,
    **makers: Maker,
) -> Template:
    operands = {"q": _queries(2), "k": _keys(group), "v": _keys(group)} | makers
    return Template(feature, name, purpose, shape, None, options or {}, operands)


def _templates() -> Iterator[Template]:
    for keys in (7, 33, 64):
        yield _case("one-hot", f"one-hot-{keys}", "any error in a probability", (1, 2, 19, keys), v=_one_hot)
    yield _case("one-hot", "one-hot-causal", "any error in the mask", (1, 2, 61, 61), CAUSAL, v=_one_hot)
    for length in (1, 15, 17, 63, 65, 127, 129, 257):
        purpose = "zero lanes in the sum, or a last partial block left out"
        yield _case("tails", f"length-{length}", purpose, (1, 2, length, length), q=_queries(0.5))
    yield _case("range", "peaked", "a running sum or output that is not rescaled", (1, 2, 33, 515), k=_rising)
    for name, centre, purpose in (("high", 4, "a missing shift"), ("low", -4, "a maximum that starts at 0")):
        yield _case("range", f"{name}-logits", purpose, (1, 2, 17, 77), q=_queries(1, centre), k=_keys(1, 4))
    yield _case("long", "long-cache", "splits merged with wrong weights", (1, 4, 1, 16_411), CACHED, 2)
    yield _case("long", "long-flat", "a running output in 16 bits", (1, 2, 16, 4099), q=_queries(0.3))
    yield _case("heads", "grouped", "key heads that are tiled, not repeated", (2, 6, 19, 19), CAUSAL, 2)
    yield _case("heads", "multi-query", "reading past the one key head", (2, 4, 19, 19), CAUSAL, 4)
    yield _case("heads", "square", "heads taken for positions", (2, 9, 9, 9))
    yield _case("mask", "left-padding", "a first block with nothing kept", (3, 2, 5, 301), mask=left_padding)
    yield _case("mask", "empty-rows", "NaN where nothing is kept", (3, 2, 37, 37), CAUSAL, mask=left_padding)
    yield _case("lengths", "lengths", "lengths that are ignored", (3, 2, 5, 77), lengths=_lengths)
    unused = {"lengths": _lengths, "k": _unused_slots, "v": _unused_slots}
    yield _case("lengths", "unused-slots", "0 times NaN, from a cache", (3, 2, 1, 77), None, 1, **unused)
    yield _case("causal", "causal", "a diagonal that is off by one", (1, 2, 131, 131), CAUSAL)
    for alignment in ("top-left", "bottom-right"):
        yield _case("causal", alignment, "the other alignment", (1, 2, 19, 77), {"causal": alignment})
    yield _case("window", "window", "one key too many or too few", (1, 2, 70, 131), CACHED | {"window": 16})
    yield _case("scale", "scale", "the usual scale in place of the given one", (1, 2, 19, 77), {"scale": 0.3})
    yield _case("bias", "bias", "a bias that is scaled too", (2, 3, 19, 77), bias=shared_bias)
    yield _case("softcap", "softcap", "a cap left out", (1, 2, 37, 37), CAUSAL | {"softcap": 5.0}, q=_queries(4))
    yield _case("sinks", "sinks", "a sink left out", (1, 3, 19, 19), CAUSAL, sinks=per_head)


TEMPLATES = tuple(_templates())
