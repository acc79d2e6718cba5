"""Each cause on its own, the corpus of planted faults, and what must get no cause."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import softmaxkit as sk
from softmaxkit.sources import InMemory, shape_of
from softmaxkit.verify.diagnosis.causes import IDS, reading
from support import faults, faults_porting
from support.cases import Case, random_case
from support.faults_corpus import check, planted_example
from support.faults_survey import outcome_of, survey
from support.sampling import mostly_long, seeds

RNG = np.random.default_rng(0)
X = RNG.normal(0, 2, (4, 3, 9, 25)).astype(np.float32)
DY = RNG.normal(size=X.shape).astype(np.float32)
MASK = np.arange(25) < np.array([25, 20, 11, 3]).reshape(4, 1, 1, 1)
SQUARE_MASK = RNG.random((9, 1, 1, 9)) < 0.7
PADDED = {"mask": MASK}


def softmax(x, axis=-1, **keywords):
    return sk.softmax(x, axis, backend="reference", **keywords)


def log_softmax(x, **keywords):
    return sk.log_softmax(x, backend="reference", **keywords)


def planted(fault, x=X, op="softmax", dy=None, **keywords):
    return fault(Case(op, x, dy, (x.ndim - 1,), keywords), np.random.default_rng(0)).run()


def first_cause(x, observed, **keywords):
    cause = sk.check(x, observed, **keywords).causes[0]
    json.dumps(cause, allow_nan=False)
    if cause.accept_with:
        assert sk.check(x, observed, **keywords | cause.accept_with).passed
    return cause


def examples():
    """Id, input, observed, the check's keywords, some fitted parameters, and accept_with."""
    y, log, logits = softmax(X), {"op": "log-softmax"}, {"grad": DY, "from_logits": True}
    yield "wrong-axis", X, softmax(X, 2), {}, {"axis": 2}, {"axis": 2}
    yield "wrong-axis", X[:1], np.ones_like(X[:1]), {}, {"axis": 0}, {"axis": 0}
    yield (
        "flattened-axes",
        X,
        softmax(X, 1, flatten=True),
        {"axis": 1},
        {"axes": [1, 2, 3]},
        {"axis": 1, "flatten": True},
    )
    some = {"lengths": np.arange(9)}
    yield "empty-rows", X, softmax(X, **some, empty_rows="nan"), some, {"result": "nan"}, {"empty_rows": "nan"}
    unmasked = np.where(np.arange(9)[:, None] == 0, softmax(X - 10_000), softmax(X, **some))
    yield "empty-rows", X, unmasked, some, {"result": "unmasked"}, {"empty_rows": "ignore"}
    yield "no-max-shift", X + 84, planted(faults.NoMaxShift, X + 84), {}, {"dtype": "f32"}, {}
    yield "max-seeded-zero", X - 200, planted(faults.MaxSeededZero, X - 200), {}, {"dtype": "f32"}, {}
    yield "mask-inverted", X, softmax(X, mask=~MASK), PADDED, {"inverted": "mask"}, {}
    yield "mask-ignored", X, softmax(X, **PADDED), PADDED | {"causal": "top-left"}, {"ignored": ["causal"]}, {}
    yield "mask-added", X, softmax(X + MASK), PADDED, {"added": ["mask"]}, {}
    square = X.reshape(-1)[: 9 * 2 * 9 * 9].reshape(9, 2, 9, 9)
    misplaced = softmax(square, mask=SQUARE_MASK.reshape(1, 1, 9, 9))
    yield "mask-broadcast", square, misplaced, {"mask": SQUARE_MASK}, {"axes": [2, 3]}, {}
    yield "mask-after-softmax", X, y * MASK, PADDED, {"late": ["mask"]}, {}
    low = X - 10_000
    yield "weak-fill", low, softmax(np.where(MASK, low, -10_000)), PADDED, {"fill": -10_000, "added": False}, {}
    cached, top_left = {"causal": "bottom-right"}, {"causal": "top-left"}
    yield "causal-alignment", X, softmax(X, **top_left), cached, {"diagonal": 0}, top_left
    yield "causal-alignment", X, softmax(X, mask=np.tri(9, 25, 17, bool)), cached, {"diagonal": 17}, {}
    yield "window-size", X, softmax(X, **cached, window=6), cached | {"window": 5}, {"window": 6}, {"window": 6}
    padded = softmax(np.pad(X, [(0, 0)] * 3 + [(0, 7)]))[..., :25]
    yield "padding-in-sum", X, padded, {}, {"lanes": 7, "width": 8}, {}
    yield "tail-dropped", X, y / y[..., :16].sum(-1, keepdims=True), {}, {"entries": 9, "width": 16}, {}
    yield "tail-dropped", X, y * (np.arange(25) < 24), {}, {"entries": 1}, {}
    yield "permuted-layout", X, y.transpose(0, 2, 3, 1).reshape(X.shape), {}, {"tensors": ["observed"]}, {}
    yield "permuted-layout", X, softmax(X.T.reshape(X.shape)), {}, {"layout": "Fortran order"}, {}
    with np.errstate(divide="ignore"):
        yield "log-of-softmax", X * 20, np.log(softmax(X * 20)), log, {"dtype": "f32", "lowest": -104.0}, {}
    clipped = np.maximum(X * 20 - (X * 20).max(-1, keepdims=True), -64)
    yield "clipped-logits", X * 20, log_softmax(clipped), log, {"floor": -64}, {}
    yield (
        "unwritten-rows",
        X,
        y * (np.arange(4) < 3).reshape(4, 1, 1, 1),
        {},
        {"first_row": [3, 0, 0, 0], "rows": 27},
        {},
    )
    terms = np.exp(X - X.max(-1, keepdims=True))
    serial = terms / np.cumsum(terms.astype(np.float16), -1, np.float16)[..., -1:]
    yield "narrow-accumulator", X, serial, {}, {"dtype": "f16", "lanes": 1}, {}
    rounded = softmax(X.astype(ml_dtypes.bfloat16), out_dtype="f32")
    yield "low-precision", X, rounded, {}, {"dtype": "bf16", "stage": "input"}, {"compute": "bf16"}
    yield "low-precision", X, y.astype(np.float16).astype(np.float32), {}, {"stage": "output"}, {"out_dtype": "f16"}
    scaled = {"scale": 0.125}
    yield "swapped-arguments", y, X, {}, {}, {}
    yield "unstated-mask", X, softmax(X, **cached), {}, cached, cached
    yield "unstated-mask", X, softmax(X, **PADDED), {}, {"causal": False}, {}
    yield "weak-fill", X, softmax(X * MASK), PADDED, {"fill": 0, "added": False}, {}
    yield "wrong-bias", X, y, {"bias": DY}, {"factor": 0}, {}
    yield "wrong-bias", X, softmax(X + DY, **scaled), scaled | {"bias": DY}, {"factor": 0.125}, {}
    yield "split-rows", X, np.concatenate([softmax(X[..., :16]), softmax(X[..., 16:])], -1), {}, {"block": 16}, {}
    yield "stale-sum", X, planted(faults_porting.StaleSum), {}, {"block": 21}, {}
    yield "epsilon-added", X, terms / (terms.sum(-1, keepdims=True) + 1e-3), {}, {"epsilon": 1e-3}, {}
    yield "epsilon-added", X, np.log(y + 1e-6), log, {"epsilon": 1e-6}, {}
    yield "dropout", X, y * (DY > -1.3) / 0.9, {}, {"rate": 0.1}, {}
    warm = {"temperature": 0.5}
    yield "wrong-scale", X, softmax(X * 0.5), warm, {"factor": 0.25}, {"scale": 0.25}
    yield "applied-twice", X, softmax(y), {}, {}, {}
    yield "not-applied", X, X * 0.125, {"scale": 0.125}, {"returned": "the scaled logits"}, {}
    yield "wrong-op", X, log_softmax(X), {}, log, log
    yield "wrong-scale", X, y, {"scale": 0.125}, {"factor": 8}, {"scale": 1}
    yield "wrong-scale", X, softmax(X, scale=math.log2(math.e)), {}, {}, {"scale": math.log2(math.e)}
    unscaled = sk.softmax_backward(softmax(X, scale=0.5), DY, backend="reference")
    yield "wrong-scale", X, unscaled, logits | {"scale": 0.5}, {"factor": 2}, {}
    yield "softcap", X, softmax(X, softcap=30), {}, {"softcap": 30}, {"softcap": 30}
    yield "sink", X, softmax(X, sinks=1.5), {}, {"sink": 1.5}, {}
    yield "sink", X, softmax(X, sinks=[1.0, 2.0, 3.0]), {}, {"sinks": pytest.approx([1, 2, 3], 1e-4)}, {}
    yield "quantised", X, np.floor(y * 256) / 256, {}, {"levels": 256, "wraps": False}, {}
    yield "quantised", X * 9, np.round(softmax(X * 9) * 256) % 256 / 256, {}, {"wraps": True}, {}
    high = np.where(MASK, X, 200)
    yield "wrong-maximum", high, planted(faults_porting.MaximumOfDropped, high, **PADDED), PADDED, {"dtype": "f32"}, {}
    left = {"mask": np.arange(25) >= np.array([0, 3, 8, 12]).reshape(4, 1, 1, 1)}
    spoilt = np.where(left["mask"][..., :8].any(-1, keepdims=True), softmax(X, **left), np.nan)
    yield "masked-block", X, spoilt, left, {"block": 8}, {}
    holed = np.where(DY > 2.5, np.nan, X)
    yield "nan-swallowed", holed, softmax(X, mask=DY <= 2.5), {}, {"taken_for": "dropped"}, {}
    late = {"softcap": 3.0, "bias": DY}
    yield "step-order", X, softmax(X + DY, softcap=3), late, {"order": ["bias", "cap", "normalisation"]}, {}
    wide = np.concatenate([X, DY[..., :7]], -1)
    yield "wrong-stride", X, softmax(wide.ravel()[: X.size].reshape(X.shape)), {}, {"taken": 25, "stride": 32}, {}
    yield "rounded-normaliser", X + 1e5, planted(faults_porting.RoundedNormaliser, X + 1e5), {}, {"dtype": "f32"}, {}
    yield "inexact-exp", X, planted(faults_porting.InexactExp), {}, {}, {}
    yield "partial-sum", X, y / y[..., 3:].sum(-1, keepdims=True), {}, {"skipped": 3}, {}
    yield "scaled-result", X, y * np.float32(0.75), {}, {"factor": 0.75}, {}
    sunk = {"sinks": np.array([1.0, 2.0, 3.0], np.float32)}
    unshifted = terms / (terms.sum(-1, keepdims=True) + np.exp(sunk["sinks"])[:, None, None])
    yield "sink", X, unshifted, sunk, {"sinks": "unshifted"}, {}
    yield "wrong-scale", X * 4, softmax(X * 4, scale=8), scaled, {"scale": 8}, {"scale": 8}
    yield "grad-passed-through", y, DY, {"grad": DY}, {}, {}
    yield "grad-diagonal-only", X, y * (1 - y) * DY, logits, {}, {}
    leaked = (DY - softmax(X, **PADDED) * DY.sum(-1, keepdims=True)) * MASK
    yield "grad-includes-dropped", X, leaked, logits | log | PADDED, {}, {}
    libnd4j = DY - (y * DY).sum(-1, keepdims=True)
    yield "grad-wrong-formula", X, libnd4j, logits | log, {"formula": "unweighted"}, {}


