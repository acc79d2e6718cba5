"""Planted faults: each is the mistake itself, made inside a small kernel, and not a replay of it."""

import ml_dtypes
import numpy as np

from support import faults_porting
from support.faults_kernel import Backward, Forward, Kernel, OnLogits

HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


class WrongAxis(Kernel):
    id = "wrong-axis"

    def prepare(self):
        self.require(not {"lengths", "sinks"} & self.keywords.keys())
        self.axes = (self.pick(axis for axis in range(len(self.shape)) if (axis,) != self.axes),)


class FlattenedAxes(Kernel):
    id, wants = "flattened-axes", ("inner axis",)

    def prepare(self):
        self.require(not {"lengths", "sinks"} & self.keywords.keys() and self.length > 1)
        self.axes = tuple(range(self.axes[0], len(self.shape)))


class EmptyRows(OnLogits):
    id, wants = "empty-rows", ("empty rows",)

    def prepare(self):
        self.require("sinks" not in self.keywords)
        self.fill = self.pick([-np.inf, -np.inf, -1e9, -10000.0])

    def filled(self, z):
        empty = ~self.kept().any(self.axes, keepdims=True)
        return np.where(empty, z + self.work(self.fill), super().filled(z))

    def empty(self, logarithm):
        return np.nan

    def backward(self):
        empty = ~self.kept().any(self.axes, keepdims=True)
        unmasked = self.gradient(self.probabilities(), self.load(self.case.dy), True) * self.slope()
        return np.where(empty, unmasked, super().backward())


class NoMaxShift(OnLogits):
    id, wants = "no-max-shift", ("extreme rows",)

    def peak(self, z):
        return self.work(0)


class NoMaxShiftInHalf(Forward):
    id, wants = "no-max-shift", ("rows above 11",)

    def prepare(self):
        self.require(self.out_dtype == np.float16 and not self.logarithm and "sinks" not in self.keywords)

    def normalised(self, z, logarithm):
        terms = np.exp(z)
        terms = np.where(np.isinf(terms.astype(np.float16)), np.inf, terms)
        total = self.add_up(terms)
        total = np.where(np.isinf(total.astype(np.float16)), np.inf, total)
        return np.where(np.isneginf(z).all(self.axes, keepdims=True), 0, terms / total)


class MaxSeededZero(OnLogits):
    id, wants = "max-seeded-zero", ("negative rows",)

    def prepare(self):
        self.seed = self.pick([0, 0, -self.rng.integers(1, 100)])

    def peak(self, z):
        return np.maximum(super().peak(z), self.work(self.seed))


class MaskInverted(OnLogits):
    id, wants = "mask-inverted", ("mask",)

    def mask(self):
        self.require("mask" in self.keywords)
        return ~self.keywords["mask"]


class MaskIgnored(OnLogits):
    id, wants = "mask-ignored", ("mask",)

    def mask(self):
        return True


class MaskAdded(MaskIgnored):
    id = "mask-added"

    def logits(self):
        self.require("mask" in self.keywords)
        return super().logits() + self.keywords["mask"]


class MaskBroadcast(OnLogits):
    id, wants = "mask-broadcast", ("misplaceable mask",)

    def prepare(self):
        self.require("mask" in self.keywords)
        mask, rank = self.keywords["mask"], len(self.shape)
        mask = mask.reshape((1,) * (rank - mask.ndim) + mask.shape)
        swaps = [np.swapaxes(mask, first, second) for first in range(rank) for second in range(first)]
        fits = [
            one for one in swaps if all(size in (1, full) for size, full in zip(one.shape, self.shape, strict=True))
        ]
        self.keywords["mask"] = self.pick(one for one in fits if (one != mask).any())


class MaskAfterSoftmax(Forward):
    id, wants = "mask-after-softmax", ("mask",)

    def forward(self):
        return np.where(self.kept(), self.normalised(self.logits(), self.logarithm), self.empty(self.logarithm))


