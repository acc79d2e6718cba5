"""Each memory pattern and job of the cuda backend, against PyTorch in float64."""

from contextlib import nullcontext
from unittest import mock

import mpmath
import numpy as np
import pytest

import softmaxkit as sk
from softmaxkit.dtypes import FLOATS, OUTPUTS
from softmaxkit.layouts import LAYOUTS
from support import backends, gpu, oracles
from support.cases import FUNCTIONS, Case, random_case
from support.sampling import mostly_long, seeds

OPS = ["softmax", "log-softmax"]
BOUNDS = {"f16": 0.55, "bf16": 0.55, "f32": 8.0, "f64": 8.0}
SPLIT = {"reduce", "apply"}
# A shape, its axes, and the pattern and jobs that it gets with tiny patches.
WALKS = {
    "short": ((5, 41, 10), (2,), "short", {"resident"}),
    "rows": ((2, 3, 37), (2,), "rows", {"resident"}),
    "online": ((2, 601), (1,), "rows", {"online"}),
    "split": ((2, 601), (1,), "rows", SPLIT),
    "split axes apart": ((12, 2, 45), (0, 2), "rows", SPLIT),
    "columns": ((2, 7, 45), (1,), "columns", {"resident"}),
    "online columns": ((139, 19), (0,), "columns", {"online"}),
    "split columns": ((139, 19), (0,), "columns", SPLIT),
}


@pytest.fixture(autouse=True)
def launches():
    backends.require("cuda")
    with gpu.watching() as seen:
        yield seen


def walked(launches):
    return {plan.pattern for _, plan in launches}, {job for job, _ in launches}


@pytest.fixture(params=WALKS)
def walk(request, launches):
    shape, axes, pattern, jobs = WALKS[request.param]
    with gpu.tiny_patches(split=jobs == SPLIT):
        yield shape, axes
    assert walked(launches) == ({pattern}, jobs)


@seeds(6)
def test_random_options_on_every_walk(walk, seed):
    case = random_case(seed + 100 * sum(walk[0]), *walk, relay=False)
    oracles.assert_matches(case, case.run(backend="cuda"))


@pytest.mark.parametrize("op", OPS)
def test_special_values_on_every_walk(walk, op):
    shape, axes = walk
    x = np.random.default_rng(0).normal(0, 4, shape).astype("f4")
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    first, second = (rows[index] for index in list(np.ndindex(rows.shape[: -len(axes)]))[:2])
    for early, late in [(-np.inf, -np.inf), (-np.inf, 1.0), (0.0, np.nan), (0.0, np.inf), (-3e38, 3e38)]:
        first[...], second[...] = early, late
        first.flat[-1], second.flat[-1] = late, early
        result, expected = (FUNCTIONS[op, False](x, axes, backend=name) for name in ("cuda", "reference"))
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(
    ("shape", "axis", "pattern", "jobs"),
    [
        ((300, 32), 1, "short", {"resident"}),
        ((3, 33), 1, "rows", {"resident"}),
        ((2, 32768), 1, "rows", {"resident"}),
        ((2, 32769), 1, "rows", SPLIT),
        ((1024, 17), 0, "columns", {"resident"}),
        ((1025, 17), 0, "columns", SPLIT),
        pytest.param((400, 50257), 1, "rows", {"online"}, marks=gpu.needs_gpu),
        pytest.param((2, 5_000_001), 1, "rows", SPLIT, marks=gpu.needs_gpu),
        pytest.param((4, 1500, 3200), 1, "columns", {"online"}, marks=gpu.needs_gpu),
    ],
)
def test_either_side_of_the_real_thresholds(launches, shape, axis, pattern, jobs):
    case = Case("softmax", np.random.default_rng(0).normal(0, 4, shape).astype("f4"), None, (axis,), {})
    oracles.assert_matches(case, case.run(backend="cuda"))
    assert walked(launches) == ({pattern}, jobs)


@pytest.mark.parametrize("split", [False, True])
def test_64_bit_indices(launches, split):
    with gpu.tiny_patches(split), mock.patch.object(gpu.plan, "LARGEST_NARROW", 0):
        for seed, (shape, axes, *_) in enumerate(WALKS.values()):
            case = random_case(seed, shape, axes)
            oracles.assert_matches(case, case.run(backend="cuda"))
    assert {(plan.fixed.wide_indices, plan.fixed.wide_offsets) for _, plan in launches} == {(True, True)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [1, 3])
