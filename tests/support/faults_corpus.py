"""Seeded problems for planted faults: random shapes, dtypes and options, and a real model's tensors."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

import softmaxkit as sk
from support.cases import Case, pick
from support.faults_kernel import Kernel, NotApplicable

SAMPLES = Path(__file__).parents[2] / "samples"
DTYPES = [np.float32, np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
LENGTHS = [2, 3, 5, 7, 10, 12, 17, 21, 31, 32, 33, 50, 64, 77, 100, 129, 197, 500, 1000]
MOST_ENTRIES = 40_000
REAL_SHARE = 0.25
ATTEMPTS = 300


@functools.cache
def real_tensors():
    return load_file(SAMPLES / "attention.safetensors"), np.load(SAMPLES / "mask.npy"), np.load(SAMPLES / "logits.npy")


def _real(rng):
    attention, mask, logits = real_tensors()
    if rng.random() < 0.25:
        return logits, rng.normal(size=logits.shape), (1,), {}
    layer, keywords = pick(rng, ["layer0", "layer5"]), {"scale": 0.125, "causal": True}
    keywords["mask"] = mask.astype(bool)[:, None, None, :]
    return attention[f"{layer}.scores"], attention[f"{layer}.grad"] * 1024, (3,), keywords


def _shape(rng, wants):
    while True:
        shape = [pick(rng, LENGTHS if rng.random() < 0.6 else [1, 2, 3, 4]) for _ in range(rng.integers(2, 5))]
        axis = len(shape) - 1 if rng.random() < 0.6 else int(rng.integers(len(shape)))
        if "inner axis" in wants:
            axis = int(rng.integers(len(shape) - 1))
        if "long rows" in wants:
            shape[axis] = pick(rng, [500, 1000, 4096, 9001])
        if "misplaceable mask" in wants:
            shape[int(rng.integers(len(shape)))] = shape[axis]
        if shape[axis] > 1 and math.prod(shape) <= MOST_ENTRIES:
            return tuple(shape), axis


def _random(rng, wants):
    shape, axis = _shape(rng, wants)
    rows = shape[:axis] + shape[axis + 1 :]
    mask_shape = [length if other == axis or rng.random() < 0.5 else 1 for other, length in enumerate(shape)]
    choices = {
        "mask": lambda: rng.random(mask_shape) < 0.7,
        "lengths": lambda: rng.integers(1, shape[axis] + 1, rows),
        "causal": lambda: pick(rng, ["top-left", "bottom-right"]),
        "bias": lambda: rng.normal(0, 1, shape[-1:]).astype(np.float32),
        "sinks": lambda: rng.normal(1, 1, rows).astype(np.float32),
        "scale": lambda: pick(rng, [0.125, 0.3, 1.7]),
        "temperature": lambda: pick(rng, [0.7, 2.0]),
        "softcap": lambda: pick(rng, [20.0, 50.0]),
    }
    needed = {"mask" if want in ("empty rows", "misplaceable mask") else want for want in wants}
    keywords = {name: make() for name, make in choices.items() if name in needed or rng.random() < 0.12}
    return rng.normal(0, pick(rng, [1, 2, 4]), shape), rng.normal(size=shape), (axis,), keywords


def _provoking(rng, x, axes, keywords, wants):
    """The logits, with some rows moved to where the fault shows."""
    rows = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    some = rng.random(rows) < 0.4
    offsets = {
        "extreme rows": [95, 200, 800],
        "rows above 11": [12, 20],
        "negative rows": [-120, -300, -900],
        "huge rows": [5e4, 1e5, 1e6],  # Below, a rounded logsumexp is an accepted variant.
    }
    for want in sorted(offsets.keys() & set(wants)):
        x = x + some * pick(rng, offsets[want]) / keywords.get("scale", 1) * keywords.get("temperature", 1)
    if "empty rows" in wants and "mask" in keywords:
        keywords["mask"] = keywords["mask"] & ~some
    position = np.arange(x.shape[axes[0]]).reshape([-1 if axis in axes else 1 for axis in range(x.ndim)])
    if "a high last entry" in wants:
        x = x + some * (position == position.max()) * 150 / keywords.get("scale", 1) * keywords.get("temperature", 1)
    if "high dropped entries" in wants and "mask" in keywords:
        x = x + some * ~keywords["mask"] * 150 / keywords.get("scale", 1) * keywords.get("temperature", 1)
    if "left padding" in wants:
        keywords["mask"] = position >= rng.integers(0, position.size, rows)
    if "NaN" in wants:
        x = np.where(some & (position == rng.integers(position.size, size=rows)), np.nan, x)
    if "window" in wants and keywords.get("causal"):
        keywords["window"] = int(rng.integers(2, max(3, x.shape[-1] // 2)))
    return x * pick(rng, [10, 30]) if "wide rows" in wants else x


def random_problem(rng, wants=()):
    x, dy, axes, keywords = _real(rng) if rng.random() < REAL_SHARE else _random(rng, wants)
    dtype = pick(rng, DTYPES)
    with np.errstate(over="ignore"):
        x = _provoking(rng, x, axes, keywords, wants).astype(dtype)
    case = Case(pick(rng, ["softmax", "softmax", "log-softmax"]), x, None, axes, keywords)
    if rng.random() < 0.7:
        return case
    if "softcap" in keywords or rng.random() < 0.5:
        return case._replace(dy=dy.astype(dtype), keywords=keywords | {"from_logits": True})
    return case._replace(x=Kernel(case, rng).run(), dy=dy.astype(dtype))


def check(case, observed, **more):
    keywords = {"axis": case.axes, "op": case.op, "grad": case.dy, **case.keywords, **more}
    return sk.check(case.x, observed, **keywords)


class Example(NamedTuple):
    kernel: Kernel
    case: Case
    observed: np.ndarray
    verdict: sk.Verdict


def planted_example(faults, seed, rounded=False):
    """A problem whose result each of the faults changes, whether or not `check` notices. None if they never do.

    `rounded` results are rounded to bf16 and saved as f32.
    """
    rng = np.random.default_rng([seed, *"".join(fault.__name__ for fault in faults).encode()])
    for _ in range(ATTEMPTS // len(faults) ** 3):
        case = random_problem(rng, sum((fault.wants for fault in faults), ()))
        if rounded and case.x.dtype != np.float32:
            continue
        seeds = dict(zip(faults, rng.integers(1 << 30, size=len(faults)), strict=True))
        try:
            kernel, observed = _run(case, seeds, rounded)
            fewer = [
                _run(case, {one: own for one, own in seeds.items() if one != fault}, rounded)[1] for fault in faults
            ]
        except NotApplicable:
            continue
        # Of two faults, each must show beyond rounding. One alone need only change a value.
        if not any(sk.diff(other, observed) if len(faults) > 1 else _is_same(other, observed) for other in fewer):
            return Example(kernel, case, observed, check(case, observed))
    return None


def _is_same(first, second):
    """But for the last bit, which any change of arithmetic may move."""
    with np.errstate(all="ignore"):
        return np.allclose(first.astype(float), second.astype(float), 2 * ml_dtypes.finfo(first.dtype).eps, 0, True)


def _run(case, seeds, rounded):
    """The kernel that makes all these mistakes, each with its own random parameters, and its result."""

    def prepare(self):
        for fault, seed in seeds.items():
            self.rng = np.random.default_rng(seed)
            fault.prepare(self)

    try:
        kernel = type("Faulty", tuple(seeds) or (Kernel,), {"prepare": prepare})(case, None)
    except TypeError:  # one fault is a kind of the other
        raise NotApplicable from None
    observed = kernel.run()
    return kernel, observed.astype(ml_dtypes.bfloat16).astype(np.float32) if rounded else observed


class Corruption(Kernel):
    """Damage with no cause in softmax: stray entries, noise, flipped bits, or another tensor altogether."""

    def finish(self, result):
        rng, size = self.rng, result.size
        stray = np.zeros(size, bool)
        stray[rng.integers(size, size=self.pick([1, 3, size // 100 + 1, size // 5 + 1]))] = True
        stray, noise = stray.reshape(self.shape), rng.normal(size=self.shape)
        self.require(size >= 32)
        self.way = self.pick(["replaced", "zeroed", "nan", "flipped", "noise", "added", "unrelated", "shuffled"])
        return {
            "replaced": lambda: np.where(stray, rng.random(self.shape), result),
            "zeroed": lambda: np.where(stray, 0, result),
            "nan": lambda: np.where(stray, np.nan, result),
            "flipped": lambda: np.where(stray, result * self.pick([-1, 2, 0.5, 256]), result),
            "noise": lambda: result * (1 + self.pick([0.05, 0.2]) * noise),
            "added": lambda: result + self.pick([0.003, 0.05]) * noise,
            "unrelated": lambda: self.normalised(self.load(3 * noise), self.logarithm),
            "shuffled": lambda: rng.permutation(result.ravel()).reshape(self.shape),
        }[self.way]()