class WeakFill(Forward):
    id, wants = "weak-fill", ("mask",)

    def prepare(self):
        self.added, self.weak = self.pick([True, False]), -self.log_uniform(3, 30)

    def filled(self, z):
        kept = self.kept()
        return np.where(
            kept | ~kept.any(self.axes, keepdims=True), super().filled(z), z * self.added + self.work(self.weak)
        )


class CausalAlignment(OnLogits):
    id, wants = "causal-alignment", ("causal",)

    def prepare(self):
        self.require(self.keywords.get("causal"))
        right = super().diagonal()
        self.planted |= {"diagonal": self.pick({0, self.shape[-1] - self.shape[-2], right + self.offset()} - {right})}

    def diagonal(self):
        return self.planted["diagonal"]


class WindowSize(OnLogits):
    id, wants = "window-size", ("causal", "window")

    def prepare(self):
        self.require(self.keywords.get("window", 0) > 1)
        self.keywords["window"] += self.offset()
        self.require(self.keywords["window"] > 0)
        self.planted |= {"window": self.keywords["window"]}


class PaddingInSum(OnLogits):
    id = "padding-in-sum"

    def prepare(self):
        self.planted |= {"lanes": -self.length % self.width()}
        self.require(self.planted["lanes"])

    def total(self, terms, peak):
        return super().total(terms, peak) + self.planted["lanes"] * np.exp(-peak)


class TailLeftOut(Kernel):
    id = "tail-dropped"

    def prepare(self):
        self.planted |= {"entries": self.length % self.width()}
        self.require(0 < self.planted["entries"] < self.length)
        self.body = self.positions() < self.length - self.planted["entries"]

    def add_up(self, terms):
        return super().add_up(terms * self.body)


class TailUnwritten(TailLeftOut):
    def prepare(self):
        TailLeftOut.prepare(self)
        self.stale = self.pick([0, np.nan])

    def add_up(self, terms):
        return super(TailLeftOut, self).add_up(terms)

    def finish(self, result):
        return np.where(self.body, super().finish(result), self.stale)


class TailSkipped(TailLeftOut):
    def finish(self, result):
        return np.where(self.body, super().finish(result), 0)


class PermutedLayout(Kernel):
    id = "permuted-layout"

    def prepare(self):
        self.order = self.rng.permutation(len(self.shape))

    def finish(self, result):
        return super().finish(result).transpose(self.order).reshape(self.shape)


class StorageOrder(Forward):
    """The input lay in Fortran order, and was read as if in C order."""

    id = "permuted-layout"

    def prepare(self):
        self.case = self.case._replace(x=self.case.x.T.reshape(self.shape))


class LogOfSoftmax(Forward):
    id, wants = "log-of-softmax", ("wide rows",)

    def forward(self):
        self.require(self.logarithm)
        return np.log(self.load(self.normalised(self.filled(self.logits()), False).astype(self.out_dtype)))


class ClippedLogits(Forward):
    id, wants = "clipped-logits", ("wide rows",)

    def prepare(self):
        self.floor = self.work(-self.rng.uniform(10, 80))

    def shifted(self, z, peak):
        return np.where(self.kept(), np.maximum(super().shifted(z, peak), self.floor), -np.inf)


class UnwrittenRows(Kernel):
    id = "unwritten-rows"

    def prepare(self):
        count = self.case.x.size // self.length
        self.require(count > 2 and self.length > 3)
        self.first = int(self.rng.integers(1, count - 1))
        self.junk = self.pick([0, 0, np.nan, self.rng.normal(0, 100, self.case.x.size)])

    def finish(self, result):
        last = tuple(range(-len(self.axes), 0))
        rows = np.moveaxis(super().finish(result), self.axes, last).copy()
        flat = rows.reshape(-1, self.length)
        flat[self.first :] = np.resize(self.junk, flat[self.first :].shape)
        return np.moveaxis(rows, last, self.axes)


