"""`check` passes right results, whatever the options, the layout and the size; and nothing that it didn't compare."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softmaxkit as sk
from softmaxkit.layouts import LAYOUTS, Blocking
from softmaxkit.sources import InMemory, everything
from support.cases import pick, random_case, random_shape
from support.sampling import seeds
from support.tensors import logits

SEEDS = st.integers(0, 1 << 30)


def assert_passes(case, **limits):
    keywords = case.keywords | {"op": case.op, "grad": case.dy} | limits
    for backend in ("reference", "native"):
        verdict = sk.check(case.x, result := case.run(backend=backend), case.axes, **keywords)
        if not verdict:  # The one excuse: the result holds no finite value but the zeros of a mask or of padding.
            assert not np.nan_to_num(result.astype(float), posinf=0, neginf=0).any(), (backend, case, verdict)
            assert not (verdict.errors.finite_entries or verdict.errors.failing_rows), (backend, case, verdict)


def large_shape(rng):
    shape = list(random_shape(rng, 600))
    shape[rng.integers(len(shape))] *= math.ceil(rng.integers(17_000, 90_000) / math.prod(shape))
    return tuple(shape)


@seeds(120)
def test_small_tensors(seed):
    assert_passes(random_case(seed))


@settings(max_examples=25)
@given(SEEDS, st.sampled_from([{}, {"max_memory": 2 << 20}]))
@pytest.mark.long
def test_large_tensors(seed, limits):
    assert_passes(random_case(seed, large_shape(np.random.default_rng(seed))), **limits)


@settings(max_examples=40)
@given(SEEDS, st.sampled_from(list(LAYOUTS)), st.sampled_from([(1,), (0, 1), (1, 2), (0,), (2,), (0, 1, 2), (0, 2)]))
def test_blocked_layouts(seed, layout, axes):
    rng = np.random.default_rng(seed)
    shape = (pick(rng, [1, 3, 700]), pick(rng, [1, 3, 8, 21]), pick(rng, [1, 5, 33]))
    case, blocking = random_case(seed, shape, axes, relay=False), Blocking(*LAYOUTS[layout], shape[1])

    def blocked(array):
        full = np.zeros(blocking.stored_shape(shape), array.dtype)
        source = blocking.stored(InMemory(array))
        full[..., : source.shape[-1]] = source.read(everything(source.shape))
        return full

    keywords = case.keywords | {"layout": layout, "channels": shape[1]}
    assert_passes(case._replace(x=blocked(case.x), dy=None if case.dy is None else blocked(case.dy), keywords=keywords))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_padded_layout_reduced_over_batch_and_channels(layout):
    lanes, block_axis = LAYOUTS[layout]
    x, options = logits(*[(1, 20_000, lanes), (20_000, 1, lanes)][block_axis]), {"layout": layout, "channels": 3}
    assert sk.check(x, sk.softmax(x, (0, 1), backend="reference", **options), (0, 1), **options)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("options", [{"softcap": 30.0, "temperature": 0.7}, {"scale": 0.7, "temperature": 0.3}])
def test_the_rarest_roundings_of_a_logit(options, biased):
    x, bias = logits(1_000_000, 2) * 7, logits(1_000_000, 2, seed=1) * 5 if biased else None
    assert sk.check(x, sk.softmax(x, bias=bias, **options), bias=bias, **options)


@pytest.mark.parametrize("shape", [(4, 50), (400, 50)])
def test_nothing_finite_is_no_pass(shape):
    x, nan = logits(*shape), np.full(shape, np.nan, "f4")
    mask, y = np.arange(50) < 30, sk.softmax(x)
    verdicts = [
        sk.check(nan, nan),
        sk.check(nan, sk.softmax(nan, mask=mask), mask=mask),
        sk.check(nan, sk.softmax(nan, lengths=np.arange(len(x))), lengths=np.arange(len(x))),
        sk.check(y, nan, grad=nan),
        sk.check(y, nan, grad=x, add_to=nan),
    ]
    assert all(not one and one.summary.startswith("Nothing was compared") and "NaN" in one.summary for one in verdicts)
    x[0, 0] = np.nan
    assert (verdict := sk.check(x, sk.softmax(x))) and "both hold NaN in 50 places" in verdict.summary


def test_a_tolerance_of_zero_asks_for_the_rounded_value():
    x = logits(8, 50)
    y = sk.softmax(x, backend="reference")
    assert sk.check(x, y, rtol=0, atol=0) and not sk.check(x, np.nextafter(y, 1), rtol=0, atol=0)


def test_a_tolerance_of_zero_takes_no_fill_for_minus_infinity():
    x, observed = np.float32([0, -np.inf]), np.float32([0, -1e4])
    assert sk.check(x, observed, op="log-softmax") and not sk.check(x, observed, op="log-softmax", rtol=0, atol=0)
