"""Calls as programs make them: no `out`, and a shape or a number that is new each time.

The last few are whole attention blocks, in which the softmax runs between two of PyTorch's matrix products.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from softmaxkit import api, arrays, backends, dtypes
from softmaxkit.sources import Shape
from softmaxkit.streaming import Progress, part_of
from softmaxkit.timing import worker
from softmaxkit.timing.scoring import interleave
from softmaxkit.timing.workloads import normal

Call = tuple[Shape, dict[str, Any]]  # x's shape, and the keywords
# What is timed, and the engine whose process does it.
CALLERS = {"arrays": "native", "tensors": "native", "torch": "torch"}
ROUND_SECONDS = 0.1
VOCABULARY = 32003
BLOCKS = {f"block-{tokens}": tokens for tokens in (48, 64, 128, 300, 512, 1024)}
HEAD_SIZE = 64


def _decoding(rng: Generator) -> Iterator[Call]:
    return (((1, 32, 1, keys), {}) for keys in range(1, 3001, 3))


def _padded_decoding(rng: Generator) -> Iterator[Call]:
    return (
        ((4, 16, 1, keys), {"mask": (np.arange(keys) >= keys * rng.random((4, 1, 1, 1)) // 4)})
        for keys in range(1, 3001, 3)
    )


def _batches(rng: Generator) -> Iterator[Call]:
    return (((batch, 12, length, length), {}) for batch, length in rng.integers((1, 4), (9, 129), (300, 2)).tolist())


def _tokens(rng: Generator) -> Iterator[Call]:
    return (((tokens, VOCABULARY), {}) for tokens in rng.integers(1, 91, 100).tolist())


def _temperatures(rng: Generator) -> Iterator[Call]:
    return (((1, VOCABULARY), {"temperature": value}) for value in rng.uniform(0.3, 1.5, 500).tolist())


def _block(tokens: int, rng: Generator) -> Iterator[Call]:
    yield (12, tokens, tokens), {}


SERIES: dict[str, tuple[str, Callable[[Generator], Iterator[Call]]]] = {
    "decoding": ("[1,32,1,K], K up to 3,000", _decoding),
    "padded-decoding": ("[4,16,1,K] with a mask", _padded_decoding),
    "batches": ("[B,12,S,S], B up to 8, S up to 128", _batches),
    "tokens": ("[T,32003], T up to 90", _tokens),
    "temperatures": ("[1,32003], a new temperature", _temperatures),
    **{name: (f"q @ k.mT, a softmax of [12,{n},{n}], p @ v", partial(_block, n)) for name, n in BLOCKS.items()},
}


class SeriesTiming(NamedTuple):
    name: str
    calls: str
    mean_entries: float
    seconds: dict[str, float]  # for each call, by caller


def time_series(threads: int, rounds: int, seed: int, progress: Progress) -> Iterator[SeriesTiming]:
    with ExitStack() as stack:
        workers = {caller: worker.Worker(engine, threads) for caller, engine in CALLERS.items()}
        for one in workers.values():
            stack.callback(one.child.close)
        for one in reversed(workers.values()):
            one.ask(worker.version)
        for done, (name, (calls, make)) in enumerate(SERIES.items()):
            sizes = [math.prod(shape) for shape, _ in make(np.random.default_rng(seed))]
            for caller, one in workers.items():
                one.ask(worker.take_run, partial(_prepared_block if name in BLOCKS else _prepared, caller, name, seed))
            timers = {caller: partial(one.ask, worker.time_round, ROUND_SECONDS) for caller, one in workers.items()}
            times = interleave(timers, rounds, part_of(progress, done, len(SERIES)))
            seconds = {caller: statistics.median(each) / len(sizes) for caller, each in times.items()}
            yield SeriesTiming(name, calls, statistics.mean(sizes), seconds)


def _prepared(caller: str, name: str, seed: int) -> Callable[[], Any]:
    """Every call of a series, on views of one buffer. Each library uses the cores that its process has."""
    calls = list(SERIES[name][1](np.random.default_rng(seed)))
    values = normal((max(math.prod(shape) for shape, _ in calls),), dtypes.F32, seed)
    convert = np.asarray if caller == "arrays" else arrays.part("pytorch").from_numpy
    ready = [
        (
            convert(values[: math.prod(shape)].reshape(shape)),
            {key: convert(one) if key == "mask" else one for key, one in keywords.items()},
        )
        for shape, keywords in calls
    ]
    function = _pytorchs() if caller == "torch" else api.FUNCTIONS["softmax", False]

    def run() -> None:
        for x, keywords in ready:
            function(x, **keywords)

    return run


def _prepared_block(caller: str, name: str, seed: int) -> Callable[[], Any]:
    """The products are PyTorch's for every caller. `arrays` hands the softmax a NumPy view of the scores."""
    from_numpy, softmax = arrays.part("pytorch").from_numpy, api.FUNCTIONS["softmax", False]
    q, k, v = from_numpy(normal((3, 12, BLOCKS[name], HEAD_SIZE), dtypes.F32, seed) * HEAD_SIZE**-0.25)
    functions: dict[str, Callable[..., Any]] = {
        "arrays": lambda scores: from_numpy(softmax(scores.numpy())),
        "tensors": softmax,
        "torch": _pytorchs(),
    }
    function = functions[caller]
    return lambda: function(q @ k.mT) @ v


def _pytorchs() -> Callable[..., Any]:
    backends.load("torch")
    import torch

    def softmax(x: Any, mask: Any = None, temperature: float | None = None) -> Any:
        x = x if temperature is None else x / temperature
        return torch.softmax(x if mask is None else torch.where(mask, x, -math.inf), -1)

    return softmax
