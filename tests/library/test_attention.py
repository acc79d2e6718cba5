"""`check_attention`: what it takes, what passes, and what it says about the rest."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import softmaxkit as sk
from softmaxkit.verify.attention import attending, causes, walk
from softmaxkit.verify.records import spelt
from support import flash, flash_survey
from support.sampling import seeds

RNG = np.random.default_rng(0)
Q = RNG.normal(0, 2, (2, 6, 21, 16)).astype(np.float32)
K, V = RNG.normal(size=(2, 2, 37, 16)).astype(np.float32), RNG.normal(size=(2, 2, 37, 24)).astype(np.float32)
CACHED = {"causal": "bottom-right"}


def kernel(q=Q, k=K, v=V, **keywords):
    return flash.Flash(q, k, v, keywords, np.random.default_rng(0))


def packed(tensor):
    return tensor.swapaxes(1, 2).reshape(len(tensor), tensor.shape[2], -1)


OUTPUT = kernel().run()


def test_each_order_and_packing_gives_the_same_verdict():
    tensors = (Q, K, V, OUTPUT)
    verdicts = [
        sk.check_attention(*tensors),
        sk.check_attention(*(one.swapaxes(1, 2) for one in tensors), order="bshd"),
        sk.check_attention(*map(packed, tensors), heads=6),
        sk.check_attention(*map(packed, tensors), heads=6, kv_heads=2),
        sk.check_attention(Q, K, V, packed(OUTPUT)),
        sk.check_attention(Q, K, V, OUTPUT.swapaxes(1, 2)),
        sk.check_attention(*(torch.tensor(one, requires_grad=True) for one in tensors)),
    ]
    assert all(verdicts) and len({verdict.errors.worst for verdict in verdicts}) == 1
    assert sk.check_attention(*(one[0, 0] for one in tensors))


@pytest.mark.parametrize(
    ("tensors", "keywords", "message"),
    [
        ((Q, K[..., :8], V, OUTPUT), {}, "k has 8 channels in a head, but q has 16"),
        ((Q, K.swapaxes(2, 3), V, OUTPUT), {}, "not its transpose"),
        ((Q, K, V[:, :, :30], OUTPUT), {}, "v has 30 positions, but k has 37"),
        ((Q[:, :5], K, V, OUTPUT[:, :5]), {}, "2 heads, which don't divide q's 5"),
        ((Q, K, V, OUTPUT[:, :, :20]), {}, "observed has 20 positions, but q has 21"),
        ([one.swapaxes(1, 2) for one in (Q, K, V, OUTPUT)], {}, "pass order='bshd'"),
        ([packed(one) for one in (Q, K, V, OUTPUT)], {}, "pass heads="),
        ([packed(one) for one in (Q, K, V, OUTPUT)], {"heads": 5}, "5 heads don't divide"),
        ((Q, K, V, OUTPUT), {"causal": True}, "needs an alignment"),
        ((Q, K, V, OUTPUT), {"lse": Q}, "lse has shape"),
        ((Q, K, V, OUTPUT), {"axis": 1}, "no keyword axis"),
        ((Q.astype(np.int32), K, V, OUTPUT), {}, "must hold floats"),
    ],
)
def test_refusals_name_the_axis_or_the_option(tensors, keywords, message):
    with pytest.raises(sk.InputError, match=message):
        sk.check_attention(*tensors, **keywords)


def test_a_wrong_order_that_the_shapes_allow_is_named():
    q, k, v = RNG.normal(size=(3, 1, 3, 10, 8)).astype(np.float32)
    tensors = [one.swapaxes(1, 2) for one in (q, k, v, kernel(q, k, v).run())]
    assert sk.check_attention(*tensors).causes[0].accept_with == {"order": "bshd"}


def in_float64(q, k, v, keywords):
    """PyTorch's, with the options as one addend."""
    oracle = kernel(q, k, v, **keywords)
    addend = np.where(oracle.kept(), np.asarray(keywords.get("bias", 0), float), -np.inf)
    tensors = (torch.tensor(np.asarray(one, float)) for one in (q, k, v, addend))
    return torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True).numpy()


