"""A few rows of a failed check as a small problem of their own, [rows, entries], for causes to change and replay."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from softmaxkit import dtypes, reference
from softmaxkit.binding import bind
from softmaxkit.dtypes import F32, F64, Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.operations import Op
from softmaxkit.options import Options
from softmaxkit.problem import Problem
from softmaxkit.sources import InMemory, Source
from softmaxkit.verify.bound.judging import Judge, judge
from softmaxkit.verify.diagnosis.causes.reading import Indices
from softmaxkit.verify.diagnosis.evidence import Evidence
from softmaxkit.verify.precision import precision_of
from softmaxkit.verify.tolerance import Tolerance

OVERHEAD = 6000  # of an attempt, in entries
PLAIN: dict[str, Any] = {"scale": 1.0, "temperature": 1.0, "softcap": None}


class Effort:
    """What a diagnosis may still replay, in entries. A count, unlike a clock, gives the same answer on any machine."""

    def __init__(self, entries: int = 400_000) -> None:
        self.left, self.is_fresh = entries, True

    def affords(self, sample: Sample, times: int = 1) -> bool:
        """One attempt is always made."""
        whole = 0 if sample.whole_logits is None else sample.whole_logits.size // 32
        cost = times * (OVERHEAD + whole + sample.observed.size * (3 if sample.backward and sample.takes_logits else 2))
        if cost > self.left and not self.is_fresh:
            return False
        self.left, self.is_fresh = self.left - cost, False
        return True


@dataclass(frozen=True)
class Origin:
    """The whole check."""

    evidence: Evidence
    judge: Judge
    effort: Effort = field(default_factory=Effort)
    shows_entries: ClassVar[bool] = True  # the probabilities themselves were observed

    def completed(self, sample: Sample) -> Sample:
        """Rows that have just been read."""
        return sample

    @property
    def sources(self) -> Mapping[str, Source]:
        """The inputs on x's axes, and `observed`."""
        return {**self.judge.sources, "observed": self.evidence.observed}


