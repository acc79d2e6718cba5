"""A right softmax kernel in small steps, for planted faults to override. It shares no code with the library."""

import math

import numpy as np


class NotApplicable(Exception):
    """The fault can't occur in this problem."""


class Kernel:
    """Computes in f32 (f64 for f64 data) on whole tensors, as an engine would."""

    id = None
    wants = ()  # what a problem needs for the fault to show; see `faults_corpus`

    def __init__(self, case, rng):
        self.case, self.rng, self.keywords, self.axes = case, rng, dict(case.keywords), case.axes
        self.shape, self.logarithm = case.x.shape, case.op == "log-softmax"
        self.out_dtype = np.dtype(self.keywords.get("out_dtype", case.x.dtype))
        self.work = np.float64 if 8 in (case.x.dtype.itemsize, self.out_dtype.itemsize) else np.float32
        self.planted = {}  # the parameters that a diagnosis should fit

    def pick(self, choices):
        choices = list(choices)
        self.require(choices)
        return choices[self.rng.integers(len(choices))]

    def log_uniform(self, low, high):
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def width(self):
        """Of a vector or a tile: not only a power of two."""
        return int(self.rng.integers(3, 70))

    def offset(self):
        return self.pick([-1, 1]) * int(self.log_uniform(1, 8))

    def require(self, condition):
        if not condition:
            raise NotApplicable

    @property
    def length(self):
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def forward_only(self):
        return self.case.dy is None

    def load(self, array):
        return np.asarray(array).astype(self.work)

    def per_row(self, name):
        values = np.asarray(self.keywords[name])
        if name == "sinks" and len(self.shape) == 4 and values.shape == self.shape[1:2] and 1 not in self.case.axes:
            return values.reshape(1, -1, 1, 1)
        rows = [length for axis, length in enumerate(self.shape) if axis not in self.case.axes]
        return np.expand_dims(np.broadcast_to(values, rows), self.case.axes)

    def positions(self):
        lengths = [length if axis in self.axes else 1 for axis, length in enumerate(self.shape)]
        return np.arange(self.length).reshape(lengths)

    def mask(self):
        return self.keywords.get("mask", True)

    def diagonal(self):
        return self.shape[-1] - self.shape[-2] if self.keywords["causal"] == "bottom-right" else 0

    def kept(self):
        kept = np.ones(self.shape, bool) & self.mask()
        if "lengths" in self.keywords:
            kept = kept & (self.positions() < self.per_row("lengths"))
        if self.keywords.get("causal"):
            behind = np.arange(self.shape[-2])[:, None] + self.diagonal() - np.arange(self.shape[-1])
            kept = kept & (behind >= 0) & (behind < self.keywords.get("window", math.inf))
        return kept

    def scores(self):
        scores, cap = self.load(self.case.x) * self.work(self.keywords.get("scale", 1)), self.keywords.get("softcap")
        return np.tanh(scores / self.work(cap)) * self.work(cap) if cap else scores

    def logits(self):
        z = (self.scores() + self.load(self.keywords.get("bias", 0))) / self.work(self.keywords.get("temperature", 1))
        return np.where(np.isneginf(self.load(self.case.x)), -np.inf, z)

    def filled(self, z):
        return np.where(self.kept(), z, -np.inf)

    def sink(self):
        return self.load(self.per_row("sinks") if "sinks" in self.keywords else -np.inf)

    def peak(self, z):
        return np.maximum(z.max(self.axes, keepdims=True), self.sink())

    def shifted(self, z, peak):
        return z - peak

    def exp(self, shifted):
        return np.exp(shifted)

    def add_up(self, terms):
        return terms.sum(self.axes, keepdims=True, dtype=np.float64).astype(self.work)

    def total(self, terms, peak):
        return self.add_up(terms) + np.exp(self.sink() - peak)

    def normalised(self, z, logarithm):
        peak = self.peak(z)
        peak = np.where(np.isneginf(peak), 0, peak)
        shifted = self.shifted(z, peak)
        terms = self.exp(shifted)
        total = self.total(terms, peak)
        result = shifted - np.log(total) if logarithm else terms / total
        return np.where(np.isneginf(z).all(self.axes, keepdims=True), self.empty(logarithm), result)

    def empty(self, logarithm):
        return -np.inf if logarithm else 0

    def forward(self):
        return self.normalised(self.filled(self.logits()), self.logarithm)

    def probabilities(self):
        saved = self.forward() if self.keywords.get("from_logits") else self.load(self.case.x)
        return np.exp(saved) if self.logarithm else saved

    def gradient(self, y, dy, kept):
        if self.logarithm:
            return dy - y * self.add_up(dy * kept)
        return y * (dy - self.add_up(y * dy * kept))

    def slope(self):
        slope = self.work(self.keywords.get("scale", 1) / self.keywords.get("temperature", 1))
        if cap := self.keywords.get("softcap"):
            return slope / np.cosh(self.load(self.case.x) * self.work(self.keywords.get("scale", 1) / cap)) ** 2
        return slope

    def backward(self):
        y, kept = self.probabilities(), self.kept()
        live = kept & ((y * kept) != 0).any(self.axes, keepdims=True)
        return np.where(live, self.gradient(y, self.load(self.case.dy), kept) * self.slope(), 0)

    def prepare(self):
        """Draw the fault's parameters, or raise `NotApplicable`."""

    def finish(self, result):
        return result

    def run(self):
        self.prepare()
        with np.errstate(all="ignore"):
            result = self.finish(self.forward() if self.forward_only else self.backward())
            return np.ascontiguousarray(result).astype(self.out_dtype)


class OnLogits(Kernel):
    """A fault in the forward pass, which a backward pass from logits repeats."""

    def run(self):
        self.require(self.forward_only or self.keywords.get("from_logits"))
        return super().run()


class Forward(Kernel):
    def run(self):
        self.require(self.forward_only)
        return super().run()


class Backward(Kernel):
    def run(self):
        self.require(not self.forward_only)
        return super().run()
