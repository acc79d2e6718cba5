"""Generated sweeps give what the NumPy interpreter gives."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import softmaxkit as sk
from softmaxkit.jit import interpreter, sweeps
from softmaxkit.jit.expressions import Term
from softmaxkit.operations import OPERATIONS
from softmaxkit.verify.bound import allowance, judging
from softmaxkit.verify.comparing import shares, slabs
from softmaxkit.verify.diff import rules
from support.tensors import logits

pytestmark = pytest.mark.levels

PLAIN = allowance.BoundForm(OPERATIONS["softmax"], False, True, False, False, False, False, False, False, True)
FULL = PLAIN._replace(drops=True, biased=True, capped=True, rounds_logits=True, unusual=True, takes_uniform=True)
LOGITS = rules.DiffForm("logits", False, False, True, True, False)
FORMULAS = [
    (allowance.find_peak, FULL),
    (allowance.weigh, FULL),
    (allowance.sum_gradient, FULL._replace(backward=True)),
    (judging.measure, PLAIN),
    (judging.measure, FULL._replace(operation=OPERATIONS["log-softmax"])),
    (judging.measure, FULL._replace(backward=True, accumulates=True)),
    (shares.counts, None),
    (rules.find_sizes, None),
    (rules.find_levels, None),
    (rules.descend, LOGITS),
    (rules.measure, LOGITS._replace(kind="values", by_rows=True)),
    (rules.measure, LOGITS._replace(kind="probabilities", by_kl=True)),
    (rules.measure, LOGITS),
]
SHAPES = [(3, 16, 1), (5, 17, 1), (2, 103, 1), (2, 1, 16), (2, 19, 21)]


def both(formula, case, shape, make):
    signature, rng = interpreter.signature_of(formula, case), np.random.default_rng(shape)
    entries = {name: rng.random(shape) < 0.7 if name == "kept" else make(rng, shape) for name in signature.entries}
    rows = {name: rng.uniform(1, 2, shape[0] * shape[2]) for name in signature.rows}
    numbers = {name: rng.uniform(0.01, 0.1) for name in signature.numbers}
    generated = sweeps.evaluate(formula, case, signature, shape, entries, rows, numbers)
    return generated, interpreter.evaluate(formula, case, shape, entries, rows, numbers)


def with_specials(rng, shape):
    values = rng.random(shape, np.float32)
    values.flat[rng.integers(values.size, size=4)] = [np.nan, np.inf, -np.inf, 0]
    return values


def coinciding(rng, shape):
    """Some terms count only where specials meet each other, or a share above 1."""
    return rng.choice(np.float32([np.nan, np.inf, -np.inf, 0, 0.5, 3]), shape)


@pytest.mark.parametrize("make", [with_specials, coinciding])
@pytest.mark.parametrize(("formula", "case"), FORMULAS)
def test_every_formula_along_and_across_rows(formula, case, make):
    for shape in SHAPES:
        generated, interpreted = both(formula, case, shape, make)
        assert generated.keys() == interpreted.keys()
        for name, values in interpreted.items():
            rtol = 1e-6 if values.dtype == np.float32 else 1e-10
            np.testing.assert_allclose(generated[name], values, rtol, 1e-14, err_msg=f"{name} {shape}")


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "f8", "i1", "u2", "i4", "u8"])
def test_every_stored_type(dtype):
    def make(rng, shape):
        if np.dtype(dtype).kind in "iu":  # signed and unsigned differ only where the top bit is set
            return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        return rng.uniform(-100, 100, shape).astype(dtype)

    generated, interpreted = both(lambda at: {"x": Term("wide", at.entry("x"))}, None, (9, 37, 1), make)
    np.testing.assert_array_equal(generated["x"], interpreted["x"])


def in_f64(judge):
    evaluate, asked = slabs.Slab.evaluate, []

    def wide(*arguments, narrow=False):
        asked.append(narrow)
        return evaluate(*arguments)

    with mock.patch.object(slabs.Slab, "evaluate", wide):
        result = judge()
    assert any(asked)
    return result


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
def test_screening_in_f32_gives_the_figures_of_f64(op, dtype, axis):
    x = (logits(70, 301) * 8).astype(dtype)
    y = (sk.softmax if op == "softmax" else sk.log_softmax)(x, axis, scale=0.7)
    other = (y.astype("f8") * (1 + logits(70, 301) * 1e-6)).astype("f4")
    for judge in (lambda: sk.check(x, y, axis, op=op, scale=0.7), lambda: sk.diff(y, other)):
        narrow, wide = judge(), in_f64(judge)
        assert narrow.passed
        figures = [(one.errors.worst_share, one.errors.largest_error, *one.errors.ulps) for one in (narrow, wide)]
        np.testing.assert_allclose(*figures, rtol=1e-3)


def test_an_allowance_that_overflows_f32_is_confirmed_in_f64():
    y, dy = np.full((200, 100), 0.01, "f4"), np.full((200, 100), 3e38, "f4")
    assert sk.check(y, np.zeros_like(y), grad=dy)
    assert not sk.check(y, np.full_like(y, 1e36), grad=dy)