@dataclass(frozen=True, eq=False)
class Sample:
    """Failing rows come first. Of a very long row it holds an excerpt, and the rest of the sum as a sink."""

    origin: Origin
    options: Options  # along the last axis, and without causal or window: `inputs["mask"]` holds all that drops
    tolerance: Tolerance
    inputs: Mapping[str, Array]
    observed: Array
    indices: Indices  # where each entry lies in the tensor
    keeps: Mapping[str, Array]  # what each of mask, lengths, causal and window keeps
    failing: Array  # for each row
    columns: Array  # each entry's place in its row
    length: int  # of a whole row
    whole_logits: Array | None = None  # of excerpted rows, where they could be read
    open_ended: bool = False  # the rest of each row's sum is unknown, so a replay holds only up to that sum
    # While two faults are looked for:
    excused: Array | None = None  # entries that the other fault has wiped out, and which agree with any replay
    undone: Array | None = None  # what the other fault adds to each result or, for a softmax, to its logarithm
    loose: bool = False  # a replay is wanted even if it only comes nearer

    def changed(self, **options: Any) -> Sample:
        return replace(self, options=replace(self.options, **options))

    def given(self, **inputs: Array | None) -> Sample:
        """With other inputs. None removes one."""
        merged = {**self.inputs, **inputs}
        return replace(self, inputs={name: array for name, array in merged.items() if array is not None})

    def keeping(self, **keeps: Array | None) -> Sample:
        """With other reasons to drop entries. None removes one."""
        merged = {name: kept for name, kept in {**self.keeps, **keeps}.items() if kept is not None}
        mask = np.logical_and.reduce(list(merged.values())) if merged else None
        return replace(self, keeps=merged).given(mask=mask)

    def with_logits(self, z: Array) -> Sample:
        """The forward problem whose final logits are `z`, with nothing dropped."""
        return replace(self.changed(**PLAIN), keeps={}).given(x=z, bias=None, mask=None)

    def with_term(self, logit: Array | float) -> Sample:
        """With exp(logit) added to each row's sum."""
        return self.given(sinks=np.logaddexp(self.sinks, logit))

    def part(self, rows: Array | slice, entries: Array | slice = slice(None)) -> Sample:
        def cut(array: Array) -> Array:
            return array[rows][:, entries] if array.shape[1] > 1 else array[rows]

        return replace(
            self,
            inputs={name: cut(array) for name, array in self.inputs.items()},
            observed=cut(self.observed),
            indices=tuple(map(cut, self.indices)),
            keeps={name: cut(array) for name, array in self.keeps.items()},
            failing=self.failing[rows],
            columns=self.columns[entries],
            whole_logits=None if self.whole_logits is None else self.whole_logits[rows],
            excused=None if self.excused is None else cut(self.excused),
            undone=None if self.undone is None else cut(self.undone),
        )

    def thinned(self, count: int) -> Sample:
        """About so many entries, each row's peak among them. Their sums are then unknown."""
        step = -(-self.observed.size // count)
        entries = np.union1d(np.arange(0, len(self.columns), step | 1), self.log_y.argmax(1))
        return replace(self.part(slice(None), entries), open_ended=True)

    def reassessed(self) -> Sample:
        """With the rows that fail now, after a change."""
        failing, evidence = np.asarray((self.shares > 1).any(1)), self.origin.evidence
        first = tuple(min(self.firsts[failing].tolist(), default=evidence.failure.first_failing_row))
        evidence = replace(evidence, failure=evidence.failure._replace(first_failing_row=first, where=()))
        return replace(self, failing=failing, origin=replace(self.origin, evidence=evidence))

    def less(self, result: Array) -> Sample:
        """With a fault taken out of the observed values, that would have given `result` by itself."""
        change = result - self.right if self.adds_errors else np.log(result / self.right)
        alike = (result == self.right) | (np.isnan(result) & np.isnan(self.right))
        lost = ~(np.isfinite(change) | alike)
        return replace(self, undone=np.where(lost | alike | ~self.telling, 0.0, change), excused=lost)

    def _moved_by(self, values: Array, sign: float) -> Array:
        if self.undone is None:
            return values
        return np.asarray(values + sign * self.undone if self.adds_errors else values * np.exp(sign * self.undone))

    def or_excused(self, values: Array, otherwise: Array | float) -> Array:
        return values if self.excused is None else np.where(self.excused, otherwise, values)

    @property
    def firsts(self) -> Array:
        """The index of each row's first entry, [rows, axes]."""
        axes = self.origin.evidence.problem.axes
        return np.stack([index[:, 0] * (axis not in axes) for axis, index in enumerate(self.indices)], 1)

    @property
    def backward(self) -> bool:
        return "dy" in self.inputs

    @property
    def takes_logits(self) -> bool:
        return self.options.from_logits or not (self.backward and self.options.operation.from_output)

    @property
    def logarithmic(self) -> bool:
        return self.options.operation.logarithmic

    @property
    def adds_errors(self) -> bool:
        """Those of a softmax are factors."""
        return self.backward or self.logarithmic

    @property
    def sibling(self) -> Op:
        """The other operation whose result has x's shape."""
        return "softmax" if self.options.op == "log-softmax" else "log-softmax"

    @property
    def is_excerpt(self) -> bool:
        return len(self.columns) < self.length

    @property
    def nothing(self) -> float:
        """The result at a dropped entry."""
        return -np.inf if self.logarithmic and not self.backward else 0.0

    @cached_property
    def problem(self) -> Problem:
        return bind(self.options, {name: InMemory(array) for name, array in self.inputs.items()})[0]

    def wide(self, name: str, otherwise: float = 0.0) -> Array:
        """An input in f64."""
        return self.inputs[name].astype(F64) if name in self.inputs else np.full((len(self.failing), 1), otherwise)

    @cached_property
    def seen(self) -> Array:
        """The observed values in f64."""
        seen = self._moved_by(self.observed.astype(F64), -1.0)
        return seen if self.excused is None else np.where(self.excused, self.right, seen)

    @cached_property
    def log_seen(self) -> Array:
        return self.seen if self.logarithmic else np.log(self.seen)

    @cached_property
    def telling(self) -> Array:
        """The observed values that are neither a dropped entry's, infinite nor NaN."""
        seen = self.seen
        return self.or_excused(np.isfinite(seen) & (seen > HIGHEST_FILL if self.nothing < 0 else seen != 0), False)

    @property
    def spoilt(self) -> Array:
        """The rows in which NaN was observed."""
        return np.asarray(np.isnan(self.seen).any(1))

    def spoilt_in(self, rows: Array) -> Array:
        """The right result, with NaN in these rows. Entries that take no part, and empty rows, may be written apart."""
        apart = ((self.log_y == -np.inf) & (self.seen == self.right)) | ~rows[:, None]
        return np.where(apart, self.right, np.nan)

    @cached_property
    def kept(self) -> Array:
        return self.inputs.get("mask", np.ones(self.observed.shape, bool))

    @property
    def sinks(self) -> Array:
        return self.wide("sinks", -np.inf)

    @cached_property
    def logits(self) -> Array:
        """z, before anything is dropped."""
        return reference.logits(self.problem, self.wide("x"), self.wide("bias"))

    @cached_property
    def z(self) -> Array:
        return np.where(self.kept, self.logits, -np.inf)

    @cached_property
    def peak(self) -> Array:
        """Each row's largest logit, as far as it is known. An excerpt's sink is a sum, not a logit."""
        peak = (self.z if self.whole_logits is None else self.whole_logits).max(1, keepdims=True).astype(F64)
        peak = peak if self.is_excerpt else np.maximum(peak, self.sinks)
        return np.where(peak == -np.inf, 0.0, peak)

    @cached_property
    def log_total(self) -> Array:
        return np.asarray(np.logaddexp(log_sum(self.z), self.sinks))

    @cached_property
    def log_y(self) -> Array:
        """The right log-probabilities, or those that were saved."""
        if self.takes_logits:
            return np.where(self.z == -np.inf, -np.inf, self.z - self.log_total)
        return np.where(self.kept, self.wide("x") if self.logarithmic else np.log(self.wide("x")), -np.inf)

    @cached_property
    def empty(self) -> Array:
        """For each row, as a column."""
        return np.asarray(((self.z if self.takes_logits else self.log_y) == -np.inf).all(1, keepdims=True))

    @property
    def slope(self) -> Array | float:
        return reference.slope(self.problem, self.wide("x"))

    @cached_property
    def right(self) -> Array:
        return self.evaluate(lambda combine, values: combine.reduce(values, 1, keepdims=True))

    def evaluate(self, over_rows: reference.OverRows) -> Array:
        return np.broadcast_to(reference.evaluate(self.problem, self.inputs, (0, 0), over_rows), self.observed.shape)

    def result_of(self, log_y: Array) -> Array:
        """What the operation gives once its log-probabilities are `log_y`."""
        y = log_y if self.logarithmic else np.exp(log_y)
        if not self.backward:
            return np.where(self.empty, self.right, y)
        saved = self.changed(from_logits=False, **PLAIN).given(x=y, bias=None, sinks=None, add_to=None)
        return self.gradient_of(saved.right)

    def gradient_of(self, dz: Array) -> Array:
        return np.asarray(np.where(self.kept & ~self.empty, dz * self.slope, 0.0) + self.wide("add_to"))

    def judged(self, expected: Array | None = None) -> Array:
        """Each entry's error as a share of its allowance. A whole row's sum may err more than an excerpt's."""
        observed, faulty = self.observed, expected
        if self.excused is not None:
            faulty = self._moved_by(self.right if expected is None else expected, 1.0)
            observed = np.where(self.excused, faulty.astype(observed.dtype), observed)
        shares = np.abs(judge(self.options, self.inputs, observed, self.tolerance, faulty))
        if expected is not None and not self.backward:
            # The bound grows with the distance from the peak, so it would let anything stand on a dropped entry.
            revived = (self.z == -np.inf) & np.isfinite(expected) & (expected != self.nothing)
            size = np.abs(expected) + 1 if self.logarithmic else expected * (1 + np.abs(np.log(expected)) / 16)
            shares = np.where(revived, np.fmin(np.abs(self.seen - expected) / self.rounding_of(size), np.inf), shares)
        slack = self.origin.judge.numbers["eps_sum"] / (2 * len(self.columns) ** 0.5 * self.eps_compute + self.eps_out)
        return self.or_excused(shares / max(1.0, slack) if self.is_excerpt else shares, 0.0)

    @cached_property
    def shares(self) -> Array:
        return self.judged()

    @property
    def eps_out(self) -> float:
        return self.origin.judge.numbers["eps_out"]

    @property
    def eps_compute(self) -> float:
        return self.origin.judge.numbers["eps_compute"]

    @property
    def floor(self) -> float:
        stated = F64 if self.options.out_dtype is None else dtypes.output_dtype(self.options.out_dtype)
        return max(self.origin.judge.numbers["floor"], precision_of(stated).floor)

    def rounding_of(self, size: Array) -> Array:
        """The error that a short formula with terms of this size may have."""
        # Many steps of a 16-bit type would let nearly any value match.
        steps = max(2 * self.eps_compute, 64 * min(self.eps_compute, precision_of(F32).eps))
        eps = 2 * self.eps_out + steps + self.origin.judge.numbers["eps_sum"]
        return np.asarray(eps * np.abs(size) + self.floor)


def log_sum(z: Array) -> Array:
    """The logarithm of each row's sum of exp(z), as a column."""
    peak = np.nan_to_num(z.max(1, keepdims=True), neginf=0.0)
    return np.asarray(peak + np.log(np.exp(z - peak).sum(1, keepdims=True, dtype=F64)))
