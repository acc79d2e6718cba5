"""The pattern of a failure, and where it lies."""

import numpy as np
import pytest

import softmaxkit as sk
from softmaxkit.verify.records import spelt

RNG = np.random.default_rng(0)
X = RNG.normal(0, 2, (2, 9, 8, 128)).astype(np.float32)
Y = sk.softmax(X, backend="reference")
KEYS = np.arange(128)


def normalised(terms):
    return (terms / terms.sum(-1, keepdims=True)).astype(np.float32)


def factors(*shape):
    return RNG.uniform(0.5, 2, shape).astype(np.float32)


RESULTS = {
    "non-finite": np.where(X > 6, np.nan, Y),
    "support": np.where(Y < 1e-4, 0, Y),
    "misplaced": Y[:, :, [1, 0, 3, 2, 5, 4, 7, 6]],
    "row-factor": Y * factors(2, 9, 8, 1),
    "block-factor": Y * np.repeat(factors(2, 9, 8, 8), 16, -1),
    "by-logit": normalised(np.exp(X + 0.1 * np.sin(X / 2))),
    "by-position": normalised(np.exp(X + 0.3 * np.sin(KEYS / 9))),
    "scattered": Y * factors(*X.shape),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_each_kind_is_told_without_a_cause(kind):
    verdict = sk.check(X, RESULTS[kind])
    assert verdict.pattern.kind == kind
    assert not verdict.causes and verdict.pattern.look_at in str(verdict)


@pytest.mark.parametrize("kind", ["non-finite", "misplaced", "row-factor", "block-factor", "scattered"])
def test_diff_has_patterns_too(kind):
    assert sk.diff(Y, RESULTS[kind]).pattern.kind == kind


def test_the_summary_gives_the_width_or_the_row():
    assert "block of 16" in sk.check(X, RESULTS["block-factor"]).pattern.summary
    assert "holds that of" in sk.check(X, RESULTS["misplaced"]).pattern.summary


def test_a_gradient_whose_sum_is_wrong_has_a_row_factor():
    dy = RNG.normal(size=X.shape).astype(np.float32)
    assert sk.check(Y, Y * (dy - factors(2, 9, 8, 1)), grad=dy).pattern.kind == "row-factor"


def test_values_that_are_only_drawn_alike_are_not_misplaced():
    other = sk.softmax(RNG.normal(0, 2, X.shape).astype(np.float32))
    assert sk.check(X, other).pattern.kind == "scattered"


def test_where_gives_exact_ranges_and_periods():
    heads = np.isin(np.arange(9), [1, 2, 3, 5, 6, 7])[:, None, None]
    where = sk.check(X, np.where(heads & (KEYS % 32 >= 28), 2 * Y, Y)).pattern.where
    assert spelt(where) == "heads 1-3, 5-7 (0, 4, 8 pass); keys 28-31 of every 32"
    assert (where[1].ranges, where[3].period) == (((1, 3), (5, 7)), 32)


def test_a_pass_has_none_and_every_failure_has_one():
    assert sk.check(X, Y).pattern is None and sk.diff(Y, Y).pattern is None
    nans = np.full((3, 4), np.nan)
    failures = sk.check(nans, nans), sk.diff(nans, nans), sk.diff(X, X[0])
    assert [failure.pattern.kind for failure in failures] == ["non-finite", "non-finite", "misplaced"]


def test_the_raised_error_names_the_case_and_carries_the_fix():
    with pytest.raises(sk.MismatchError, match=r"(?s)softmax of f32 \[2, 9, 8, 128\]: FAIL.*fix: Multiply"):
        sk.check(X, Y, scale=0.5).raise_if_failed()
