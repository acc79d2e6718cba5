"""A kernel in the manner of FlashAttention, and faults to plant in it. It shares no code with the library."""

import ml_dtypes
import numpy as np

from support.cases import pick
from support.faults_kernel import NotApplicable

F32 = np.float32


class Flash:
    """Keys are taken in blocks, in f32. The weights are rounded to the values' type before they meet them."""

    id, wants = None, ()

    def __init__(self, q, k, v, keywords, rng):
        self.q, self.k, self.v, self.keywords, self.rng = q, k, v, dict(keywords), rng
        self.keywords.setdefault("scale", q.shape[3] ** -0.5)
        self.block, self.keys, self.dtype = int(pick(rng, [16, 32, 48, 64, 96, 128])), k.shape[2], q.dtype
        self.prepare()

    def prepare(self):
        """Draw the fault's parameters, or raise `NotApplicable`."""

    def require(self, condition):
        if not condition:
            raise NotApplicable

    def factor(self, low, high):
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def shared(self, tensor):
        return np.repeat(tensor, self.q.shape[1] // tensor.shape[1], 1).astype(F32)

    def diagonal(self):
        return self.keys - self.q.shape[2] if self.keywords["causal"] == "bottom-right" else 0

    def kept(self):
        kept = np.ones((self.q.shape[2], self.keys), bool) & self.keywords.get("mask", True)
        if "lengths" in self.keywords:
            kept = kept & (np.arange(self.keys) < self.keywords["lengths"])
        if self.keywords.get("causal"):
            behind = np.arange(self.q.shape[2])[:, None] + self.diagonal() - np.arange(self.keys)
            kept = kept & (behind >= 0) & (behind < self.keywords.get("window", np.inf))
        return kept

    def logits(self):
        z, cap = (
            self.q.astype(F32) @ self.shared(self.k).swapaxes(2, 3) * F32(self.keywords["scale"]),
            self.keywords.get("softcap"),
        )
        z = (np.tanh(z / F32(cap)) * F32(cap) if cap else z) + np.asarray(self.keywords.get("bias", 0), F32)
        return z / F32(self.keywords.get("temperature", 1))

    def masked(self):
        return np.where(self.kept(), self.logits(), F32(-np.inf))

    def values(self):
        return np.nan_to_num(self.shared(self.v), nan=0.0)

    def shift(self, peak):
        return np.where(peak == -np.inf, F32(0), peak)

    def rescaled(self, total, output, factor):
        return total * factor, output * factor

    def stored(self, output):
        return output

    def partial(self, z, v):
        """The maximum, the sum and the undivided output of some keys."""
        peak = np.full((*z.shape[:3], 1), -np.inf, F32)
        total, output = np.zeros_like(peak), np.zeros((*z.shape[:3], v.shape[3]), F32)
        for start in range(0, z.shape[3], self.block):
            part = z[..., start : start + self.block]
            risen = np.maximum(peak, part.max(3, keepdims=True))
            terms = np.exp(part - self.shift(risen))
            factor = np.where(peak == -np.inf, F32(1), np.exp(self.shift(peak) - self.shift(risen)))
            total, output = self.rescaled(total, output, factor)
            output = self.stored(output + terms.astype(self.dtype).astype(F32) @ v[:, :, start : start + self.block])
            peak, total = risen, total + terms.sum(3, keepdims=True)
        return self.shift(peak), total, output

    def whole(self, total, peak):
        sinks = self.keywords.get("sinks")
        return total if sinks is None else total + np.exp(np.reshape(sinks, (-1, 1, 1)).astype(F32) - peak)

    def attend(self):
        peak, total, output = self.partial(self.masked(), self.values())
        total = self.whole(total, peak)
        self.lse = (peak + np.log(total))[..., 0]
        return np.where(self.kept().any(-1, keepdims=True), output / total, self.empty())

    def empty(self):
        return 0

    def run(self):
        with np.errstate(all="ignore"):
            return self.attend().astype(self.dtype)


class WrongScale(Flash):
    id = "wrong-scale"

    def prepare(self):
        self.keywords["scale"] *= pick(self.rng, [self.factor(0.2, 5), self.factor(0.9, 1.1), np.log(2)])


class HeadsTiled(Flash):
    id, wants = "head-mapping", ("groups",)

    def shared(self, tensor):
        return np.tile(tensor, (1, self.q.shape[1] // tensor.shape[1], 1, 1)).astype(F32)


class HeadsShifted(Flash):
    id, wants = "head-mapping", ("groups",)

    def prepare(self):
        order = pick(self.rng, [np.zeros(self.k.shape[1], int), self.rng.permutation(self.k.shape[1])])
        self.k, self.v = self.k[:, order], self.v[:, order]


class InputsReshaped(Flash):
    id = "axis-order"

    def prepare(self):
        for name in pick(self.rng, ["q", "kv", "qkv", "v"]):
            tensor = getattr(self, name)
            setattr(self, name, tensor.swapaxes(1, 2).reshape(tensor.shape))


class OutputReshaped(Flash):
    id = "axis-order"

    def attend(self):
        output = super().attend()
        return output.swapaxes(1, 2).reshape(output.shape)


class StaleOutput(Flash):
    id = "stale-output"

    def rescaled(self, total, output, factor):
        return total * factor, output


class StaleSum(Flash):
    id = "stale-sum"

    def rescaled(self, total, output, factor):
        return total, output * factor


class MaskedBlock(Flash):
    id, wants = "masked-block", ("left padding",)

    def shift(self, peak):
        return peak


class NanInPadding(Flash):
    id, wants = "nan-in-padding", ("lengths", "NaN")

    def values(self):
        return self.shared(self.v)


class PaddingSide(Flash):
    id, wants = "padding-side", ("left padding",)

    def prepare(self):
        self.keywords["lengths"] = self.keywords.pop("mask").sum(3, keepdims=True)


class SplitMerge(Flash):
    id = "split-merge"

    def prepare(self):
        self.require("sinks" not in self.keywords)
        self.length = -(-self.keys // int(self.rng.integers(2, 9)))
        self.power = pick(self.rng, [np.log(2), 1 / np.log(2), 0.0])

    def attend(self):
        z, v = self.masked(), self.values()
        spans = [slice(start, start + self.length) for start in range(0, self.keys, self.length)]
        peaks, totals, outputs = map(
            np.stack, zip(*(self.partial(z[..., span], v[:, :, span]) for span in spans), strict=True)
        )
        logarithms = np.where(totals > 0, (peaks + np.log(totals)) * F32(self.power), -np.inf)
        weights = np.nan_to_num(np.exp(logarithms - logarithms.max(0)))
        return np.nan_to_num((weights * np.nan_to_num(outputs / totals)).sum(0) / weights.sum(0))


class NarrowOutput(Flash):
    id, wants = "narrow-accumulator", ("long",)

    def prepare(self):
        self.block = int(pick(self.rng, [16, 32, 64]))
        self.narrow = pick(self.rng, [np.float16, ml_dtypes.bfloat16]) if self.dtype == F32 else self.dtype

    def stored(self, output):
        return output.astype(self.narrow).astype(F32)


class NarrowInputs(Flash):
    id = "low-precision"

    def prepare(self):
        self.require(self.dtype == F32)
        narrow = pick(self.rng, [np.float16, ml_dtypes.bfloat16])
        self.q, self.k, self.v = (tensor.astype(narrow).astype(F32) for tensor in (self.q, self.k, self.v))


class CausalAlignment(Flash):
    id, wants = "causal-alignment", ("causal",)

    def prepare(self):
        right = Flash.diagonal(self)
        offset = pick(self.rng, [-1, 1]) * int(self.factor(1, 8))
        self.used = pick(self.rng, sorted({0, self.keys - self.q.shape[2], right + offset} - {right}))

    def diagonal(self):
        return self.used


class WindowSize(Flash):
    id, wants = "window-size", ("causal", "window")

    def prepare(self):
        self.keywords["window"] += pick(self.rng, [-1, 1]) * int(self.factor(1, 8))


class MaskIgnored(Flash):
    id, wants = "mask-ignored", ("lengths",)

    def prepare(self):
        del self.keywords["lengths"]


class WrongLength(Flash):
    id, wants = "wrong-length", ("lengths",)

    def prepare(self):
        self.keywords["lengths"] = self.keywords["lengths"] + pick(self.rng, [-1, 1])


class MaskAdded(Flash):
    id, wants = "mask-added", ("left padding",)

    def masked(self):
        mask = self.keywords.pop("mask")
        return np.where(self.kept(), self.logits() + mask, -np.inf).astype(F32)


class TailSkipped(Flash):
    id = "tail-dropped"

    def masked(self):
        self.require(0 < self.keys % self.block < self.keys)
        return super().masked()[..., : self.keys - self.keys % self.block]


class PaddingInSum(Flash):
    id = "padding-in-sum"

    def whole(self, total, peak):
        return super().whole(total, peak) + F32(-self.keys % self.block) * np.exp(-peak)


class NoMaxShift(Flash):
    id, wants = "no-max-shift", ("high logits",)

    def prepare(self):
        self.require("softcap" not in self.keywords)

    def shift(self, peak):
        return np.zeros_like(peak)


class CapLeftOut(Flash):
    id, wants = "softcap", ("softcap",)

    def prepare(self):
        self.keywords["softcap"] = pick(self.rng, [None, self.keywords["softcap"] * self.factor(1.5, 4)])


class WrongBias(Flash):
    id, wants = "wrong-bias", ("bias",)

    def prepare(self):
        factor = pick(self.rng, [0, self.keywords["scale"], self.rng.uniform(-2, 2)])
        self.keywords["bias"] = self.keywords["bias"] * factor


class SinkLeftOut(Flash):
    id, wants = "sink", ("sinks",)

    def prepare(self):
        del self.keywords["sinks"]


class EmptyRows(Flash):
    id, wants = "empty-rows", ("left padding", "causal", "square")

    def empty(self):
        return np.nan


class NeverDivided(Flash):
    id = "not-applied"

    def whole(self, total, peak):
        return F32(1)


class LastQueriesUnwritten(Flash):
    id, wants = "unwritten-rows", ("square",)

    def attend(self):
        output, queries = super().attend(), self.q.shape[2]
        self.require(0 < queries % self.block < queries)
        output[:, :, queries - queries % self.block :] = 0
        return output


FAULTS = [kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, Flash) and kind.id]
