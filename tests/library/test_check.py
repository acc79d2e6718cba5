"""`sk.check`: its verdicts, its statistics, and that neither depends on tiles or layouts."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import softmaxkit as sk
from softmaxkit.layouts import LAYOUTS, Blocking
from softmaxkit.sources import InMemory, everything
from support.faults_corpus import check, random_problem
from support.faults_kernel import Kernel
from support.sampling import mostly_long

SMALL = 1 << 20
INDEPENDENT = {"backend": "reference"}  # `check` judges large tensors by the native kernels


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * 3


def test_right_results_pass_with_any_options():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        case = random_problem(rng)
        if case.x.size <= 1 << 14 or seed < 30:  # larger ones compile kernels of their own
            assert (verdict := check(case, Kernel(case, rng).run())), (seed, str(verdict))


@mostly_long("order", ["C", "F"], quick=1)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((7, 9), -1), ((300, 701), -1), ((701, 300), 0), ((50_000, 3), 1), ((50_000, 3), 0), ((30, 40, 50), (0, 2))],
)
def test_one_wrong_entry_is_found_in_any_tiling(shape, axis, order):
    x = normal(*shape)
    y, at = np.array(sk.softmax(x, axis, **INDEPENDENT), order=order), tuple(length - 2 for length in shape)
    assert sk.check(x, y, axis, max_memory=SMALL, threads=2)
    right = float(y[at])
    y[at] *= 1.01
    for keywords in ({}, {"max_memory": SMALL, "threads": 2}):
        errors = sk.check(x, y, axis, **keywords).errors
        assert (errors.failing_rows, errors.failing_entries, errors.entries) == (1, 1, x.size)
        assert errors.worst[0].at == at and errors.worst[0].expected == pytest.approx(right, 1e-5, abs=0)
        assert [(cluster.first, cluster.last) for cluster in errors.clusters] == [(index, index) for index in at]
        assert errors.relative.max == pytest.approx(0.01, 1e-3)


@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
def test_masked_gradients_of_rows_larger_than_the_budget(op):
    x, dy, lengths = normal(3, 100_000), normal(3, 100_000, seed=1), np.array([100_000, 0, 777])
    problem = {"lengths": lengths, "scale": 0.5, "from_logits": True}
    dx = (sk.softmax_backward if op == "softmax" else sk.log_softmax_backward)(x, dy, **problem, **INDEPENDENT)
    assert sk.check(x, dx, op=op, grad=dy, max_memory=SMALL, **problem).empty_rows == (1, 0)
    assert sk.check(x, dx, op=op, grad=dy, max_memory=SMALL, **problem)
    dx[2, 90_000] = 1e-6
    assert sk.check(x, dx, op=op, grad=dy, max_memory=SMALL, **problem).errors.failing_entries == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_a_correctly_rounded_result_is_within_half_a_unit(dtype):
    x = normal(20, 50).astype(dtype)
    errors = sk.check(x, sk.softmax(x, out_dtype="f64").astype(dtype)).errors
    assert 0.45 < errors.ulps.max < 0.501 and 0.2 < errors.ulps.p50 < 0.3
    assert errors.histogram[0].entries >= errors.sampled - 1 == x.size - 1


def test_patterns_and_dropped_mass_are_counted():
    x, mask = normal(5, 8), np.arange(8) < 6
    x[4, 0] = np.nan
    y = sk.softmax(x, mask=mask)
    assert sk.check(x, y, mask=mask) and sk.check(x, y, mask=mask).nan_rows == 1
    y[0, 0], y[1, 1], y[2, 2], y[3, 7], y[4, 1] = np.nan, np.inf, 0, 0.25, 0.5
    verdict = sk.check(x, y, mask=mask)
    assert verdict.errors.unexpected == {"nan": 1, "infinity": 1, "finite": 1, "zero": 1}
    assert verdict.row_sums.dropped_mass == 0.25 and verdict.errors.failing_rows == 5
    with pytest.raises(sk.MismatchError, match=r"FAIL: 5 of 40 entries(.|\n)*at \[0, 0\]"):
        verdict.raise_if_failed()


def test_a_row_can_fail_by_its_sum_alone():
    x = normal(2, 1000)
    verdict = sk.check(x, sk.softmax(x) * np.float32(1.06), compute="bf16")
    assert not verdict and verdict.errors.failing_entries == 0 and "sum is off in 2 of 2 rows" in verdict.summary


def test_scores_filled_with_the_lowest_number_pass_nothing_wrong():
    x = normal(4, 10)
    x[:, 5:] = np.finfo(np.float32).min
    assert sk.check(x, sk.softmax(x)) and not sk.check(x, np.full_like(x, 0.1))


@pytest.mark.parametrize(
    ("fill", "accepted"), [(0, {None, "zero"}), (0.25, {None, "uniform"}), (np.nan, {"nan"}), (0.3, set())]
)
def test_empty_rows(fill, accepted):
    x, mask = normal(3, 4), np.array([[True], [False], [True]])
    y = sk.softmax(x)
    y[1] = fill
    policies = (None, "zero", "nan", "uniform", "ignore")
    assert {one for one in policies if sk.check(x, y, mask=mask, empty_rows=one)} == accepted | {"ignore"}


@pytest.mark.parametrize("shape", [(2, 5, 6), (2, 3, 5, 6)])
def test_rows_leaves_out_padding(shape):
    x, rows = normal(*shape), np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    y = sk.softmax(x)
    y[1, ..., :2, :] = np.nan
    verdict = sk.check(x, y, rows=rows)
    assert verdict and verdict.errors.skipped_rows == np.isnan(y[..., 0]).sum() and verdict.errors.ulps.max < 16
    assert not sk.check(x, y, rows=rows[::-1])


def test_explicit_tolerances_replace_the_bound():
    x = normal(4, 10)
    y = sk.softmax(x) * np.float32(1.001)
    assert [bool(sk.check(x, y, **one)) for one in ({}, {"rtol": 5e-4}, {"rtol": 2e-3}, {"atol": 2e-3})] == [0, 0, 1, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocked_layouts_are_judged_on_logical_axes(layout):
    x, mask = normal(2, 19, 5, 3), np.arange(19)[:, None, None] != 4
    y = sk.softmax(x, 1, mask=mask)

    def verdict():
        blocked = (Blocking(*LAYOUTS[layout], 19).stored(InMemory(array)) for array in (x, y))
        return sk.check(*(one.read(everything(one.shape)) for one in blocked), 1, mask=mask, layout=layout, channels=19)

    assert verdict()
    y[1, 17, 2, 1] *= 2
    assert verdict().errors.worst[0].at == (1, 17, 2, 1)


def test_a_pass_says_what_was_not_exercised():
    x = normal(64, 64)
    assert len(sk.check(x, sk.softmax(x, causal=True), causal=True).unexercised) == 5
    x = normal(5, 3) + np.float32([[0], [0], [200], [-200], [0]])
    assert sk.check(x, sk.softmax(x, causal="bottom-right"), causal="bottom-right").unexercised == ()


@pytest.mark.parametrize(
    ("x", "observed", "keywords", "message"),
    [
        (normal(2, 3), normal(3, 2), {}, r"order \[1, 0\]"),
        (normal(0, 3), normal(0, 3), {}, "nothing to compare"),
        (normal(2, 3), normal(2, 3), {"rows": [False, False]}, "nothing was compared"),
        (normal(2, 3), normal(2, 3), {"mask": False, "empty_rows": "ignore"}, "nothing was compared"),
        (normal(2, 3), normal(2, 3), {"rows": [1, 1, 1]}, "one per row"),
        (normal(2, 3), normal(2, 3), {"rows": [1, 2]}, "has only 0 and 1"),
        (normal(2, 3), normal(2, 3) > 0, {}, "must hold floats"),
        (normal(2, 3), normal(2, 3), {"rtol": float("nan")}, "rtol"),
    ],
)
def test_refusals(x, observed, keywords, message):
    with pytest.raises(sk.InputError, match=message):
        sk.check(x, observed, **keywords)


def test_importing_the_library_leaves_verifying_for_later():
    program = "import sys, softmaxkit; sys.exit('softmaxkit.verify' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
def test_rounded_logits_may_move_mass_to_a_sink(op):
    x, sinks = normal(2000, 3) + np.float32(300), normal(2000, seed=1) * 5 + np.float32(90)
    y = (sk.softmax if op == "softmax" else sk.log_softmax)(x * np.float32(0.3), sinks=sinks)
    assert sk.check(x, y, op=op, scale=0.3, sinks=sinks)
    assert not sk.check(x, y, op=op, scale=0.3, sinks=sinks + np.float32(0.01))
