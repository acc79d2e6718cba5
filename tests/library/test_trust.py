"""Both sides of a verdict, as properties: nothing beyond the manual's table passes, and right results do."""

import re
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch
from torch.nn import functional

import softmaxkit as sk
from softmaxkit.arrays.pytorch import from_numpy, to_numpy
from support.backends import require
from support.sampling import mostly_long, seeds

BF16, F32 = ml_dtypes.bfloat16, np.float32
DTYPES = {"f64": np.float64, "f32": F32, "f16": np.float16, "bf16": BF16}
OPS = ("softmax", "log-softmax", "logsumexp")
COLUMNS = {"softmax": 0, "log-softmax": 1, "logsumexp": 1, "gradient": 2, "attention": 3, "diff": 4}
MANUAL = (Path(__file__).parents[2] / "docs/verifying.md").read_text()
TRIALS = 12  # for each seed
each_dtype = pytest.mark.parametrize("name", DTYPES)


def limit(name, column):
    """Read it from the manual, so that the published table is the one that is tested."""
    return float(re.search(rf"(?m)^\| {name} \| (.*) \|$", MANUAL)[1].split(" | ")[COLUMNS[column]])


def logits(rng, dtype, length=None):
    """Random, whole, typed or equal values, around 0 or as far from it as the table allows."""
    shape = (rng.integers(1, 5), length or rng.choice([2, 3, 10, 64, 1000, 4096]))
    x = rng.choice([0, 0, -92, 92, 20]) + np.clip(rng.normal(0, rng.choice([0, 0.2, 1, 3]), shape), -7.5, 7.5)
    return rng.choice([lambda x: x, np.round, lambda x: np.round(x, 1), lambda x: np.round(x * 4) / 4])(x).astype(dtype)


def exact(op, z):
    z = np.asarray(z, float)
    function = {"softmax": scipy.special.softmax, "log-softmax": scipy.special.log_softmax}.get(op)
    return function(z, -1) if function else scipy.special.logsumexp(z - z.max(-1, keepdims=True), -1) + z.max(-1)


def moved(rng, right, size, by):
    """Move one element, a row, a block or all, in one direction or in directions that keep the sum."""
    chosen = np.zeros(right.shape, bool)
    half = right.shape[-1] // 2
    chosen[[tuple(rng.integers(right.shape)), 0, (..., slice(half, None)), ...][rng.integers(4)]] = True
    sign = rng.choice([-1, 1], right.shape if rng.random() < 0.5 else ())
    return right + chosen * sign * size * by


def stored(rng, values, dtype):
    """In their type or, as people dump them, widened."""
    return values.astype(dtype).astype(dtype if rng.random() < 0.6 else np.promote_types(dtype, F32))


def beyond(observed, right, size, most, dtype):
    """Whether the rounded result is really beyond the table, after the absolute floor near underflow."""
    floor = 6e-8 if dtype == np.float16 else 1e-37
    return bool((np.abs(observed.astype(float) - right) > most * size + floor).any())


