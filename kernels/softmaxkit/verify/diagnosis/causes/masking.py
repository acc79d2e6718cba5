"""Faults in which entries are dropped, and in how."""

import itertools
from collections.abc import Iterator

import numpy as np

from softmaxkit.dtypes import F64, Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.reading import gather
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample

NAMES = {"mask": "the mask", "lengths": "the lengths", "causal": "the causal mask", "window": "the window"}
FILLS = (-1e4, -1e9, -65504.0, -1e6, -1e5, -5e4, -3e4, -1e3, -1e2)
WEAK_FILLS = (*itertools.product(FILLS, (True, False)), (0.0, False))  # and whether it is added; x * mask gives 0
MOST_PLACEMENTS = 24
UNDERFLOW = -750.0  # exp of less is 0, even in f64


def mask_ignored(sample: Sample) -> Replays:
    for names in _subsets(sample):
        yield Replay(sample.keeping(**dict.fromkeys(names)), f"ignored {_spelt(names)}", {"ignored": names})


def unstated_mask(sample: Sample) -> Replays:
    problem = sample.origin.evidence.problem
    if "causal" not in sample.keeps and problem.axes == (len(problem.shape) - 1,) != (0,):
        queries, keys = problem.shape[-2:]
        for diagonal, name in {keys - queries: "bottom-right", 0: "top-left"}.items():
            causal = sample.keeping(causal=_ahead(sample) <= diagonal)
            stated = {"causal": keys == queries or name}
            yield Replay(causal, "applied a causal mask that the check wasn't told of", stated, stated)
    dropped = sample.log_seen <= HIGHEST_FILL
    uniform = (sample.seen == sample.seen[:, :1]).all(1, keepdims=True) & sample.failing[:, None]
    wrong = sample.shares > 1
    # Stray zeros leave the other entries as they were.
    if ((wrong & dropped).any(1) & (wrong & sample.telling).any(1)).any() and not sample.is_excerpt:
        masked = sample.keeping(mask=sample.keeps.get("mask", True) & ~dropped & ~uniform)
        summary = "dropped entries that the check keeps, and normalised the rest"
        lowest_kept = np.where(dropped, np.inf, sample.z).min(1, keepdims=True)
        is_cut_off = (wrong & dropped).sum() > 8 and not (wrong & dropped & (sample.z > lowest_kept)).any()
        summary += ": they are the lowest logits, as with top-k or top-p" * bool(is_cut_off)
        yield Replay(masked, summary, {"causal": False}, proof=Proof.PATTERN)


def mask_inverted(sample: Sample) -> Replays:
    for name, kept in sample.keeps.items():
        if name not in ("mask", "causal"):
            continue
        summary = f"inverted {NAMES[name]}: the mass is on the entries that should be dropped"
        yield Replay(sample.keeping(**{name: ~kept}), summary, {"inverted": name})


def mask_added(sample: Sample) -> Replays:
    for names, step in itertools.product(_subsets(sample), {sample.options.temperature, 1.0}):
        ones = np.logical_and.reduce([sample.keeps[name] for name in names])
        added = sample.keeping(**dict.fromkeys(names)).given(bias=sample.wide("bias") + ones * step)
        yield Replay(added, f"added {_spelt(names)} to the logits as 0 and 1", {"added": names})


def mask_broadcast(sample: Sample) -> Replays:
    if "mask" not in sample.keeps.keys() & sample.origin.sources:
        return
    mask, shape = sample.origin.sources["mask"], sample.origin.evidence.problem.shape
    own = [axis for axis, length in enumerate(mask.shape) if length > 1]
    fits = ([axis for axis, length in enumerate(shape) if length == mask.shape[one]] for one in own)
    placements = (axes for axes in itertools.product(*fits) if len(set(axes)) == len(own) and list(axes) != own)
    for axes in itertools.islice(placements, MOST_PLACEMENTS):
        moved = dict(zip(own, axes, strict=True))
        kept = gather(mask, tuple(sample.indices[moved.get(axis, axis)] for axis in range(len(shape))))
        summary = f"laid the mask on axes {list(axes)} instead of {own}"
        yield Replay(sample.keeping(mask=kept), summary, {"axes": list(axes)})


