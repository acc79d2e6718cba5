"""Every backend against outside vectors, PyTorch autograd and JAX."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softmaxkit as sk
from softmaxkit.dtypes import OUTPUTS
from support import backends, oracles
from support.cases import FUNCTIONS, Case, random_case
from support.onnx_cases import cases_of
from support.sampling import seeds

VECTORS = Path(__file__).parents[3] / "shared" / "vectors"
SEEDS = st.integers(0, 2**32)


@pytest.fixture(params=backends.ALL, scope="module")
def backend(request):
    return backends.require(request.param)


def run_or_refuse(case, backend):
    """Only the peers that lack f64 may refuse, and only for that."""
    try:
        return case.run(backend=backend)
    except sk.BackendError as error:
        assert backend in ("onednn", "xnnpack", "openvino") and "f64" in str(error)
        assert case.x.dtype.itemsize == 8 or case.keywords.get("out_dtype") is OUTPUTS["f64"], case
        return None


@pytest.mark.skipif(not VECTORS.is_dir(), reason="the shared test vectors are not beside this checkout")
def test_vectors_of_other_projects(backend):
    vectors = [case for path in sorted(VECTORS.glob("*.json")) for case in json.loads(path.read_text())["cases"]]
    assert len(vectors) >= 80
    for vector in vectors:
        x, dy = (
            np.array(vector[name], vector["dtype"]).reshape(vector["shape"]) if name in vector else None
            for name in ("x", "dy")
        )
        case = Case(vector["op"].replace("_", "-"), x, dy, vector["axis"], {} if dy is None else {"from_logits": True})
        result = run_or_refuse(case, backend)
        if result is not None:
            expected = np.array(vector["expected"], np.float64).reshape(vector["shape"])
            rtol = 0 if backend in backends.OURS else 1e-5
            np.testing.assert_allclose(result, expected, rtol=rtol, atol=vector["atol"], err_msg=vector["name"])


@pytest.mark.parametrize("name", backends.OURS)
def test_onnx_node_cases(name):
    cases = cases_of("Softmax", "LogSoftmax")
    assert len(cases) >= 14
    for case in cases:
        (node,) = case.model.graph.node
        function = sk.softmax if node.op_type == "Softmax" else sk.log_softmax
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), -1)
        for (x,), (expected,) in case.data_sets:
            result = function(x, axis, backend=backends.require(name))
            np.testing.assert_allclose(result, expected, rtol=case.rtol, atol=case.atol, err_msg=case.name)


@seeds(60)
def test_random_options_match_pytorch(backend, seed):
    case = random_case(seed, most_entries=5000)
    result = run_or_refuse(case, backend)
    if result is None:
        pytest.skip(f"{backend} has no f64")
    (oracles.assert_matches if backend in backends.OURS else oracles.assert_close_for_a_peer)(case, result)


@settings(max_examples=25)
@given(seed=SEEDS, op=st.sampled_from(["softmax", "log-softmax"]), axis=st.integers(0, 2), masked=st.booleans())
def test_value_and_gradient_match_jax(seed, op, axis, masked):
    import jax

    rng = np.random.default_rng(seed)
    x, dy = rng.normal(0, 4, (2, 5, 19, 43))
    mask = (rng.random(x.shape) < 0.7) | (np.indices(x.shape)[axis] == 0) | (not masked)
    function = jax.nn.softmax if op == "softmax" else jax.nn.log_softmax
    with jax.enable_x64():
        y, pullback = jax.vjp(lambda values: function(values * 0.5, axis, where=mask), x)
        y, dx = np.asarray(y), np.asarray(pullback(np.where(mask, dy, 0))[0])
    np.testing.assert_allclose(FUNCTIONS[op, False](x, axis, mask=mask, scale=0.5), y, rtol=1e-9)
    np.testing.assert_allclose(FUNCTIONS[op, True](y, dy, axis, mask=mask, scale=0.5), dx, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
@pytest.mark.parametrize("length", [6, 70])
class TestSpecialValues:
    def result(self, op, backend, x, **keywords):
        """As probabilities."""
        result = FUNCTIONS[op, False](x, backend=backend, **keywords)
        return np.exp(result) if op == "log-softmax" else result

    def rtol(self, backend):
        return 1e-6 if backend in backends.OURS else 1e-5

    def test_junk_in_dropped_entries_affects_nothing(self, op, length, backend):
        x, dy, bias = np.random.default_rng(1).normal(size=(3, 9, length)).astype("f4")
        mask = np.random.default_rng(2).random(x.shape) < 0.6
        y = FUNCTIONS[op, False](x, mask=mask, bias=bias, backend=backend)
        calls = [(False, (x,), {}), (True, (y, dy), {}), (True, (x, dy), {"from_logits": True})]
        for backward, tensors, keywords in calls:
            clean = FUNCTIONS[op, backward](*tensors, mask=mask, bias=bias, backend=backend, **keywords)
            assert not np.isnan(clean).any()
            for junk in (np.nan, np.inf, -np.inf, 3e38):
                *dirty, dirty_bias = (np.where(mask, tensor, np.float32(junk)) for tensor in (*tensors, bias))
                result = FUNCTIONS[op, backward](*dirty, mask=mask, bias=dirty_bias, backend=backend, **keywords)
                np.testing.assert_array_equal(result, clean)

    @pytest.mark.parametrize("keywords", [{}, {"softcap": 30.0}, {"scale": -2.0}])
    def test_nan_or_infinity_spoils_only_its_own_kept_entries(self, op, length, backend, keywords):
        x = np.zeros((4, length), "f4")
        x[0, 1], x[1, 2], x[2, 1:] = np.nan, np.inf, -np.inf
        x[2, 0] = np.array(0xFFFFFFFF, "u4").view("f4")
        result = self.result(op, backend, x, mask=np.arange(length) != 3, **keywords)
        assert np.isnan(np.delete(result[:3], 3, 1)).all() and not result[:, 3].any()
        np.testing.assert_allclose(np.delete(result[3], 3), 1 / (length - 1), rtol=self.rtol(backend))

    @pytest.mark.parametrize("empty_rows", ["zero", "nan", "uniform"])
    def test_empty_rows(self, op, length, backend, empty_rows):
        x = np.zeros((3, length), "f4")
        x[1] = -np.inf
        keywords = {"lengths": np.array([0, length, 2]), "empty_rows": empty_rows}
        fill = {"zero": 0, "nan": np.nan, "uniform": 1 / length}[empty_rows]
        np.testing.assert_allclose(self.result(op, backend, x, **keywords)[:2], fill, rtol=self.rtol(backend))
        assert not self.result(op, backend, x, sinks=np.float32(1), **keywords)[:2].any()
        dy = np.full_like(x, np.nan)
        saved = FUNCTIONS[op, False](x, lengths=keywords["lengths"])
        assert not FUNCTIONS[op, True](saved, dy, backend=backend, **keywords)[:2].any()
        assert not FUNCTIONS[op, True](x, dy, from_logits=True, backend=backend, **keywords)[:2].any()

    @pytest.mark.parametrize("keywords", [{"scale": -1.0}, {"scale": 0.0}, {"softcap": 3.0}, {"temperature": 0.5}])
    def test_minus_infinity_stays_whatever_the_options(self, op, length, backend, keywords):
        x = np.ones((2, length), "f4")
        x[:, 1:] = -np.inf
        np.testing.assert_allclose(self.result(op, backend, x, **keywords), x == 1, rtol=self.rtol(backend))

    @pytest.mark.parametrize("keywords", [{}, {"scale": 1e6}, {"temperature": 1e-6}, {"bias": np.float32(3e38)}])
    def test_finite_inputs_saturate(self, op, length, backend, keywords):
        x = np.full((2, length), -3.4e38, "f4")
        x[0, 1] = 3.4e38
        expected = [np.arange(length) == 1, np.full(length, 1 / length)]
        np.testing.assert_allclose(self.result(op, backend, x, **keywords), expected, rtol=self.rtol(backend))


@pytest.mark.parametrize("dtype", OUTPUTS)
def test_scalars_and_nothing(backend, dtype):
    if run_or_refuse(Case("softmax", np.array(3, OUTPUTS[dtype]), None, (0,), {}), backend) is not None:
        assert sk.softmax(np.array(3, OUTPUTS[dtype]), backend=backend) == 1
        assert sk.log_softmax(np.array(3, OUTPUTS[dtype]), backend=backend).shape == ()
    for shape in [(0,), (3, 0), (0, 3)]:
        result = sk.softmax(np.zeros(shape, OUTPUTS[dtype]), backend=backend)
        assert (result.shape, result.dtype) == (shape, OUTPUTS[dtype])


@pytest.mark.parametrize("shape", [(7, 5), (7, 300)])
@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
def test_in_place_overlap_and_accumulate(backend, op, shape):
    x, dy, start = np.random.default_rng(3).normal(size=(3, *shape)).astype("f4")
    forward, backward = FUNCTIONS[op, False], FUNCTIONS[op, True]
    # ONNX Runtime's last bit depends on alignment.
    assert_same = partial(np.testing.assert_allclose, rtol=1e-6 * (backend not in backends.OURS))
    y = forward(x, backend=backend)
    dx = backward(y, dy, backend=backend)
    same = x.copy()
    assert forward(same, out=same, backend=backend) is same
    assert_same(same, y)
    for source, target in ((slice(0, -3), slice(3, None)), (slice(3, None), slice(0, -3))):
        memory = np.empty(x.size + 3, "f4")
        memory[source] = x.ravel()
        result = forward(memory[source].reshape(shape), out=memory[target].reshape(shape), backend=backend)
        assert_same(result, y)
    for aliased in (0, 1):
        tensors = [y.copy(), dy.copy()]
        assert_same(backward(*tensors, out=tensors[aliased], backend=backend), dx)
    total = backward(y, dy, out=start.copy(), accumulate=True, backend=backend)
    np.testing.assert_allclose(total, start + dx, rtol=1e-6, atol=1e-6)