@mostly_long("seed", range(8), quick=1)
@each_dtype
@pytest.mark.parametrize("op", OPS)
def test_no_forward_result_beats_the_table(op, name, seed):
    rng, dtype, most, tried = np.random.default_rng([seed, OPS.index(op)]), DTYPES[name], limit(name, op), 0
    for _ in range(TRIALS // 4):
        scale = rng.choice([1, 1, 0.5, 0.3])
        x = logits(rng, dtype)
        right = exact(op, x.astype(float) * scale)
        size = right if op == "softmax" else 1 + np.abs(right)
        observed = stored(rng, moved(rng, right, size, most * rng.choice([1.1, 2, 4, 30])), dtype)
        if beyond(observed, right, size, most, dtype):
            tried += 1
            verdict = sk.check(x.astype(observed.dtype), observed, op=op, scale=scale)
            # An accepted variant says so, and has a limit of its own.
            has_variant = any("less than" in note for note in verdict.notes)
            assert not verdict or (has_variant and not beyond(observed, right, size, most + 0.01, dtype)), verdict
    assert tried


@seeds(4)
@pytest.mark.parametrize("op", OPS[:2])
@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_errors_that_hide_in_the_logits_rounding_pass_only_below_one_percent(dtype, op, seed):
    rng, outcomes = np.random.default_rng(seed), set()
    for centre in (0.5, 1.5, 6, 24, -100):
        x = rng.normal(centre, 0.1 * abs(centre), (3, 40)).astype(dtype)
        step = np.spacing(np.abs(x)).astype(float)
        observed = exact(op, x.astype(float) + 0.24 * step * rng.choice([-1, 1], x.shape)).astype(F32)
        gap = np.abs(np.log(observed / exact(op, x)) if op == "softmax" else observed - exact(op, x)).max()
        verdict = sk.check(x, observed, op=op)
        assert verdict.passed == (gap < np.log(1.01)), (centre, gap, verdict)
        assert "as f32" in str(verdict) or verdict.causes
        outcomes.add(verdict.passed)
    assert outcomes == {True, False}


@seeds(8)
@each_dtype
@pytest.mark.parametrize("op", OPS[:2])
def test_no_gradient_beats_the_table(op, name, seed):
    rng, dtype, most = np.random.default_rng(seed), DTYPES[name], limit(name, "gradient")
    saved = exact(op, logits(rng, dtype, rng.choice([3, 64, 1000]))).astype(dtype)
    dy = np.round(rng.normal(size=saved.shape), rng.choice([0, 1, 9])).astype(dtype) + dtype(0.25)
    y, wide = (saved.astype(float) if op == "softmax" else np.exp(saved.astype(float))), dy.astype(float)
    if op == "softmax":
        right = y * (wide - (y * wide).sum(-1, keepdims=True))
        size = y * (abs(wide) + (y * abs(wide)).sum(-1, keepdims=True))
    else:
        right, size = wide - y * wide.sum(-1, keepdims=True), abs(wide) + y * abs(wide).sum(-1, keepdims=True)
    assert sk.check(saved, right.astype(dtype), op=op, grad=dy)
    for factor in (1.1, 3):
        observed = moved(rng, right, size, most * factor).astype(dtype)
        assert not (beyond(observed, right, size, most, dtype) and sk.check(saved, observed, op=op, grad=dy))


@seeds(8)
@each_dtype
def test_no_attention_beats_the_table(name, seed):
    rng, dtype, most = np.random.default_rng(seed), DTYPES[name], limit(name, "attention")
    keys, spread = rng.choice([2, 30, 1000]), rng.choice([0.1, 1, 2])
    q, k, v = (
        np.round(rng.normal(0, spread, (1, 2, n, 16)), rng.choice([0, 9])).astype(dtype) for n in (5, keys, keys)
    )
    p = exact("softmax", q.astype(float) @ k.astype(float).swapaxes(2, 3) / 4)
    right, size = p @ v.astype(float), p @ np.abs(v.astype(float))
    assert sk.check_attention(q, k, v, right.astype(dtype))
    observed = moved(rng, right, size + 1e-3, most * 1.3).astype(dtype)
    assert not (beyond(observed, right, size, most, dtype) and sk.check_attention(q, k, v, observed))


@seeds(8)
@each_dtype
def test_no_difference_beats_the_table(name, seed):
    rng, dtype, most, tried = np.random.default_rng(seed), DTYPES[name], limit(name, "diff"), 0
    for _ in range(TRIALS):
        a = logits(rng, dtype).astype(float)
        a = (exact("softmax", a) if rng.random() < 0.3 else a * 10.0 ** rng.integers(-2, 3, (len(a), 1))).astype(dtype)
        sizes = np.abs(a.astype(float))
        medians = [np.median(one[one > 0]) if one.any() else 0 for one in (sizes, *sizes)]
        size = np.maximum(sizes, np.maximum(medians[0], np.c_[medians[1:]]))
        b = stored(rng, moved(rng, a.astype(float), size, most * rng.choice([1.1, 3])), dtype)
        if beyond(b, a.astype(float), size, most, dtype):
            tried += 1
            assert not sk.diff(a.astype(b.dtype), b), (a, b)
    assert tried


ENGINES = {
    "torch": lambda op, x: getattr(torch, op.replace("-", "_"))(from_numpy(x), -1),
    "jax": lambda op, x: getattr(jax.nn, op.replace("-", "_"))(x, -1),
    "scipy": lambda op, x: getattr(scipy.special, op.replace("-", "_"))(x, -1),
    "onnxruntime": lambda op, x: getattr(sk, op.replace("-", "_"))(x, backend=require("onnxruntime")),
    "textbook": lambda op, x: {"softmax": np.exp}.get(op, np.positive)(x - scipy.special.logsumexp(x, -1, None, True)),
}


@seeds(8)
@pytest.mark.parametrize(
    ("engine", "name"),
    [
        *(("torch", name) for name in DTYPES),
        *((engine, name) for engine in ("scipy", "onnxruntime", "textbook") for name in ("f32", "f64")),
        ("onnxruntime", "f16"),
        ("jax", "f32"),
    ],
)
def test_right_results_pass(engine, name, seed):
    rng = np.random.default_rng(seed)
    for op in OPS[: 2 if engine == "textbook" else 3]:
        x = logits(rng, DTYPES[name], 77 if engine == "jax" else None)
        x = x * x.dtype.type(10) if name in ("f32", "f64") and seed % 2 else x
        sk.check(x, ENGINES[engine](op, x), op=op).raise_if_failed()


@seeds(16)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_eager_attention_passes_at_any_size_of_scores(dtype, seed):
    rng = np.random.default_rng(seed)
    queries, keys, depth = rng.choice([1, 17]), rng.choice([64, 300]), rng.choice([64, 80])
    sizes = ((queries, spread := rng.choice([1, 2, 8])), (keys, spread), (keys, 1))
    q, k, v = (torch.tensor(rng.normal(size=(2, 2, n, depth)) * by).to(dtype) for n, by in sizes)
    out = (q @ k.mT * depth**-0.5).softmax(-1, dtype=torch.float32).to(dtype) @ v
    sk.check_attention(q, k, v, out).raise_if_failed()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([3.0, 5.0, 7.0], [3.1, 4.9, 7.2]),
        ([0.5, 0.75, 1.25, 1.5, 2.5], [0.505, 0.755, 1.245, 1.51, 2.49]),
        (np.arange(1.0, 200), np.arange(1.0, 200) + np.sin(np.arange(199)) / 10),
        (np.arange(256) / 256, np.arange(256) / 256 + np.sin(np.arange(256)) / 1000),
        (normal := np.random.default_rng(0).normal(size=(64, 64)), normal.astype(ml_dtypes.float8_e4m3fn)),
    ],
)
@pytest.mark.parametrize("dtype", [F32, np.float64])
def test_round_numbers_and_fp8_widen_no_tolerance(a, b, dtype):
    a, b = np.asarray(a).astype(dtype), np.asarray(b).astype(dtype)
    assert not sk.diff(a, b) and not sk.diff(b, a) and "an rtol of" in str(sk.diff(a, b)).replace("atol", "rtol")


