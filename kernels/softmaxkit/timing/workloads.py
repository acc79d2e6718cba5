"""Seeded work to time: the standard grid, and cases drawn at random."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from softmaxkit import calls, dtypes
from softmaxkit.binding import Geometry, bind
from softmaxkit.dtypes import Array
from softmaxkit.options import Options
from softmaxkit.problem import Problem
from softmaxkit.sources import InMemory, Shape, everything

DEVIATION = 4.0
ATTENTION_SCALE = 0.125


class Workload(NamedTuple):
    options: Options
    inputs: Mapping[str, Array]  # as `bind` takes them

    def bound(self) -> tuple[Problem, dict[str, Array]]:
        problem, sources = bind(self.options, {name: InMemory(array) for name, array in self.inputs.items()})
        return problem, {name: source.read(everything(source.shape)) for name, source in sources.items()}

    def keywords(self) -> dict[str, Any]:
        """For the Python API: the options that aren't defaults, and every tensor but x, dy and add_to."""
        stated = {name: value for name, value in self.options.stated().items() if name not in ("op", "axis")}
        return stated | {name: array for name, array in self.inputs.items() if name in calls.TENSORS}

    def as_backward(self, seed: int = 0) -> Workload:
        """With a random gradient and, unless the pass starts from logits, x replaced by its output."""
        x, operation = self.inputs["x"], self.options.operation
        shape = Geometry(self.options, x.shape).result_shape if operation.per_row else x.shape
        dy = normal(shape, x.dtype, seed + 1, deviation=1.0)
        if operation.from_output and not self.options.from_logits:
            x = calls.call(self.options.op, x, None, self.options.axis, self.keywords() | {"out_dtype": None})
        return self._replace(inputs={**self.inputs, "x": x, "dy": dy})


def normal(shape: Shape, dtype: Any, seed: int = 0, mean: float = 0.0, deviation: float = DEVIATION) -> Array:
    values = np.random.default_rng(seed).standard_normal(shape, np.float64 if dtype == dtypes.F64 else np.float32)
    return np.asarray(values * deviation + mean).astype(dtype, copy=False)