ELSEWHERE = {"lse-base", "shift-not-restored", "wrong-zero-point", "wrong-output-scale"}  # with their own tests
EXAMPLES = list(examples())


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example[0])
def test_a_cause_is_named_with_its_parameters(example):
    name, x, observed, keywords, parameters, accept_with = example
    cause = first_cause(x, observed, **keywords)
    assert cause.id == name
    assert {key: cause.parameters[key] for key in parameters} == parameters
    assert cause.accept_with == accept_with


def test_every_cause_has_an_example_and_a_row_in_the_manual():
    assert {example[0] for example in EXAMPLES} == set(IDS) - ELSEWHERE
    manual = (Path(__file__).parents[2] / "docs/causes.md").read_text()
    assert [name for name in IDS if f"| `{name}` |" not in manual] == []


@pytest.mark.long
def test_the_right_cause_comes_first_for_planted_faults():
    counts = survey("single", range(4))
    assert counts["right"] >= 0.96 * (counts["all"] - counts["missed"]) and counts["missed"] < 0.055 * counts["all"]
    assert counts["accepted"] > 40
    assert counts["not accepted"] == counts["wrong"] == 0


@pytest.mark.long
def test_causes_are_found_in_results_that_were_rounded_to_bf16():
    counts = survey("rounded", range(2))
    assert counts["right"] >= 0.95 * (counts["all"] - counts["missed"] - counts["hidden"]) > 90
    assert counts["not accepted"] == counts["wrong"] == 0