@seeds(40)
def test_right_kernels_pass_in_any_tiling_and_a_slight_error_fails(seed):
    dtype, small_tiles = [*flash_survey.DTYPES.values(), np.float64][seed // 2 % 4], seed % 3 == 0
    q, k, v, keywords = flash_survey.problem(np.random.default_rng(seed), dtype)
    keywords = {
        name: value for name, value in keywords.items() if name not in ("softcap", "sinks") or dtype != np.float64
    }
    output = in_float64(q, k, v, keywords) if dtype == np.float64 else kernel(q, k, v, **keywords).run()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (
            {"KEYS": 48, "MOST_KEYS": 48, "TILE_ENTRIES": 4000, "UNIT_ROWS": 150}.items() if small_tiles else ()
        ):
            patch.setattr(attending, name, value)
        patch.setattr(walk, "MOST_INTERPRETED_SCORES", 0 if seed % 2 else 1 << 30)
        verdict = sk.check_attention(q, k, v, output, **keywords)
        assert verdict and verdict.errors.worst_share < 0.8
        output[-1, -1, -1] *= 1 + {2: 0.1, 4: 1e-3, 8: 1e-11}[output.itemsize]
        assert sk.check_attention(q, k, v, output, **keywords).errors.failing_rows == 1


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_fp8_inputs(dtype):
    q, k, v = (one.astype(dtype) for one in (Q, K, V))
    wide = kernel(*(one.astype(np.float32) for one in (q, k, v)))
    assert sk.check_attention(q, k, v, wide.run().astype(ml_dtypes.bfloat16))
    assert not sk.check_attention(q, k, v, wide.run().astype(ml_dtypes.bfloat16), scale=0.35)


def test_narrow_tensors_saved_as_f32():
    narrow = [one.astype(ml_dtypes.bfloat16) for one in (Q, K, V)]
    output = kernel(*narrow).run().astype(np.float32)
    verdict = sk.check_attention(*(one.astype(np.float32) for one in narrow), output)
    assert verdict and verdict.precision == "bf16"
    assert (
        sk.check_attention(Q, K, V, OUTPUT.astype(ml_dtypes.bfloat16).astype(np.float32)).causes[0].id
        == "low-precision"
    )


def test_f32_inputs_that_were_multiplied_in_bf16():
    narrow = [one.astype(ml_dtypes.bfloat16) for one in (Q * 2, K, V)]
    assert sk.check_attention(Q * 2, K, V, kernel(*narrow).run()).causes[0].accept_with == {"compute": "bf16"}
    assert sk.check_attention(*(one.astype(np.float32) for one in narrow), kernel(*narrow).attend()).notes


def test_what_dropped_keys_hold_neither_counts_nor_widens_the_bound():
    lengths, k, v = np.array([30, 11]), K.copy(), V.copy()
    k[0, :, 30:], v[0, :, 30:], k[1, :, 11:], v[1, :, 11:] = 1e30, 1e30, np.nan, np.inf
    output = kernel(lengths=lengths.reshape(2, 1, 1, 1)).run()
    assert sk.check_attention(Q, k, v, output, lengths=lengths)
    assert sk.check_attention(Q, k, v, output * np.float32(1.001), lengths=lengths).errors.failing_rows == 2 * 6 * 21


def test_nan_that_is_kept_must_reach_the_output():
    v = V.copy()
    v[0, 0, 36, 3] = np.nan
    output = kernel(**CACHED).run()
    assert sk.check_attention(Q, K, v, output, **CACHED).errors.failing_entries == 3
    output[0, :3, -1, 3] = np.nan
    assert sk.check_attention(Q, K, v, output, **CACHED)
    assert not sk.check_attention(Q * np.nan, K, V, output * np.nan)


def test_empty_rows_are_zero_or_the_mean():
    mask = np.arange(21)[:, None] > np.zeros((1, 1, 1, 37))
    zero = kernel(mask=mask).run()
    uniform = np.where(mask[..., :1], zero, np.repeat(V.mean(2, keepdims=True), 3, 1))
    assert sk.check_attention(Q, K, V, zero, mask=mask)
    assert sk.check_attention(Q, K, V, uniform, mask=mask).empty_rows == (12, 12)
    assert not sk.check_attention(Q, K, V, uniform, mask=mask, empty_rows="zero")
    assert not sk.check_attention(Q, K, V, OUTPUT, mask=mask)
    assert sk.check_attention(Q, K, V, OUTPUT, mask=mask, empty_rows="ignore")
    assert sk.check_attention(Q, K, V, OUTPUT, mask=mask, rows=mask[..., 0])


def test_the_log_sum_exp_in_its_usual_shapes_and_bases():
    right = kernel(**CACHED)
    tensors, lse = (Q, K, V, right.run()), right.lse
    padded = np.pad(lse, [(0, 0), (0, 0), (0, 11)], constant_values=np.inf)
    for shaped in (lse, lse[..., None], lse.swapaxes(1, 2), lse.swapaxes(1, 2).reshape(-1, 6), padded):
        assert sk.check_attention(*tensors, lse=shaped, **CACHED).lse.failing_rows == 0
    (cause,) = sk.check_attention(*tensors, lse=lse / np.float32(np.log(2)), **CACHED).causes
    assert cause.id == "lse-base"
    assert sk.check_attention(*tensors, lse=lse / np.float32(np.log(2)), **CACHED, **cause.accept_with)
    assert sk.check_attention(*tensors, lse=lse, lse_base=2, **CACHED).causes[0].accept_with == {"lse_base": "e"}
    assert not sk.check_attention(*tensors, lse=lse + np.float32(1e-3), **CACHED)


def test_a_pass_says_what_it_could_not_show():
    positive = np.abs(V) + 1
    assert "large mean" in sk.check_attention(Q, K, positive, kernel(v=positive).run()).unexercised[0]
    assert not any("mean" in one or "heads" in one for one in sk.check_attention(Q, K, V, OUTPUT).unexercised)


def test_without_a_cause_it_says_where():
    output = OUTPUT.copy()
    output[1, 3:5, 7] = RNG.normal(size=24)
    verdict = sk.check_attention(Q, K, V, output)
    assert (verdict.causes, verdict.pattern.kind) == ([], "scattered")
    assert spelt(verdict.pattern.where) == "batches 1 (of 2); heads 3-4 (of 6); queries 7 (of 21)"
    assert "holds that of" in sk.check_attention(Q, K, V, np.roll(OUTPUT, 1, 2)).pattern.summary


UNEXPLAINED = {(flash.CausalAlignment, 1), (flash.NoMaxShift, 0)}  # They fail, but no cause is found.


@pytest.mark.long  # The conformance cases plant each of these faults in the quick run too.
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", flash.FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_named(fault, seed):
    inputs, keywords, observed, _ = flash_survey.planted(fault, np.float32, seed)
    verdict = sk.check_attention(*inputs, observed, **keywords)
    assert not verdict
    assert verdict.causes or (fault, seed) in UNEXPLAINED
    for cause in verdict.causes[:1]:
        assert cause.id == fault.id
        json.dumps(cause, allow_nan=False)
        assert not cause.accept_with or sk.check_attention(*inputs, observed, **keywords | cause.accept_with)


@pytest.mark.long
def test_most_are_named_in_bf16_too():
    counts = flash_survey.survey(ml_dtypes.bfloat16, range(2))
    assert counts["right"] >= 0.9 * counts["all"] > 45 and counts["wrong"] <= 1 and not counts["false alarm"]


def test_each_of_attentions_own_causes_is_planted():
    assert {known.id for known in causes.OWN} <= {fault.id for fault in flash.FAULTS}


def test_two_faults_are_both_named():
    observed = kernel(scale=0.4, causal="top-left").run()
    assert {cause.id for cause in sk.check_attention(Q, K, V, observed, **CACHED).causes} == {
        "wrong-scale",
        "causal-alignment",
    }


def test_memory_does_not_grow_with_the_keys():
    peaks = []
    for keys in (1 << 14, 1 << 14, 1 << 17):
        k = np.broadcast_to(K[:1, :1, :1], (1, 1, keys, 16))
        tracemalloc.start()
        assert sk.check_attention(Q[:1, :1].repeat(4, 2), k, k, np.broadcast_to(K[:1, :1, :1], (1, 1, 84, 16)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
