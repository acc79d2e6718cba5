"""Precision that is found in the values, and the habits that are right."""

import ml_dtypes
import numpy as np
import pytest

import softmaxkit as sk

BF16, F32 = ml_dtypes.bfloat16, np.float32
RNG = np.random.default_rng(0)
X = RNG.normal(0, 9, (2, 4, 30, 77)).astype(F32)


def through(values, dtype):
    return values.astype(dtype).astype(F32)


@pytest.mark.parametrize(("dtype", "name"), [(BF16, "bf16"), (np.float16, "f16")])
def test_narrow_tensors_saved_as_f32_pass_only_together(dtype, name):
    verdict = sk.check(through(X, dtype), through(sk.softmax(X.astype(dtype)), dtype))
    assert verdict and verdict.precision == name and "saved as f32" in verdict.notes[0]
    assert sk.check(X, through(sk.softmax(X), dtype)).causes[0].id == "low-precision"


def test_one_value_off_the_grid_ends_the_habit():
    x, y = through(X, BF16), through(sk.softmax(X.astype(BF16)), BF16)
    y[1, 2, 17, 40] *= F32(1.001)
    assert not sk.check(x, y)


@pytest.mark.parametrize(
    ("name", "coarsen"),
    [
        ("bf16", lambda y: through(y, BF16)),
        ("steps of 1/256", lambda y: np.round(y * 256) / 256),
        ("4 decimals", lambda y: np.round(y.astype(float), 4).astype(F32)),
    ],
)
def test_a_fault_is_diagnosed_at_the_precision_found(name, coarsen):
    verdict = sk.check(X, coarsen(sk.softmax(X, scale=0.125)))
    assert (verdict.precision, verdict.causes[0].parameters["scale"]) == (name, pytest.approx(0.125, 0.01))


@pytest.mark.parametrize("operation", [sk.softmax, sk.log_softmax])
def test_no_grid_is_seen_in_full_values(operation):
    flat = RNG.normal(0, 0.1, (2, 1000)).astype(F32)
    assert sk.check(flat, operation(flat) * F32(1.01), op=operation.__name__.replace("_", "-")).precision == "f32"


def test_scores_scaled_in_their_own_type_pass_and_widen_nothing():
    scores, scale = (X * 3).astype(BF16), 128**-0.5
    eager = sk.softmax((scores.astype(F32) * F32(scale)).astype(BF16))
    verdict = sk.check(scores, eager, scale=scale)
    assert verdict and "eager" in verdict.notes[0]
    noisy = sk.softmax(scores.astype(F32) * F32(scale) + RNG.normal(0, 0.02, X.shape).astype(F32), out_dtype="bf16")
    assert not sk.check(scores, noisy, scale=scale)


def test_a_wider_intermediate_passes_only_while_the_saved_logits_are_fine_enough():
    fine, coarse = (sk.check(x.astype(np.float16), sk.softmax(x, scale=0.125), scale=0.125) for x in (X, X * 9))
    assert fine and "wider logits" in fine.notes[0]
    assert not coarse and "Save the logits as f32" in str(coarse)


@pytest.mark.parametrize(("length", "passes"), [(8000, True), (2_000_000, False)])
def test_a_serial_sum_passes_until_it_loses_mass(length, passes):
    x = RNG.normal(0, 1, (2, length)).astype(F32)
    x[:, 0] = 16.5 if passes else 17.5
    terms = np.exp(x - x.max(1, keepdims=True))
    verdict = sk.check(x, terms / np.cumsum(terms, 1, F32)[:, -1:])
    assert verdict.passed == passes
    assert "one entry after another" in (verdict.notes[0] if passes else verdict.causes[0].summary)