def test_a_narrow_result_of_round_logits_needs_its_flag():
    x = np.random.default_rng(0).integers(-5, 5, (4, 30)).astype(F32)
    y = exact("softmax", x).astype(BF16).astype(F32)
    (cause,) = sk.check(x, y).causes
    assert cause.accept_with == {"out_dtype": "bf16"} and sk.check(x, y, **cause.accept_with)


def test_a_variant_does_not_excuse_a_value_off_the_narrow_grid():
    x = np.random.default_rng(0).normal(0, 27, (300, 200)).astype(BF16).astype(F32)
    y = sk.softmax((x * F32(0.3)).astype(BF16)).astype(F32)
    assert sk.check(x, y, scale=0.3)
    y[137, y[137].argmax()] *= F32(1.001)
    assert not sk.check(x, y, scale=0.3)


@pytest.mark.parametrize(("centre", "passes"), [(1000, True), (100_000, False)])
def test_a_rounded_logsumexp_passes_until_it_moves_a_probability_by_a_thousandth(centre, passes):
    x = np.random.default_rng(0).normal(centre, 1, (40, 50)).astype(F32)
    verdict = sk.check(x, ENGINES["textbook"]("softmax", x))
    assert verdict.passed == passes
    assert "logsumexp was rounded" in verdict.notes[0] if passes else verdict.causes[0].id == "rounded-normaliser"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pytorchs_narrow_logsumexp_gradient_gets_its_cause(dtype):
    x = torch.tensor(np.random.default_rng(0).normal(0, 30, (500, 4))).to(dtype).requires_grad_()
    x.logsumexp(-1).backward(dy := torch.ones(500, dtype=dtype))
    assert sk.check(x, x.grad, op="logsumexp", grad=dy).causes[0].id == "rounded-normaliser"