def test_blocked_layouts(layout, axis):
    (lanes, block_axis), channels = LAYOUTS[layout], 21

    def blocked(logical, fill):
        padded = np.full((2, -(-channels // lanes) * lanes, 3, 5), fill, logical.dtype)
        padded[:, :channels] = logical
        return np.moveaxis(padded.reshape(2, -1, lanes, 3, 5), (1, 2), (block_axis, -1)).copy()

    rng = np.random.default_rng(0)
    x, mask = rng.normal(0, 4, (2, channels, 3, 5)).astype("f4"), rng.random((2, channels, 3, 5)) < 0.8
    expected = blocked(sk.log_softmax(x, axis, mask=mask, backend="reference"), 0)
    keywords = {"mask": mask, "layout": layout, "channels": channels, "backend": "cuda"}
    np.testing.assert_allclose(sk.log_softmax(blocked(x, np.nan), axis, **keywords), expected, rtol=1e-6)
    on_device = sk.log_softmax(gpu.to_tensor(blocked(x, np.nan)), axis, **keywords)
    np.testing.assert_allclose(on_device.cpu(), expected, rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in FLOATS if name.startswith("f8")])
def test_every_fp8_value(name):
    x = np.zeros((256, 2), np.uint8)
    x[:, 0] = np.arange(256)
    x = x.view(FLOATS[name])
    expected = sk.log_softmax(x.astype("f4"), backend="reference")
    np.testing.assert_allclose(sk.log_softmax(x, out_dtype="f4", backend="cuda"), expected, rtol=1e-6, atol=1e-37)


@mostly_long("dtype", ["f32", "bf16", "f16"], quick=1)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("length", [10, 300])
def test_error_bounds_for_any_spread_and_offset(op, dtype, length):
    rng = np.random.default_rng(0)
    rows = [rng.normal(offset, spread, length) for spread in (0.01, 4, 30) for offset in (0, -100, 8150, -3e4)]
    x, dy = np.array(rows).astype(OUTPUTS[dtype]), rng.normal(size=(len(rows), length)).astype(OUTPUTS[dtype])
    forward = Case(op, x, None, (1,), {})
    cases = [forward, forward._replace(x=forward.run(), dy=dy), Case(op, x, dy, (1,), {"from_logits": True})]
    with gpu.tiny_patches(split=dtype == "f32") if length > 32 else nullcontext():
        for case in cases:
            exact, size, _ = oracles.expected(case)
            if case is forward:  # PyTorch rounds away the logarithm of a row's winner
                exact = case._replace(x=x.astype("f8")).run(backend="reference")
                size = abs(exact)
            assert oracles.error_in_eps(case.run(backend="cuda"), exact, size) <= BOUNDS[dtype], case


@pytest.mark.parametrize("split", [False, True])
def test_error_does_not_grow_along_a_flat_row(split):
    x = np.full((1, 12_000), 0.3, "f4")
    x[0, 0] = 7.3
    exact = sk.softmax(x.astype("f8"), backend="reference")
    with gpu.tiny_patches(split):
        assert oracles.error_in_eps(sk.softmax(x, backend="cuda"), exact, exact) <= BOUNDS["f32"]


@pytest.mark.parametrize("length", [5, 400])
def test_f64_against_mpmath(length):
    rng = np.random.default_rng(0)
    x = np.array([rng.normal(offset, spread, length) for offset, spread in [(0, 4), (8000, 60), (1e9, 4)]])
    with gpu.tiny_patches(split=True):
        results = sk.softmax(x, backend="cuda"), sk.log_softmax(x, backend="cuda")
    with mpmath.workdps(400):  # a winner's logarithm can be as small as 1e-300
        for row, probabilities, logarithms in zip(x, *results, strict=True):
            shifted = [mpmath.mpf(value) - mpmath.mpf(row.max()) for value in row]
            log_total = mpmath.log(mpmath.fsum(map(mpmath.exp, shifted)))
            for value, probability, logarithm in zip(shifted, probabilities, logarithms, strict=True):
                for observed, exact in ((probability, mpmath.exp(value - log_total)), (logarithm, value - log_total)):
                    assert abs(mpmath.mpf(observed) - exact) <= BOUNDS["f64"] * 2.0**-52 * abs(exact)
