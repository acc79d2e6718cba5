"""More planted faults: slips in a port's options, and in kernels that take a row in blocks."""

import numpy as np

from support.faults_kernel import Forward, Kernel, OnLogits


class UnstatedCausal(Forward):
    id = "unstated-mask"

    def prepare(self):
        self.require("causal" not in self.keywords and self.axes == (len(self.shape) - 1,) != (0,))
        self.keywords["causal"] = self.pick(["top-left", "bottom-right"])


class UnstatedPadding(Forward):
    id = "unstated-mask"

    def prepare(self):
        self.require(self.length > 4)
        self.keywords["mask"] = self.mask() & (self.positions() >= self.rng.integers(1, self.length - 2))


class MaskMultiplied(Forward):
    id, wants = "weak-fill", ("mask",)

    def filled(self, z):
        return z * self.kept()


class WrongBias(OnLogits):
    id, wants = "wrong-bias", ("bias", "scale")

    def prepare(self):
        self.require("bias" in self.keywords)
        self.keywords["bias"] = self.keywords["bias"] * self.pick([0, self.rng.uniform(-2, 2)])


class InBlocks(Forward):
    def prepare(self):
        self.planted |= {"block": self.pick(range(3, min(self.length, 300)))}
        numbers = self.positions() // self.planted["block"]
        self.blocks = [numbers == number for number in range(numbers.max() + 1)]
        self.require(len(self.blocks) < 100 and "sinks" not in self.keywords)


class SplitRows(InBlocks):
    id = "split-rows"

    def forward(self):
        z = self.filled(self.logits())
        parts = [self.normalised(np.where(block, z, -np.inf), self.logarithm) for block in self.blocks]
        return np.select(np.broadcast_arrays(*self.blocks, z)[:-1], parts)


class StaleSum(InBlocks):
    id = "stale-sum"

    def total(self, terms, peak):
        z, running, total = self.filled(self.logits()), np.finfo(self.work).min, 0
        for block in self.blocks:
            part = np.where(block, z, -np.inf)
            running = np.maximum(running, part.max(self.axes, keepdims=True))
            total = total + self.add_up(np.exp(part - running))
        return total


class EpsilonAdded(Forward):
    id = "epsilon-added"

    def prepare(self):
        self.epsilon = self.log_uniform(1e-9 if self.logarithm else 1e-5, 1e-1)

    def forward(self):
        if not self.logarithm:
            return super().forward()
        return np.log(np.exp(super().forward().astype(np.float64)) + self.epsilon)

    def total(self, terms, peak):
        return super().total(terms, peak) + (0 if self.logarithm else self.epsilon)


class Dropout(Forward):
    id = "dropout"

    def prepare(self):
        self.require(not self.logarithm and self.case.x.size > 30)
        rate = self.rng.uniform(0.03, 0.6)
        self.dropout = self.load((self.rng.random(self.shape) > rate) / (1 - rate))

    def finish(self, result):
        return super().finish(result) * self.dropout


class InexactExp(Forward):
    id = "inexact-exp"

    def prepare(self):
        """A polynomial through random points of 2 ** f."""
        self.require(not self.logarithm and "sinks" not in self.keywords)
        degree, self.phase = self.pick([1, 2, 3]), self.pick([0, 0.5])
        points = (np.arange(degree + 1) + self.rng.uniform(0.1, 0.9, degree + 1)) / (degree + 1) - self.phase
        self.polynomial = np.polyfit(points, 2**points, degree)

    def exp(self, shifted):
        power = np.maximum(shifted.astype(np.float64), -1e4) / np.log(2)
        whole = np.floor(power + self.phase)
        return self.load(np.polyval(self.polynomial, power - whole) * np.exp2(whole))


class MaximumSkipsTail(Forward):
    id, wants = "tail-dropped", ("a high last entry",)

    def prepare(self):
        self.searched = self.positions() < self.length - self.length % self.width()
        self.require(self.searched.any())

    def peak(self, z):
        return super().peak(np.where(self.searched, z, -np.inf))


class MaximumOfDropped(Forward):
    id, wants = "wrong-maximum", ("mask", "high dropped entries")

    def peak(self, z):
        return super().peak(self.logits())


class MaskedBlock(Forward):
    id, wants = "masked-block", ("left padding",)

    def prepare(self):
        self.leading = self.positions() < self.pick(range(2, self.length // 2))

    def total(self, terms, peak):
        spoilt = ~(self.kept() & self.leading).any(self.axes, keepdims=True)
        return np.where(spoilt, np.nan, super().total(terms, peak))


class NanSwallowed(Forward):
    id, wants = "nan-swallowed", ("NaN",)

    def logits(self):
        return np.fmax(super().logits(), -np.inf)


class RoundedNormaliser(Forward):
    id, wants = "rounded-normaliser", ("huge rows",)

    def normalised(self, z, logarithm):
        peak = np.nan_to_num(self.peak(z), neginf=0.0)
        log_y = z - (peak + np.log(self.total(self.exp(z - peak), peak)))
        result = log_y if logarithm else np.exp(log_y)
        return np.where(np.isneginf(z).all(self.axes, keepdims=True), self.empty(logarithm), result)


class MaskedBeforeCap(Forward):
    id, wants = "step-order", ("mask", "softcap")

    def filled(self, z):
        self.require("softcap" in self.keywords)
        lowest = (self.load(self.keywords.get("bias", 0)) - self.keywords["softcap"]) / self.keywords.get(
            "temperature", 1
        )
        return np.where(self.kept(), z, lowest)


class TemperatureLast(Forward):
    id, wants = "step-order", ("temperature",)

    def prepare(self):
        self.require("temperature" in self.keywords)
        self.late = self.keywords.pop("temperature")

    def finish(self, result):
        return super().finish(result / self.work(self.late))


class HeadLeftOut(Kernel):
    id = "partial-sum"

    def prepare(self):
        self.summed = self.positions() >= self.pick(range(1, self.length // 2))

    def add_up(self, terms):
        return super().add_up(terms * self.summed)


class ScaledResult(Forward):
    id = "scaled-result"

    def prepare(self):
        self.gain = self.work(self.log_uniform(0.5, 2))

    def total(self, terms, peak):
        return super().total(terms, peak) / self.gain


class WrongStride(Kernel):
    """The rows lie in a wider buffer, which is read as if it were dense."""

    id = "wrong-stride"

    def prepare(self):
        self.require(self.axes == (len(self.shape) - 1,) and self.case.x.size > 3 * self.length > 12)
        name = "x" if self.forward_only else "dy"
        rows = getattr(self.case, name).reshape(-1, self.length)
        gap = self.rng.normal(size=(len(rows), self.rng.integers(1, 40))).astype(rows.dtype)
        self.case = self.case._replace(**{name: np.hstack([rows, gap]).ravel()[: rows.size].reshape(self.shape)})