def test_a_confident_rows_gradient_is_not_excused_by_the_rows_length():
    x = np.random.default_rng(0).normal(size=(2, 30_000)).astype(BF16)
    x[:, 0], dy = 14, np.zeros_like(x)
    dy[:, 1] = -1
    right = exact("softmax", x) + dy.astype(float)
    keywords = {"op": "log-softmax", "grad": dy, "from_logits": True}
    assert sk.check(x, right.astype(BF16), **keywords)
    right[:, 0] *= 1.06
    assert not sk.check(x, right.astype(BF16), **keywords)


def test_rows_that_were_not_renormalised_get_no_sink():
    x = torch.tensor(np.random.default_rng(0).normal(size=(512, 128))).bfloat16()
    weights, chosen = x.float().softmax(-1).topk(8)
    verdict = sk.check(x.gather(1, chosen), weights)
    assert not verdict.causes and verdict.pattern.kind == "row-factor"


@pytest.mark.parametrize(("finer", "coarser"), [(torch.float64, torch.float32), (torch.float32, torch.bfloat16)])
def test_a_row_of_the_references_own_noise_counts_as_zero(finer, coarser):
    def dq(dtype):
        q, k, v, dy = torch.tensor(np.random.default_rng(0).normal(size=(4, 1, 4, 100, 64))).to(coarser).to(dtype)
        functional.scaled_dot_product_attention(q.requires_grad_(), k, v, is_causal=True).backward(dy)
        return to_numpy("dq", q.grad)

    right, observed = dq(finer), dq(coarser)
    assert sk.diff(right, observed, rows=np.arange(100).reshape(1, 1, 100) < 30).errors.failing_rows == 0
    right[0, 0, 50] *= 1e-3  # A small row is no noise.
    observed[0, 0, 50] = 2 * right[0, 0, 50]
    assert (0, 0, 50) in {spot.at[:3] for spot in sk.diff(right, observed).errors.worst}


def test_the_first_line_says_what_was_not_compared():
    x = np.random.default_rng(0).normal(size=(4, 9)).astype(F32)
    assert "3 rows left out" in sk.check(x, sk.softmax(x), rows=np.arange(4) == 0).summary
    fills = np.full(5, -65500.0)
    assert not sk.diff(fills, fills - np.inf) and sk.diff(np.r_[fills, 1], np.r_[fills - np.inf, 1])
    flat = np.zeros((2, 1000), F32)
    assert "too small" in sk.check(flat, sk.Quantised(np.zeros(flat.shape, np.uint8), 1 / 256)).summary


@pytest.mark.parametrize("fill", [-1e9, np.finfo(F32).min])
def test_a_row_that_a_bias_covers_is_not_shown_as_passing(fill):
    x, one_hot = F32([[1, 2, 3, 4]] * 2), F32([[1, 0, 0, 0]])
    bias = F32([[fill], [0]]) * np.ones(4, F32)
    alone = sk.check(x[:1], one_hot, bias=bias[:1])
    assert not alone and alone.summary.startswith("Nothing was compared")
    assert not sk.check(x[:1], np.full((1, 4), 1e6, F32), bias=bias[:1], grad=one_hot, from_logits=True)
    beside = sk.check(x, torch.softmax(torch.from_numpy(x + bias), -1), bias=bias)
    assert beside and "1 row not compared" in beside.summary
    assert sk.check(x, sk.softmax(x, bias=bias / fill * -1e4), bias=bias / fill * -1e4).errors.coarse_rows == 0


def test_a_pass_of_coarse_logits_says_how_far_the_probabilities_moved():
    a, b = np.array([[-100, -100.5, -120, -125], [-101, -100, -120, -125]], BF16)
    assert "top choice differs in 1 row; up to 35% of a row's probability" in sk.diff(a, b, kind="logits").summary
    assert sk.diff(a, a, kind="logits").summary == "All 4 entries are equal."


def test_the_first_line_says_that_mask_values_were_taken_as_equal():
    assert "a mask value in 1 place" in sk.diff(F32([-6e4, -6.2e4, -65500]), F32([-6e4, -6.2e4, -np.inf])).summary


def test_a_result_that_was_rounded_for_printing_fails_with_advice():
    x, printed = np.array([2.0, 1.0, 0.1]), np.array([0.659, 0.242, 0.099])
    verdict = sk.check(x, printed)
    assert not verdict and sk.check(x, printed, atol=float(verdict.notes[-1].rpartition("an atol of ")[2]))
    assert not any("last digit" in note for note in sk.check(x, np.array([0.657, 0.244, 0.099])).notes)