@mostly_long("first", range(40, 90, 5), quick=1)
def test_random_corruption_gets_no_cause(first):
    counts = survey("damage", range(first, first + 5))
    assert counts.keys() <= {"all", "right", "missed"} and counts["all"] == 5
    assert counts["missed"] <= (first == 40)  # one of those five passes the check


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("wrong-scale", softmax(X, scale=2)), ("sink", softmax(X, sinks=1.5)), ("softcap", softmax(X, softcap=10))],
)
def test_a_cause_may_hold_in_the_failing_rows_only(name, wrong):
    cause = first_cause(X, np.where(np.arange(9)[:, None] % 2, wrong, softmax(X)))
    assert (cause.id, cause.partial, cause.accept_with) == (name, True, {})


# Each pair, with those of its first four seeds in which both faults are found.
PAIRS = {
    (faults.WrongScale, faults.MaskIgnored): (0, 1, 2, 3),
    (faults.CausalAlignment, faults.NoMaxShift): (0, 1, 2, 3),
    (faults.Softcap, faults.TailUnwritten): (0, 2),
    (faults.PermutedLayout, faults.WrongScale): (0, 2),
    (faults.UnwrittenRows, faults.MaskAdded): (0, 1, 2, 3),
    (faults_porting.HeadLeftOut, faults_porting.MaskedBlock): (0, 2),
}


