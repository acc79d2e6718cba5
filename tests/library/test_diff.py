"""`sk.diff`: its default rule, and its measures against SciPy."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax

import softmaxkit as sk

SMALL = {"max_memory": 1 << 20, "threads": 2}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * 3


@pytest.mark.parametrize("size", [1e-20, 1e-6, 1.0, 1e12])
def test_the_default_follows_the_tensors_magnitude(size):
    a = normal(30, 40) * np.float32(size)
    noise = np.sign(normal(30, 40, seed=1)) * np.median(abs(a)) * np.finfo(np.float32).eps
    assert sk.diff(a, a + 800 * noise)
    assert not sk.diff(a, a + 1500 * noise) and not sk.diff(a, np.zeros_like(a))
    assert sk.diff(a, a + 2500 * noise, slack=3) and not sk.diff(a, a + 4000 * noise, slack=3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_the_default_follows_the_coarser_type(dtype):
    a = normal(30, 40)
    rounded = a.astype(dtype)
    assert sk.diff(a, rounded) and sk.diff(rounded, a)
    widened = sk.diff(a, rounded.astype(np.float32))
    if rounded.itemsize == 1:  # So few bits are wrong unless the dtype says so.
        assert not widened and "f8e5m2 can hold" in widened.notes[0]
    else:
        assert widened and widened.precision == sk.diff(a, rounded).precision and "saved as f32" in widened.notes[0]
    assert not sk.diff(a, (a * 0.6).astype(dtype)) and not sk.diff(a, (a * 0.6).astype(dtype).astype(np.float32))


@pytest.mark.parametrize("fill", [-np.inf, -65504.0, np.finfo(np.float32).min])
def test_fills_are_equal_and_stay_out_of_the_magnitude(fill):
    a, b = normal(4, 9), normal(4, 9)
    a[:, 5:], b[:, 5:] = fill, ml_dtypes.finfo(ml_dtypes.bfloat16).min
    assert sk.diff(a, b).magnitude == np.sort(abs(a[:, :5]), None)[9] and sk.diff(a, b)
    b[0, 0] += 0.01
    b[1, 7] = 0
    assert sk.diff(a, b).errors.failing_entries == 2


def test_only_matching_infinities_and_nans_are_equal():
    special = [np.inf, -np.inf, np.nan, 1.0]
    assert [[sk.diff([a, 2], [b, 2]).passed for a in special] for b in special] == np.eye(4, dtype=bool).tolist()
    assert "both hold NaN in 1 place" in sk.diff(special, special).summary


def test_integers_are_exact():
    a = np.arange(20_000) + 2**60
    assert sk.diff(a, a.copy()) and sk.diff(a, a + (a % 20_000 == 7)).errors.failing_entries == 1
    assert sk.diff([1, 2], [1, 3], atol=1) and not sk.diff([True], [False])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(200_001,), (500, 301), (40_000, 3), (9, 70, 71)])
def test_one_wrong_entry_is_found_in_any_tiling(shape, order):
    a, at = normal(*shape), tuple(length - 1 for length in shape)
    b = np.array(a, ">f4", order=order)
    assert sk.diff(a, b, **SMALL)
    b[at] += 0.001
    errors = sk.diff(a, b, **SMALL).errors
    assert errors.failing_entries == 1 and [spot.at for spot in errors.worst] == [at]


def test_a_transpose_is_pointed_out():
    a = normal(2, 3, 4, 5)
    found = sk.diff(a, a.transpose(0, 2, 3, 1))
    assert not found and found.transpose == (0, 3, 1, 2) and "values match" in found.summary
    assert "still differ" in sk.diff(a, a.reshape(2, 4, 5, 3)).summary
    assert sk.diff(a, a.ravel()).transpose is None


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
@pytest.mark.parametrize(
    ("shape", "axis", "limits"), [((100, 50), 1, {}), ((300, 100), 0, {}), ((2, 60_000), 1, SMALL)]
)
def test_measures_agree_with_scipy(kind, shape, axis, limits):
    a = normal(*shape).astype(np.float64)
    b = a + 0.2 * normal(*shape, seed=1)
    p, q = softmax(a, axis), softmax(b, axis)
    pair, kl = (a, b) if kind == "logits" else (p, q), rel_entr(p, q).sum(axis)
    found = sk.diff(*pair, axis, kind=kind, **limits).distributions
    assert found.kl == pytest.approx(np.percentile(kl, [50, 90, 99, 100], method="inverted_cdf"))
    assert found.total_variation.max == pytest.approx(abs(p - q).sum(axis).max() / 2)
    assert found.top_1 == np.mean(a.argmax(axis) == b.argmax(axis))
    in_a, in_b = (np.argsort(np.argsort(-side, axis), axis) < 5 for side in (a, b))
    assert found.top_k == pytest.approx((in_a & in_b).sum(axis).mean() / 5)
    assert sk.diff(*pair, axis, kind=kind, max_kl=1.01 * kl.max(), **limits)
    assert sk.diff(*pair, axis, kind=kind, max_kl=0.9999 * kl.max(), **limits).errors.failing_rows == 1


def test_ties_agree():
    found = sk.diff([[5.0, 5, 3, 3, 0]], [[4.0, 5, 2, 3, 0]], kind="logits", top_k=3).distributions
    assert (found.top_1, found.top_k) == (1, 1)


def test_logits_may_be_shifted_and_masked_with_any_fill():
    a = normal(6, 50)
    a[:, 40:], a[5] = -np.inf, -np.inf
    b = np.where(np.isinf(a), np.finfo(np.float32).min, a + 100 * normal(6, 1, seed=1))
    assert sk.diff(a, b, kind="logits") and sk.diff(a, b, kind="logits", max_kl=1e-6) and not sk.diff(a, b)
    assert sk.diff(a[:5], log_softmax(np.maximum(a[:5], -1e9), 1), kind="logits")
    b[0, 0] = np.nan
    assert not sk.diff(a, b, kind="logits") and not sk.diff(a, b, kind="logits", max_kl=100)


def test_lost_probability_shows_beside_a_confident_row():
    p = softmax(np.stack([normal(300_000) * 100, np.zeros(300_000, np.float32)]), 1)
    for factor in (0, 0.92, 1.5):
        q = p * np.float32([[1], [factor]])
        assert not sk.diff(p, q, kind="probabilities") and not sk.diff(p, q, kind="probabilities", max_kl=1e-3)


def test_rows_that_are_left_out_count_for_nothing():
    a, b, rows = normal(2, 3, 8), normal(2, 3, 8), [[0, 1, 1], [1, 1, 1]]
    a[0, 0] = 1e9
    found = sk.diff(a, b, kind="logits", rows=rows)
    assert found and found.errors.skipped_rows == 1 and found.magnitude < 20 and found.distributions.top_1 == 1


def test_a_blocked_tensor_against_its_dense_form():
    a, blocked = normal(2, 5, 3), np.full((2, 1, 3, 8), np.nan, np.float32)
    blocked[:, 0, :, :5] = a.transpose(0, 2, 1)
    assert sk.diff(a, blocked, layout="nchw8c", channels=5).errors.worst_share == 0


@pytest.mark.parametrize(
    ("a", "keywords", "message"),
    [
        (normal(0, 2), {}, "nothing to compare"),
        (normal(3, 2), {"kind": "probabilities"}, "no probabilities"),
        (normal(3, 1), {"kind": "logits"}, "have one entry"),
        (normal(3, 2), {"max_kl": 1}, "needs distributions"),
        (normal(3, 2), {"rows": [0, 0, 0]}, "nothing was compared"),
        (np.ones(2, complex), {}, "can't be compared"),
    ],
)
def test_refusals(a, keywords, message):
    with pytest.raises(sk.InputError, match=message):
        sk.diff(a, a, **keywords)


def test_a_few_large_values_do_not_excuse_the_small_ones():
    a = sk.softmax(normal(4, 50_000), out_dtype="bf16")
    assert not sk.diff(a, np.where(a < 0.01 * a.max(), 0, a).astype(a.dtype))


def test_far_bf16_logits_may_be_rounded_but_not_moved():
    exact = normal(20, 500) - 70
    a = exact.astype(ml_dtypes.bfloat16)
    lowered = (exact - 2 * (exact == exact.max(1, keepdims=True))).astype(a.dtype)
    assert sk.diff(exact, a, kind="logits") and not sk.diff(a, lowered, kind="logits")


BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("fills", [[-1250.0], [-442.0], [-1250.0, -2500.0], [30000.0]])
@pytest.mark.parametrize("kept", [0.03, 0.3, 0.6])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("shape", [(32, 32), (8, 300, 301)])
def test_fills_of_any_size_excuse_nothing(fills, kept, added, shape):
    rng = np.random.default_rng(0)
    keeps, fill = rng.random(shape) < kept, rng.choice(fills, shape)
    a, other = (np.where(keeps, normal(*shape, seed=seed), fill + added * normal(*shape)) for seed in (0, 1))
    assert sk.diff(a, a.astype(BF16))
    assert sk.diff(a, other.astype(BF16)).errors.failing_entries > 0.97 * keeps.sum()


@pytest.mark.parametrize("shape", [(64, 768), (5000, 4), (3,)])
@pytest.mark.parametrize("outlier", [3000, 3e38])
def test_an_outlier_channel_excuses_nothing(shape, outlier):
    a = normal(*shape)
    a[..., 1] = outlier * np.linspace(0.3, 1, a[..., 1].size).reshape(shape[:-1])
    zeroed = np.where(abs(a) < 6, 0, a)
    assert sk.diff(a, a.astype(BF16))
    assert sk.diff(a, zeroed.astype(BF16)).errors.failing_entries > 0.97 * (zeroed == 0).sum()


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_right_sums_of_products_pass_in_rows_of_any_size(dtype):
    x, w = normal(256, 512) * np.geomspace(1, 40, 256, dtype="f4")[:, None], normal(512, 512, seed=1) / 99
    narrow = x.astype(dtype).astype("f4") @ w.astype(dtype).astype("f4")
    assert sk.diff(x @ w, narrow.astype(dtype))


@pytest.mark.parametrize("kind", ["values", "probabilities"])
@pytest.mark.parametrize("factor", [0.988, 1.012, 1.02])
def test_a_small_common_factor_shows_in_the_slope(kind, factor):
    a = softmax(normal(64, 500) / 9, 1) if kind == "probabilities" else abs(normal(64, 500))
    found = sk.diff(a, (a * factor).astype(BF16), kind=kind)
    assert not found and found.slope == pytest.approx(factor, abs=2e-3)
    assert sk.diff(a, (a * factor).astype(BF16), kind=kind, slack=4) and sk.diff(a, a.astype(BF16), kind=kind)


def test_the_magnitude_of_a_sparse_tensor_is_found_in_any_order():
    a = np.zeros((3000, 700), np.float32)
    a[1234, :300] = normal(300)
    found = {sk.diff(np.array(a, order=order), a, **limits).magnitude for order in "CF" for limits in ({}, SMALL)}
    assert found == {float(np.sort(abs(a[1234, :300]))[149])}


@pytest.mark.parametrize(("constant", "dtype"), [(-1e9, "f4"), (-1e4, "f2"), (1000, BF16), (1e30, "f4"), (1e300, "f8")])
@pytest.mark.parametrize("length", [2, 1000])
def test_a_large_constant_is_not_every_distribution(constant, dtype, length):
    a, flat = normal(8, length), np.full((8, length), constant, dtype)
    assert not sk.diff(a, flat, kind="logits") and not sk.diff(flat, a, kind="logits")
    assert not sk.diff(a.astype("f8") + 100, flat, kind="logits")
    assert sk.diff(flat, np.zeros_like(flat), kind="logits")


def test_logits_with_a_shared_nan_may_still_be_shifted():
    a = normal(4, 50)
    a[0, 0], a[1, 1] = np.nan, np.inf
    assert "NaN in 1 place" in str(found := sk.diff(a, a + 1, kind="logits")) and found
    assert not sk.diff(a, np.where(np.isnan(a), -np.inf, a), kind="logits")


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
@pytest.mark.parametrize("settings", [{}, {"kind": "logits"}, {"kind": "logits", "max_kl": 1}, {"atol": 1}])
def test_nothing_finite_is_no_pass(value, settings):
    a = np.full((4, 50), value, np.float32)
    found = sk.diff(a, a, **settings)
    assert not found and found.summary.startswith("Nothing was compared")
    a[0] = 1
    assert sk.diff(a, a, **settings) and not sk.diff(a, a, rows=[0, 1, 1, 1], **settings)


@pytest.mark.parametrize("zero", [{"rtol": 0, "atol": 0}, {"slack": 0}])
@pytest.mark.parametrize("kind", ["values", "logits"])
@pytest.mark.parametrize("pair", [(-2e37, -3e38), (-65504, -np.inf), (-2000, -3000), (1e-45, 0), (3, 3.0000002)])
def test_a_tolerance_of_zero_means_equal(zero, kind, pair):
    a, b = (np.float32([0, -1, value]) for value in pair)
    assert sk.diff(a, a, kind=kind, **zero)
    assert not sk.diff(a, b, kind=kind, **zero) or (kind, pair) == ("logits", (1e-45, 0))  # lost in the shift


@pytest.mark.parametrize("large", [np.s_[:48], np.s_[:62], np.s_[:, :200]])
def test_a_majority_of_large_values_excuses_nothing(large):
    a = normal(64, 256)
    a[large] *= 1000
    b = np.zeros_like(a)
    b[large] = a[large]
    assert sk.diff(a, a.astype(BF16)) and not sk.diff(a.astype(BF16), b.astype(BF16))


def test_a_fill_that_varies_by_row_excuses_nothing():
    a, b = normal(64, 256), normal(64, 256, seed=1)
    a[:, 64:] = b[:, 64:] = -np.linspace(300, 900, 64)[:, None]
    assert not sk.diff(a.astype(BF16), b.astype(BF16))


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_logits_pass_against_their_own_rounding(dtype):
    a = normal(50, 9)
    a[:, :2] += 700
    assert sk.diff(a, a.astype(dtype), kind="logits") and sk.diff(a.astype(dtype), a, kind="logits")


def test_logits_far_below_a_shared_peak_still_count():
    a, b = normal(4, 8), normal(4, 8, seed=1)
    a[:, 0] = b[:, 0] = 2000
    assert not sk.diff(a, b, kind="logits")
    a[:, 1:] = b[:, 1:] = -1e4
    assert not sk.diff(a, b + np.float32([50, 0, 0, 0, 0, 0, 0, 0]), kind="logits")


@pytest.mark.parametrize("left", [0, np.finfo(np.float32).min])
def test_what_a_mask_leaves_of_nan_is_no_pass(left):
    a = np.where(np.tri(8, dtype=bool), np.nan, left).astype("f4")
    assert not sk.diff(a, a)


def test_two_dicts_are_matched_by_name():
    a = {"late": normal(3, 4), "layers": [normal(2, 2), {"k": normal(5)}], "none": None, "empty": normal(0, 3)}
    assert (found := sk.diff(a, dict(a))) and list(found.tensors) == ["late", "layers.0", "layers.1.k"]
    found = sk.diff(a, a | {"layers": [normal(2, 2), {"k": normal(5) + 1}], "extra": normal(1)})
    assert not found and (found.first_divergence, found.only_in_b) == ("layers.1.k", ("extra",))
    assert "layers.1.k" in str(found) and not sk.diff(a, {"late": a["late"]})
    for other, message in ((normal(2), "two dicts"), (a | {"late": np.ones((3, 4), complex)}, "late: ")):
        with pytest.raises(sk.InputError, match=message):
            sk.diff(a, other)


def test_huge_values_are_not_taken_for_fills():
    a = np.float32([1e37, 2e37, -2e37, 3e37])
    assert not sk.diff(a, np.where(a < 0, -np.inf, a))