def mask_after_softmax(sample: Sample) -> Replays:
    for names in _subsets(sample):
        unmasked = sample.keeping(**dict.fromkeys(names))
        summary = f"applied {_spelt(names)} after the softmax, so rows sum to less than 1"
        yield Replay(unmasked, summary, {"late": names}, expected=np.where(sample.kept, unmasked.right, sample.nothing))


def weak_fill(sample: Sample) -> Replays:
    fills = dict.fromkeys(_fitted_fills(sample), Proof.FITTED) | dict.fromkeys(WEAK_FILLS, Proof.EXACT)
    spared = [sample.empty, np.zeros(1, bool)][
        : 1 + bool(sample.empty.any() and not sample.empty[sample.failing].all())
    ]  # a kernel may treat empty rows apart
    for ((fill, added), proof), names, apart in itertools.product(fills.items(), _subsets(sample), spared):
        if fill + (sample.logits.max() if added else 0.0) - sample.peak.min() < UNDERFLOW:
            continue
        filled = ~np.logical_and.reduce([sample.keeps[name] for name in names]) & ~apart
        others = sample.keeping(**dict.fromkeys(names)).kept & ~apart
        z = np.where(filled, (sample.logits if added else 0.0) + fill, sample.logits)
        summary = f"dropped entries by {'adding' if added else 'filling them with'} {fill:g}, which leaks into the sum"
        yield Replay(
            sample.with_logits(np.where(others, z, -np.inf)), summary, {"fill": fill, "added": added}, proof=proof
        )


def _fitted_fills(sample: Sample) -> Iterator[tuple[float, bool]]:
    """A dropped entry's probability, beside a kept one's of its row, shows the logit that it was given."""
    weight = fitting.weights(sample)
    leaks = ~sample.kept & sample.telling & np.isfinite(sample.log_seen) & (weight > 0).any(1, keepdims=True)
    taken = sample.log_seen + sample.log_total - fitting.row_shifts(sample)
    largest = leaks & (sample.log_seen >= sample.log_seen.max(where=leaks, initial=-np.inf) - 2)
    for added in (True, False) if leaks.any() else ():
        fill = float(np.median((taken - sample.logits if added else taken)[largest]))
        yield from ((value, added) for value in fitting.roundings(fill) if fill < 0)


def causal_alignment(sample: Sample) -> Replays:
    if "causal" not in sample.keeps.keys() & sample.origin.judge.problem.ramps:
        return
    queries, keys = sample.origin.evidence.problem.shape[-2:]
    right, ahead = _diagonal(sample), _ahead(sample)
    alignments = {keys - queries: "bottom-right", 0: "top-left"}
    last_used = int(ahead[_used(sample)].max()) if _used(sample).any() else right
    if last_used == ahead.max():
        last_used = right  # nothing is dropped at all
    for diagonal in dict.fromkeys([*alignments, right - 1, right + 1, last_used]):
        if diagonal == right:
            continue
        name, window = alignments.get(diagonal), sample.origin.evidence.options.window
        keeps = {"causal": ahead <= diagonal, **({"window": ahead > diagonal - window} if window else {})}
        summary = f"aligned the causal mask {name}" if name else f"the causal diagonal is off by {diagonal - right:+}"
        summary += f": query i sees keys up to i{diagonal:+}, not i{right:+}".replace("i+0", "i")
        yield Replay(sample.keeping(**keeps), summary, {"diagonal": diagonal}, {"causal": name} if name else {})