def pairs(named):
    chosen = [(pair, seed) for pair, found in PAIRS.items() for seed in range(4) if (seed in found) == named]
    ids = [f"{first.id}+{second.id}-{seed}" for (first, second), seed in chosen]
    return pytest.mark.parametrize(("pair", "seed"), chosen, ids=ids)


@pairs(named=True)
def test_two_faults_are_both_named(pair, seed):
    outcome, flaws = outcome_of(pair, planted_example(pair, seed), False)
    assert outcome == "right" and "not accepted" not in flaws


@pairs(named=False)
def test_two_faults_that_are_not_both_found_get_no_wrong_cause(pair, seed):
    verdict = planted_example(pair, seed).verdict
    assert not verdict and {cause.id for cause in verdict.causes} <= {fault.id for fault in pair}


@pytest.mark.parametrize("value", [0, np.nan])
def test_zeros_or_nan_alone_are_no_evidence(value):
    verdict = sk.check(X, np.full_like(X, value))
    assert (verdict.causes, verdict.pattern.kind) == ([], "support" if value == 0 else "non-finite")


def test_a_slight_scale_is_told_with_enough_digits():
    assert "by 1.00002, not 1:" in first_cause(X * 5, softmax(X * 5, scale=1.00002)).summary


def test_nan_on_empty_rows_does_not_hide_a_second_fault():
    observed = softmax(X, lengths=np.arange(9), scale=0.125, empty_rows="nan")
    causes = sk.check(X, observed, lengths=np.arange(9)).causes
    assert [cause.id for cause in causes] == ["wrong-scale", "empty-rows"]
    assert sk.check(X, observed, lengths=np.arange(9), **causes[0].accept_with).passed


