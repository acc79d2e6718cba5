"""The documented error bounds of `native`, for any row length, spread and offset."""

import mpmath
import numpy as np
import pytest

from softmaxkit.dtypes import OUTPUTS
from support.cases import FUNCTIONS
from support.oracles import error_in_eps
from support.sampling import mostly_long

pytestmark = pytest.mark.levels
BOUNDS = {"f16": 0.55, "bf16": 0.55, "f32": 8.0, "f64": 8.0}
OPS = ["softmax", "log-softmax"]


def exact_forward(op, x, exp=np.exp, log1p=np.log1p):
    """Rows lie along the last axis."""
    shifted = x - x.max(-1, keepdims=True)
    terms = exp(shifted)
    others = terms.copy()
    np.put_along_axis(others, shifted.argmax(-1)[..., None], 0, -1)
    rest = others.sum(-1, keepdims=True)
    return terms / (1 + rest) if op == "softmax" else shifted - log1p(rest)


def exact_backward(op, y, dy, exp=np.exp):
    if op == "softmax":
        return y * (dy - (y * dy).sum(-1, keepdims=True)), y * (abs(dy) + (y * abs(dy)).sum(-1, keepdims=True))
    return dy - exp(y) * dy.sum(-1, keepdims=True), abs(dy) + exp(y) * abs(dy).sum(-1, keepdims=True)


def along_last(function, axis, *tensors, **keywords):
    """Runs with the rows laid along `axis` in memory."""
    laid = [np.ascontiguousarray(np.moveaxis(tensor, -1, axis)) for tensor in tensors]
    return np.moveaxis(function(*laid, axis, **keywords), axis, -1)


def worst_errors(op, x, dy, axis):
    wide_x, wide_dy = x.astype(np.float64), dy.astype(np.float64)
    y, exact = along_last(FUNCTIONS[op, False], axis, x), exact_forward(op, wide_x)
    dx = along_last(FUNCTIONS[op, True], axis, y, dy)
    from_logits = along_last(FUNCTIONS[op, True], axis, x, dy, from_logits=True)
    return (
        error_in_eps(y, exact, abs(exact)),
        error_in_eps(dx, *exact_backward(op, y.astype(np.float64), wide_dy)),
        error_in_eps(from_logits, *exact_backward(op, exact, wide_dy)),
    )


@pytest.mark.parametrize("axis", [-1, 0])
@mostly_long("dtype", ["f32", "bf16", "f16"], quick=1)
@pytest.mark.parametrize("op", OPS)
def test_any_spread_and_offset(op, dtype, axis):
    rng = np.random.default_rng(0)
    for length in (2, 10, 197, 5000):
        for spread in (0.01, 4, 30):
            for offset in (0, -100, 8150, -3e4):
                x, dy = (
                    rng.normal(offset, spread, (40_000 // length, length)),
                    rng.normal(size=(40_000 // length, length)),
                )
                errors = worst_errors(op, x.astype(OUTPUTS[dtype]), dy.astype(OUTPUTS[dtype]), axis)
                assert max(errors) <= BOUNDS[dtype], (length, spread, offset, errors)


@pytest.mark.parametrize(("shape", "axis"), [((1, 3_000_001), -1), ((3, 700_000), 0), ((16, 150_000), 0)])
@pytest.mark.parametrize("op", OPS)
def test_long_flat_rows_where_rounding_errors_all_lean_one_way(op, shape, axis):
    for winner in (0.3, 17.3):
        x, dy = np.full(shape, 0.3, "f4"), np.full(shape, 0.1, "f4")
        x[:, 0] = winner
        assert max(worst_errors(op, x, dy, axis)) <= BOUNDS["f32"]


@pytest.mark.parametrize("op", OPS)
def test_f64_against_mpmath(op):
    rng, exactly = np.random.default_rng(0), np.vectorize(mpmath.mpf, [object])
    exp, log1p = np.vectorize(mpmath.exp, [object]), np.vectorize(mpmath.log1p, [object])

    def worst(observed, exact, size):
        assert not np.isnan(observed).any()  # the maximum of objects passes over NaN
        return float(((abs(exactly(observed) - exact) - 2 * np.finfo("f8").tiny) / size).max()) * 2**52

    with mpmath.workdps(40):
        for length, spread, offset in [
            (2, 4, 0),
            (3, 200, 0),
            (10, 1, -100),
            (67, 150, 8000),
            (600, 4, 1e9),
            (3000, 0, 0.3),
        ]:
            x, dy = (
                rng.normal(offset, spread, (3000 // length, length)),
                rng.normal(size=(3000 // length, length)),
            )
            y, exact = FUNCTIONS[op, False](x), exact_forward(op, exactly(x), exp, log1p)
            assert worst(y, exact, abs(exact)) <= BOUNDS["f64"]
            gradient, size = exact_backward(op, exactly(y), exactly(dy), exp)
            assert worst(FUNCTIONS[op, True](y, dy), gradient, size + mpmath.mpf(10) ** -400) <= BOUNDS["f64"]
