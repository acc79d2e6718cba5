"""`check_attention`: `check`'s verdict, on what the probabilities make of the values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from softmaxkit import dtypes, imports
from softmaxkit.errors import InputError
from softmaxkit.options import Options
from softmaxkit.placement import PlacementError
from softmaxkit.sources import InMemory, Shape, Source, read_under
from softmaxkit.verify import wording
from softmaxkit.verify.attention.heads import Heads, Packing, inputs_of, output_of, totals_of
from softmaxkit.verify.attention.walk import AttentionWalk, AttentionWalked
from softmaxkit.verify.check.checking import Check, holding
from softmaxkit.verify.check.reproduction import MOST_ROWS, Reproduction
from softmaxkit.verify.check.walk import Accepted, Run, Walk, Walked
from softmaxkit.verify.comparing import views
from softmaxkit.verify.comparing.tally import Tally
from softmaxkit.verify.diagnosis.evidence import Diagnosis
from softmaxkit.verify.precision import Precision, declared_by
from softmaxkit.verify.records import Cause, Verdict
from softmaxkit.verify.tolerance import Tolerance

KEYWORDS = ("softcap", "temperature", "causal", "window", "out_dtype", "bias", "sinks", "mask", "lengths")
LEAST_UNSHARED = 0.35  # of the values' mean square


def scaled(options: Options, heads: Heads, scale: float | None) -> Options:
    return replace(options, scale=heads.q.shape[3] ** -0.5 if scale is None else scale)


class AttentionCheck(Check):
    """`tensors` are q, k, v, observed, perhaps lse and rows, and the operands that `bind` takes beside x."""

    walk: AttentionWalk

    def __init__(
        self,
        options: Options,
        tensors: Mapping[str, Source],
        packing: Packing,
        scale: float | None,
        tolerance: Tolerance,
    ) -> None:
        self.given, self.packing, self.blocked = tensors, packing, None
        self._arguments = options, scale, replace(tolerance, found=declared_by(tensors["observed"]))
        try:
            self.walk, self.is_output_swapped = self._walk_in(packing)
        except InputError as error:
            if isinstance(error, PlacementError) or self._in_other_order() is None:
                raise
            raise InputError(error.reason, {"order": packing.other_order}, operand=error.operand) from error
        self.problem = self.walk.judge.problem

    def _walk_in(self, packing: Packing) -> tuple[AttentionWalk, bool]:
        (options, scale, tolerance), given = self._arguments, self.given
        heads = inputs_of(given, packing)
        observed, is_swapped = output_of(given["observed"], heads, packing.order)
        inputs = {"x": heads} | {name: source for name, source in given.items() if name in KEYWORDS}
        rows = views.counted_rows(given["rows"], heads.shape, (3,)) if "rows" in given else None
        lse = totals_of(given["lse"], heads, packing.lse_base) if "lse" in given else None
        walk = AttentionWalk(scaled(options, heads, scale), inputs, observed, tolerance, rows, lse=lse)
        assert walk.judge  # which validates the operands
        return walk, is_swapped

    def _in_other_order(self) -> AttentionWalk | None:
        """If the shapes allow it, and the output needs no order of its own for that."""
        with suppress(InputError):
            walk, is_swapped = self._walk_in(replace(self.packing, order=self.packing.other_order))
            return None if is_swapped or len(self.given["q"].shape) < 4 else walk
        return None

    def reproduction(self, failing_rows: Sequence[Shape]) -> Reproduction:
        """Of the worst row's head."""
        walk, (batch, head, *_) = self.walk, failing_rows[0]
        rows = tuple(row for row in failing_rows if row[:2] == (batch, head))[:MOST_ROWS]
        own, keys = (slice(batch, batch + 1), slice(head, head + 1)), slice(0, walk.heads.shape[3])

        def picked(source: Source) -> Source:
            parts = [read_under(source, (*own, slice(row[2], row[2] + 1), slice(0, source.shape[3]))) for row in rows]
            return InMemory(np.concatenate(parts, 2))

        by_query = {**walk.judge.sources, "q": walk.heads.q, "observed": walk.observed, "lse": walk.lse}
        tensors = {name: picked(one) for name, one in by_query.items() if one and name not in ("x", "mask", "lengths")}
        for name, source in (("k", walk.heads.k), ("v", walk.heads.v)):
            tensors[name] = views.Part(source, (own[0], walk.heads.key_heads(own[1]), keys, slice(0, source.shape[3])))
        if self.problem.drops:
            kept = [walk.judge.kept(walk.judge.sources, (*own, slice(row[2], row[2] + 1), keys)) for row in rows]
            tensors["mask"] = InMemory(np.concatenate([np.broadcast_to(one, (1, 1, 1, keys.stop)) for one in kept], 2))
        return Reproduction(rows, replace(walk.options, causal=False, window=None), tensors)

    def _holding(self, proven: bool) -> Precision:
        return min((holding(tensor, proven) for tensor in self.walk.heads), key=lambda held: held.eps)

    def _habit(self, walked: Walked, run: Run) -> Accepted | None:
        with imports.guarded():  # a pass needs none of these
            from softmaxkit.verify.attention import habits

        narrow = self._narrow_input(proven=True)
        return habits.replayed(walked, run, narrow) if narrow else None

    def _with_wider_logits(self, base: Walk, walked: Walked, run: Run, notes: list[str], found: Diagnosis) -> Verdict:
        return self._record(walked, notes, found)  # Attention's logits are never saved.

    def _diagnosis(self, base: Walk, walked: Walked, grid: Precision | None) -> Diagnosis:
        with imports.guarded():
            from softmaxkit.verify.attention import diagnosing

        assert isinstance(base, AttentionWalk)
        walk = self._in_other_order()
        other = None if walk is None else (walk, self.packing.other_order)
        return diagnosing.diagnose(self._evidence(base, walked, grid), base, other)

    def _record(self, walked: Walked, notes: list[str], diagnosis: Diagnosis) -> Verdict:
        assert isinstance(walked, AttentionWalked)
        notes = [*notes, *[f"the output's axes were read as {self.packing.other_order}"] * self.is_output_swapped]
        q, lse = self.walk.heads.q, walked.lse.tally.errors() if walked.lse else None
        keys = wording.counted(self.problem.row_length, "key")
        case = f"attention of {dtypes.name_of(q.dtype)} {list(q.shape)} on {keys}"
        verdict = replace(super()._record(walked, notes, diagnosis), case=case, row_sums=None, lse=lse)
        if not (walked.lse and lse and lse.failing_rows):
            return verdict
        if not verdict.passed:
            return replace(
                verdict, notes=(*notes, f"the log-sum-exp is off too, in {wording.counted(lse.failing_rows, 'row')}")
            )
        return self._of_lse(verdict, walked.lse)

    def _of_lse(self, verdict: Verdict, walked: Walked) -> Verdict:
        """The output is right, and the log-sum-exp is not."""
        with imports.guarded():
            from softmaxkit.verify.attention import diagnosing

        assert self.walk.lse is not None
        errors = walked.tally.errors()
        causes, pattern, plot = diagnosing.of_lse(self._evidence(walked.walk, walked, None), self.walk.lse)
        if self.packing.lse_base == "2" and all(
            abs(one.observed - one.expected * np.log(2)) < 0.01 * abs(one.observed) for one in errors.worst
        ):
            causes = [
                Cause("lse-base", "gave natural logarithms", "Leave the base out.", {"base": "e"}, {"lse_base": "e"})
            ]
        return replace(
            verdict,
            passed=False,
            summary=f"The output is right, but not the log-sum-exp. {wording.verdict(errors, causes, pattern, 0)}",
            errors=errors,
            causes=causes,
            pattern=pattern,
            plots=(plot,) if plot else (),
            failing_rows=walked.witnesses.failing,
            maps=None,
        )

    def _unexercised(self, tally: Tally) -> Iterator[str]:
        heads, options = self.walk.heads, self.problem.options
        if tally.largest["unshared"] < LEAST_UNSHARED:
            yield "values of both signs (these share a large mean, which hides most faults)"
        if 1 in (heads.group, heads.k.shape[1]):
            yield "several groups of heads (their mapping)"
        if options.softcap and max(tally.largest["peak"], tally.largest["negated_peak"]) < options.softcap / 10:
            yield "logits near the cap"
        yield from super()._unexercised(tally)