def window_size(sample: Sample) -> Replays:
    if "causal" not in sample.keeps.keys() & sample.origin.judge.problem.ramps:
        return
    right, behind = sample.origin.evidence.options.window, _diagonal(sample) - _ahead(sample)
    widest = int(behind.max(where=_used(sample), initial=0)) + 1
    for window in dict.fromkeys([right + 1, right - 1, widest] if right else [widest]):
        if window >= 1 and window != right:
            summary = f"kept a window of {window} keys" + (f", not {right}" if right else " that was not declared")
            proof, used = Proof.EXACT if right else Proof.FITTED, {"window": window}
            yield Replay(sample.keeping(window=behind < window), summary, used, used, proof=proof)


def empty_rows(sample: Sample) -> Replays:
    if not sample.empty[sample.failing].all():
        return
    fills = {"nan": np.nan} if sample.backward else {"nan": np.nan, "zero": 0.0, "uniform": 1 / sample.length}
    for name, fill in fills.items():
        value = np.log(fill) if sample.logarithmic else fill
        summary = f"gave {'NaN' if name == 'nan' else name} on rows where nothing is kept"
        replay = _on_empty_rows(sample, np.asarray(value), summary, name)
        is_policy = not (sample.backward or sample.empty[~sample.failing].any() or "sinks" in sample.origin.sources)
        yield replay._replace(accept_with={"empty_rows": name}) if is_policy and replay.accept_with else replay
    yield _on_empty_rows(sample, np.where(sample.kept, np.nan, sample.nothing), "gave NaN on rows of -inf", "nan")
    if sample.backward:
        yield _on_empty_rows(sample, sample.wide("dy") * sample.slope, "passed dy through empty rows", "dy")
    if sample.takes_logits:
        yield from _unmasked_rows(sample)


def _unmasked_rows(sample: Sample) -> Replays:
    """A finite fill shifts an empty row as a whole, and rounds its logits."""
    compute = sample.origin.judge.compute_dtype
    for fill, names in itertools.product((0.0, -1e4, -1e9, -3e38), _subsets(sample)):
        rounded = (sample.logits.astype(compute) + compute.type(fill)).astype(F64) - float(compute.type(fill))
        unmasked = sample.keeping(**dict.fromkeys(names))
        z = np.where(unmasked.kept, rounded, -np.inf)
        values = unmasked.result_of(z - np.logaddexp.reduce(z, 1, keepdims=True))
        summary = "gave the unmasked softmax on rows where nothing is kept, as a finite fill does"
        replay = _on_empty_rows(sample, values, summary, "unmasked")
        # A logit near the middle between two steps of the fill may round either way.
        step = min(abs(fill) * sample.eps_compute, 0.01)
        size = np.abs(values) + (np.abs(values).max(1, keepdims=True) if sample.backward else sample.logarithmic)
        yield replay._replace(allowed=(sample.rounding_of(size) + step * size)[sample.failing])


def _on_empty_rows(sample: Sample, values: Array, summary: str, result: str) -> Replay:
    """The fault touches no other row, and passing rows are right already."""
    failing = sample.part(sample.failing)
    # Comparing nothing is not a pass, and to the check a row with a sink is never empty.
    accept = (
        {}
        if not (sample.telling & (sample.seen != 0))[~sample.failing].any() or "sinks" in sample.origin.sources
        else {"empty_rows": "ignore"}
    )
    expected = np.broadcast_to(values, sample.observed.shape)[sample.failing] + failing.wide("add_to")
    return Replay(failing, summary, {"result": result}, accept, expected, failing.rounding_of(expected))


def _subsets(sample: Sample) -> list[list[str]]:
    """Each reason to drop entries, and all of them together."""
    return [[name] for name in sample.keeps] + [list(sample.keeps)] * (len(sample.keeps) > 1)


def _spelt(names: list[str]) -> str:
    return " and ".join(NAMES[name] for name in names)


def _diagonal(sample: Sample) -> int:
    return -sample.origin.judge.problem.ramps["causal"].start - 1


def _ahead(sample: Sample) -> Array:
    """How far each key lies after its query."""
    return np.asarray(sample.indices[-1] - sample.indices[-2])


def _used(sample: Sample) -> Array:
    return np.asarray((sample.seen != sample.nothing) & np.isfinite(sample.seen) & ~sample.empty)