class Benchmark(NamedTuple):
    """`extras` names generated tensors (padding, lengths, bias, sinks) and kinds of logits (offset, wide, filled)."""

    name: str
    shape: Shape
    options: Options = Options()
    dtype: str = "f32"
    backward: bool = False
    extras: tuple[str, ...] = ()

    def workload(self, seed: int = 0) -> Workload:
        shape, dtype, random = self.shape, dtypes.OUTPUTS[self.dtype], np.random.default_rng(seed + 2)
        x = normal(shape, dtype, seed, -100.0 * ("offset" in self.extras), 40.0 if "wide" in self.extras else DEVIATION)
        lengths = random.integers(shape[-1] // 2 + 1, shape[-1] + 1, (shape[0], *(1,) * (len(shape) - 1)))
        if "filled" in self.extras:
            x = np.where(np.arange(shape[-1]) < lengths, x, np.array(max(-1e9, float(dtypes.limits(dtype).min)), dtype))
        makers: dict[str, Callable[[], dict[str, Array]]] = {
            "padding": lambda: {"mask": np.arange(shape[-1]) < lengths},
            "lengths": lambda: {"lengths": lengths},
            "bias": lambda: {"bias": normal((1, *shape[1:]), dtype, seed + 3, deviation=1.0)},
            "sinks": lambda: {"sinks": normal(shape[1:2], dtype, seed + 4)},
        }
        extra = {name: array for kind in self.extras if kind in makers for name, array in makers[kind]().items()}
        workload = Workload(self.options, {"x": x, **extra})
        return workload.as_backward(seed) if self.backward else workload


_LOG, _CHANNELS, _LOG_CHANNELS = Options(op="log-softmax"), Options(axis=1), Options(op="log-softmax", axis=1)
_SCALED, _CAUSAL = Options(scale=ATTENTION_SCALE), Options(scale=ATTENTION_SCALE, causal=True)
GRID = (
    Benchmark("classifier", (256, 1000)),
    Benchmark("attention", (1, 12, 197, 197)),
    Benchmark("attention-big", (8, 12, 512, 512)),
    Benchmark("vocabulary", (256, 128256)),
    Benchmark("one-row", (1, 262144)),
    Benchmark("router", (65536, 8)),
    Benchmark("ten-classes", (60000, 10)),
    Benchmark("channels", (4, 21, 256, 256), _CHANNELS),
    Benchmark("box-bins", (1, 16, 4, 8400), _CHANNELS),
    Benchmark("first-axis", (4096, 1024), Options(axis=0)),
    Benchmark("log-vocabulary", (128, 50257), _LOG),
    Benchmark("log-channels", (4, 21, 256, 256), _LOG_CHANNELS),
    Benchmark("attention-bf16", (4, 12, 512, 512), dtype="bf16"),
    Benchmark("attention-f16", (4, 12, 512, 512), dtype="f16"),
    Benchmark("log-vocabulary-bf16", (128, 50257), _LOG, "bf16"),
    Benchmark("classifier-f64", (1024, 1000), dtype="f64"),
    Benchmark("padded", (8, 12, 384, 384), _SCALED, extras=("padding",)),
    Benchmark("causal", (1, 12, 1024, 1024), _CAUSAL),
    Benchmark("causal-bf16", (1, 12, 1024, 1024), _CAUSAL, "bf16"),
    Benchmark("back-attention", (4, 12, 512, 512), backward=True),
    Benchmark("back-channels", (4, 21, 256, 256), _CHANNELS, backward=True),
    Benchmark("back-attention-bf16", (4, 12, 512, 512), dtype="bf16", backward=True),
    Benchmark("back-log-vocabulary", (128, 50257), _LOG, backward=True),
    Benchmark("back-log-ten", (60000, 10), _LOG, backward=True),
)

# Each case moves at least 256 MB, so that a GPU's cache and launch time count for little.
GPU_SUITES = {
    "bandwidth": tuple(
        Benchmark(f"rows-{length}-{dtype}", ((1 << 26) // length, length), dtype=dtype)
        for dtype in ("f32", "bf16")
        for length in (1024, 4096, 16384, 32768)
    ),
    "patterns": (
        Benchmark("masked", (4, 16, 1024, 1024), _SCALED, extras=("padding",)),
        Benchmark("masked-bf16", (4, 16, 1024, 1024), _SCALED, "bf16", extras=("padding",)),
        Benchmark("causal", (4, 16, 1024, 1024), _CAUSAL),
        Benchmark("causal-bf16", (1, 16, 2048, 2048), _CAUSAL, "bf16"),
        Benchmark("short-8", (1 << 22, 8)),
        Benchmark("short-10", (1 << 22, 10)),
        Benchmark("long-vocabulary", (512, 128256)),
        Benchmark("long-few", (8, 1 << 22)),
        Benchmark("inner-channels", (32, 21, 256, 256), _CHANNELS),
        Benchmark("inner-first-axis", (8192, 4096), Options(axis=0)),
    ),
}

# What attention cases may have besides a scale: options, and generated tensors.
_ATTENTION_FEATURES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "mask": ({}, ("padding",)),
    "lengths": ({}, ("lengths",)),
    "causal": ({"causal": True}, ()),
    "window": ({"causal": True, "window": 97}, ()),
    "bias": ({}, ("bias",)),
    "softcap": ({"softcap": 30.0}, ()),
    "sinks": ({}, ("sinks",)),
    "temperature": ({"temperature": 0.7}, ()),
}
_FAMILIES = ("rows", "classes", "axis", "attention")


def random_cases(count: int, seed: int) -> list[Benchmark]:
    """Families and attention's features take turns. Sizes are log-uniform, from 50 thousand to 30 million entries."""
    random = np.random.default_rng(seed)
    return [_random_case(random, number) for number in range(count)]


def _random_case(random: np.random.Generator, number: int) -> Benchmark:
    def between(low: float, high: float) -> int:
        return max(1, round(math.exp(random.uniform(math.log(low), math.log(high)))))

    family, entries = _FAMILIES[number % len(_FAMILIES)], between(5e4, 3e7)
    options = Options(op="log-softmax" if random.random() < 0.3 else "softmax")
    extras = tuple(kind for kind in [str(random.choice(["", "", "offset", "wide", "filled"]))] if kind)
    shape: Shape
    if family == "attention":
        family, (settings, tensors) = list(_ATTENTION_FEATURES.items())[
            number // len(_FAMILIES) % len(_ATTENTION_FEATURES)
        ]
        keys, heads = between(20, 1500) | 1, between(2, 16)
        shape, extras = (max(1, entries // (heads * keys * keys)), heads, keys, keys), tensors
        options = replace(options, scale=ATTENTION_SCALE, **settings)
    elif family == "axis":
        length, inner = between(2, 3000), between(2, 5000)
        shape, options = (max(1, entries // (length * inner)), length, inner), replace(options, axis=1)
        extras = tuple(kind for kind in extras if kind != "filled")
    else:
        length = between(3, 3000) | 1 if family == "rows" else between(2, 1e7)
        shape = (max(1, entries // length), length)
    backward = bool(random.random() < 0.25)
    options = replace(options, from_logits=backward and (options.softcap is not None or bool(random.random() < 0.3)))
    dtype = str(random.choice(["f32"] * 5 + ["f16", "bf16", "f64"]))
    return Benchmark(
        "-".join([str(number), family, *(kind for kind in extras if kind in ("offset", "wide", "filled"))]),
        shape,
        options,
        dtype,
        backward,
        extras,
    )
