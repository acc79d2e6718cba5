"""More planted faults: slips in a port's options, and in kernels that take a row in blocks."""

import numpy as np

from support.faults_kernel import Forward, OnLogits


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
        self.keywords["bias"] = self.keywords["bias"] * self.pick([0, self.keywords.get("scale", 0)])


class InBlocks(Forward):
    def prepare(self):
        self.planted = {"block": self.pick(block for block in (16, 32, 64, 128) if block < self.length)}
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

    def forward(self):
        self.planted = {"epsilon": self.pick([1e-3, 1e-5, 1e-9])}
        if not self.logarithm:
            return super().forward()
        return np.log(np.exp(super().forward().astype(np.float64)) + self.planted["epsilon"])

    def total(self, terms, peak):
        return super().total(terms, peak) + (0 if self.logarithm else self.planted["epsilon"])


class Dropout(Forward):
    id = "dropout"

    def finish(self, result):
        self.require(not self.logarithm and result.size > 30)
        self.planted = {"rate": self.pick([0.1, 0.2, 0.5])}
        return result * (self.rng.random(self.shape) > self.planted["rate"]) / (1 - self.planted["rate"])
