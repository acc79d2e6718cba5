"""Seeded random calls over every option, dtype and memory layout."""

import math
from typing import NamedTuple

import numpy as np

from softmaxkit.api import FUNCTIONS
from softmaxkit.dtypes import BF16, F16, F32, F64

LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 10, 15, 16, 17, 21, 31, 32, 33, 41, 63, 64, 65, 100, 129, 197]


class Case(NamedTuple):
    op: str
    x: np.ndarray
    dy: np.ndarray | None
    axes: tuple[int, ...]
    keywords: dict

    def __repr__(self):
        shown = {name: _brief(value) for name, value in {"x": self.x, "dy": self.dy, **self.keywords}.items()}
        return f"Case({self.op}, axes={self.axes}, {shown})"

    def run(self, **more):
        tensors = (self.x,) if self.dy is None else (self.x, self.dy)
        return FUNCTIONS[self.op, self.dy is not None](*tensors, self.axes, **self.keywords | more)

    def with_arrays(self, change):
        keywords = {
            name: change(value) if isinstance(value, np.ndarray) else value for name, value in self.keywords.items()
        }
        return self._replace(x=change(self.x), dy=None if self.dy is None else change(self.dy), keywords=keywords)


def _brief(value):
    return f"{value.dtype}{value.shape} by {value.strides}" if isinstance(value, np.ndarray) else value


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_shape(rng, most_entries):
    while True:
        shape = tuple(pick(rng, LENGTHS if rng.random() < 0.6 else [1, 2, 3]) for _ in range(rng.integers(1, 5)))
        if math.prod(shape) <= most_entries:
            return shape


def relaid(rng, array):
    """The same values, stored in one of the ways that NumPy allows."""
    way = pick(rng, ["plain"] * 6 + ["fortran", "permuted", "strided", "reversed", "swapped", "unaligned"])
    if way in ("fortran", "permuted"):
        order = rng.permutation(array.ndim) if way == "permuted" else np.arange(array.ndim)[::-1]
        return array.transpose(order).copy().transpose(np.argsort(order))
    if way == "strided" and array.ndim:
        return np.repeat(array, 2, -1)[..., ::2]
    if way == "reversed" and array.ndim:
        axis = rng.integers(array.ndim)
        return np.flip(np.flip(array, axis).copy(), axis)
    if way == "swapped" and array.dtype != BF16:
        return array.astype(array.dtype.newbyteorder())
    if way == "unaligned":
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    return array


def broadcastable(rng, shape):
    return tuple(length if rng.random() < 0.6 else 1 for length in shape)


def random_options(rng, shape, axes, dtype):
    rows = tuple(length for axis, length in enumerate(shape) if axis not in axes)
    length = math.prod(shape[axis] for axis in axes)
    choices = {
        "mask": lambda: rng.random(broadcastable(rng, shape)) < 0.7,
        "lengths": lambda: rng.integers(0, length + 2, broadcastable(rng, rows)).astype(pick(rng, ["i8", "i4", "u2"])),
        "bias": lambda: rng.normal(0, 2, broadcastable(rng, shape)).astype(pick(rng, [dtype, F32])),
        "sinks": lambda: rng.normal(2, 3, broadcastable(rng, rows)).astype(pick(rng, [F32, F64])),
        "scale": lambda: pick(rng, [0.125, 0.3, 1.7, -0.5]),
        "temperature": lambda: pick(rng, [0.7, 2.0]),
        "softcap": lambda: pick(rng, [5.0, 50.0]),
        "empty_rows": lambda: pick(rng, ["nan", "uniform"]),
        "out_dtype": lambda: pick(rng, [F16, BF16, F32, F64]),
    }
    keywords = {name: make() for name, make in choices.items() if rng.random() < 0.22}
    if len(shape) > 1 and rng.random() < 0.3:
        keywords["causal"] = pick(rng, ["top-left", "bottom-right"])
        if rng.random() < 0.4:
            keywords["window"] = int(rng.integers(1, shape[-1] + 2))
    return keywords


def random_case(seed, shape=None, axes=None, most_entries=20_000, relay=True):
    rng = np.random.default_rng(seed)
    shape = shape or random_shape(rng, most_entries)
    if axes is None:
        count = 1 if rng.random() < 0.8 else rng.integers(1, len(shape) + 1)
        axes = (len(shape) - 1,) if rng.random() < 0.4 else tuple(sorted(map(int, rng.permutation(len(shape))[:count])))
    dtype = pick(rng, [F32, F32, F32, F16, BF16, F64])
    x = rng.normal(pick(rng, [0, 0, -100, 60]), 4, shape)
    if rng.random() < 0.2:
        x[rng.random(shape) < 0.3] = -np.inf
    case = Case(
        pick(rng, ["softmax", "log-softmax"]),
        x.astype(dtype),
        None,
        axes,
        random_options(rng, shape, axes, dtype),
    )
    if rng.random() < 0.4:
        case = _as_backward(rng, case)
    return case.with_arrays(lambda array: relaid(rng, array)) if relay else case


def _as_backward(rng, case):
    dy = rng.normal(size=case.x.shape).astype(case.x.dtype)
    if "softcap" in case.keywords or rng.random() < 0.4:
        return case._replace(dy=dy, keywords=case.keywords | {"from_logits": True})
    return case._replace(x=case.run(backend="reference", out_dtype=case.x.dtype, empty_rows="zero"), dy=dy)


def random_logsumexp(seed, *shape_and_axes, **more):
    """Every option of `random_case`, forward or backward."""
    case, rng = random_case(seed, *shape_and_axes, **more), np.random.default_rng([seed, 1])
    keywords = {name: value for name, value in case.keywords.items() if name != "from_logits"}
    keywords["keepdims"] = keepdims = bool(rng.random() < 0.5)
    rows = np.zeros(case.x.shape).sum(case.axes, keepdims=keepdims).shape
    dy = None if case.dy is None else relaid(rng, np.asarray(rng.normal(size=rows)).astype(case.dy.dtype))
    return Case("logsumexp", case.x, dy, case.axes, keywords)