@pytest.mark.parametrize(("layout", "lanes"), [("nchw8c", 8), ("c4nhw4", 4)])
def test_blocked_layouts(layout, lanes):
    x = np.random.default_rng(1).normal(0, 2, (3, 3, 4, 5, lanes)).astype(np.float32)
    blocked = {"axis": 1, "layout": layout, "channels": 3 * lanes}
    dense = x.reshape(3, 3 * lanes, 4, 5)
    assert first_cause(x, softmax(dense, 1).reshape(x.shape), **blocked).id == "permuted-layout"
    assert first_cause(x, softmax(x, -1), **blocked).parameters["axis"] == "lanes"
    undeclared = first_cause(dense, softmax(x, **blocked).reshape(dense.shape), axis=1)
    assert undeclared.parameters["layout"] == f"the blocked layout {layout}"
    padded = softmax(x, **blocked | {"channels": 3 * lanes - 3}) != 0
    cause = first_cause(x * padded, softmax(x * padded, **blocked), **blocked | {"channels": 3 * lanes - 3})
    assert (cause.id, cause.parameters["lanes"]) == ("padding-in-sum", 3)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("wrong-scale", lambda x: softmax(x, scale=0.7)),
        ("wrong-axis", lambda x: softmax(x, 0)),
        ("flattened-axes", lambda x: softmax(x, 0, flatten=True)),
        ("clipped-logits", lambda x: softmax(np.maximum(x, x.max(1, keepdims=True) - 6))),
        ("tail-dropped", lambda x: softmax(x) * (np.arange(x.shape[1]) < x.shape[1] - 3)),
        ("padding-in-sum", lambda x: softmax(x, sinks=math.log(5))),
        (None, lambda x: softmax(x) * np.float32(1.01) ** np.arange(1, 3, dtype=np.float32)[:, None]),
        (None, lambda x: softmax(x) * (np.arange(x.shape[1]) != 50_000)),
    ],
)
def test_rows_too_long_to_replay_whole(name, wrong):
    x = np.random.default_rng(2).normal(-12, 1, (2, 300_003)).astype(np.float32)
    verdict = sk.check(x, wrong(x))
    assert not verdict.passed
    assert [cause.id for cause in verdict.causes] == [name] * bool(name)


class Recording:
    """An array that is read as a file is."""

    def __init__(self, array):
        self.array, self.sizes = array, []
        self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides

    def read(self, region):
        self.sizes.append(math.prod(shape_of(region)))
        return InMemory(self.array).read(region)


@pytest.mark.parametrize("order", "CF")
def test_scattered_entries_are_read_in_bounded_pieces(order):
    array = np.asarray(np.arange(1 << 22, dtype=np.int32).reshape(8, 1 << 9, 1 << 10), order=order)
    indices = tuple(np.random.default_rng(3).integers(length, size=(2, 50)) for length in array.shape)
    source = Recording(array)
    np.testing.assert_array_equal(reading.gather(source, indices), array[indices])
    assert max(source.sizes) <= reading.MOST_BOX_ENTRIES
    assert sum(source.sizes) < array.size / 4


@seeds(60)
def test_any_problem_can_be_diagnosed(seed):
    """Over every option, dtype and memory layout, for results with every kind of value."""
    case, rng = random_case(seed, most_entries=2000), np.random.default_rng(seed)
    right = case.run(backend="reference")
    fill = rng.choice([0, np.nan, np.inf, -np.inf, -1, 1])
    observed = np.where(rng.random(right.shape) < rng.choice([0.1, 1]), fill, right.astype(float)).astype(right.dtype)
    verdict = check(case, observed)
    assert verdict.passed == np.array_equal(observed.astype(float), right.astype(float), equal_nan=True)
    assert verdict or verdict.pattern
    for cause in verdict.causes:
        json.dumps(cause, allow_nan=False)
        assert not cause.accept_with or check(case, observed, **cause.accept_with).passed