class NarrowAccumulator(Forward):
    id, wants = "narrow-accumulator", ("long rows",)

    def prepare(self):
        self.narrow, self.lanes = HALVES[self.pick(HALVES)], self.pick([1, 1, self.width()])

    def add_up(self, terms):
        self.require(len(self.axes) == 1)
        narrow, lanes = self.narrow, self.lanes
        terms = np.moveaxis(terms, self.axes[0], 0).astype(narrow)
        sums = np.stack([np.cumsum(terms[lane::lanes], 0, narrow)[-1] for lane in range(min(lanes, len(terms)))])
        return np.expand_dims(self.load(np.cumsum(sums, 0, narrow)[-1]), self.axes)


class RoundedInput(Kernel):
    id = "low-precision"

    def prepare(self):
        narrow = HALVES[self.pick(HALVES)]
        dy = None if self.forward_only else self.load(self.case.dy.astype(narrow))
        self.case = self.case._replace(x=self.load(self.case.x.astype(narrow)), dy=dy)


class RoundedOutput(Kernel):
    id = "low-precision"

    def prepare(self):
        self.half = HALVES[self.pick(HALVES)]

    def finish(self, result):
        return super().finish(result).astype(self.half).astype(self.work)


class ShiftedInHalf(OnLogits):
    id = "low-precision"

    prepare = RoundedOutput.prepare

    def shifted(self, z, peak):
        return self.load(super().shifted(z, peak).astype(self.half))


class AppliedTwice(Forward):
    id = "applied-twice"

    def prepare(self):
        self.require(not self.logarithm and "sinks" not in self.keywords)
        self.between = self.pick([self.filled, np.asarray])

    def forward(self):
        return self.normalised(self.between(super().forward()), False)


class NotApplied(Forward):
    id = "not-applied"

    def prepare(self):
        self.stage = self.pick(range(3))

    def forward(self):
        return [self.load(self.case.x), self.logits(), self.filled(self.logits())][self.stage]


class WrongOp(Forward):
    id = "wrong-op"

    def prepare(self):
        self.logarithm = not self.logarithm


class WrongScale(Kernel):
    id = "wrong-scale"

    def prepare(self):
        scale = self.keywords.get("scale", 1.0)
        self.keywords["scale"] = scale * self.log_uniform(0.1, 10)


class Softcap(OnLogits):
    id = "softcap"

    def prepare(self):
        self.require("softcap" not in self.keywords)
        self.keywords["softcap"] = self.log_uniform(3, 100)


class Sink(OnLogits):
    id = "sink"

    def prepare(self):
        self.require("sinks" not in self.keywords)
        per_head = len(self.shape) == 4 and 1 not in self.axes
        self.keywords["sinks"] = self.rng.normal(2, 1, self.shape[1] if per_head else ())


class Quantised(Forward):
    id = "quantised"

    def prepare(self):
        self.require(not self.logarithm and self.length > 2)
        self.levels, self.rounding = self.pick([256, int(self.log_uniform(50, 5000))]), self.pick([np.round, np.floor])
        self.wraps = self.levels == 256 and self.pick([True, False])

    def finish(self, result):
        steps = self.rounding(super().finish(result) * self.levels)
        return (steps % 256 if self.wraps else steps) / self.levels


class GradPassedThrough(Backward):
    id = "grad-passed-through"

    def gradient(self, y, dy, kept):
        return dy


class GradDiagonalOnly(Backward):
    id = "grad-diagonal-only"

    def gradient(self, y, dy, kept):
        return (1 - y) * dy * (1 if self.logarithm else y)


class GradIncludesDropped(Backward):
    id, wants = "grad-includes-dropped", ("mask",)

    def gradient(self, y, dy, kept):
        return super().gradient(y, dy, True)


class GradOfOtherOp(Backward):
    id = "grad-wrong-formula"

    def gradient(self, y, dy, kept):
        return y * (dy - self.add_up(y * dy * kept)) if self.logarithm else dy - y * self.add_up(dy * kept)


class GradOfLibnd4j(Backward):
    id = "grad-wrong-formula"

    def gradient(self, y, dy, kept):
        self.require(self.logarithm)
        return dy - self.add_up(y * dy * kept)


_DEFINED = [*globals().values(), *vars(faults_porting).values()]
FAULTS = [kind for kind in _DEFINED if isinstance(kind, type) and issubclass(kind, Kernel) and kind.id]
