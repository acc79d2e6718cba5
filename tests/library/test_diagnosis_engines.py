"""The faults of real engines."""

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import softmaxkit as sk
from support.backends import onnxruntime


def only_cause(x, observed, **keywords):
    (cause,) = sk.check(x, observed, **keywords).causes
    if cause.accept_with:
        assert sk.check(x, observed, **keywords | cause.accept_with).passed
    return cause


def normal(shape, spread=3.0, dtype=np.float32):
    return np.random.default_rng(0).normal(0, spread, shape).astype(dtype)


@pytest.mark.parametrize(("op", "operator"), [("softmax", "Softmax"), ("log-softmax", "LogSoftmax")])
def test_onnx_runtime_at_opset_11_flattens(op, operator):
    x, helper = normal((2, 21, 9, 7)), onnx.helper
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape)] for name in "xy"]
    graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"], axis=1)], "graph", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7)
    (y,) = onnxruntime().InferenceSession(model.SerializeToString()).run(None, {"x": x})
    cause = only_cause(x, y, axis=1, op=op)
    assert (cause.id, cause.accept_with) == ("flattened-axes", {"axis": 1, "flatten": True})


@pytest.mark.parametrize("length", [65_520, 300_000])
def test_pytorch_overflows_the_sum_of_a_flat_f16_row(length):
    x = np.zeros((2, length), np.float16)
    cause = only_cause(x, torch.log_softmax(torch.from_numpy(x), -1).numpy(), op="log-softmax")
    assert (cause.id, cause.parameters["dtype"]) == ("narrow-accumulator", "f16")


def test_pytorch_sums_a_long_column_one_entry_after_another():
    x = normal((2_000_000, 4), 0.01)
    cause = only_cause(x, torch.softmax(torch.from_numpy(x), 0).numpy(), axis=0)
    assert (cause.id, cause.parameters) == ("narrow-accumulator", {"dtype": "f32", "lanes": 1})


def masked_log_softmax(x, mask):
    logits = torch.tensor(x, requires_grad=True)
    return logits, torch.log_softmax(logits.masked_fill(~torch.tensor(mask), -torch.inf), -1)


def test_pytorch_sums_the_gradient_over_masked_entries():
    x, mask = normal((6, 40)), np.arange(40) % 3 > 0
    logits, y = masked_log_softmax(x, mask)
    y.backward(torch.tensor(dy := np.cos(x)))
    cause = only_cause(x, logits.grad.numpy(), op="log-softmax", mask=mask, grad=dy, from_logits=True)
    assert cause.id == "grad-includes-dropped"


def test_pytorch_gives_nan_on_empty_rows():
    x, mask = normal((6, 40)), np.arange(40) < np.arange(6)[:, None]
    cause = only_cause(x, masked_log_softmax(x, mask)[1].detach().numpy(), op="log-softmax", mask=mask)
    assert (cause.id, cause.accept_with) == ("empty-rows", {"empty_rows": "nan"})


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("shape", [(64, 10), (16, 1000), (2, 50_257)])
def test_jax_subtracts_in_16_bits(name, dtype, shape):
    x = normal(shape, dtype=dtype)
    cause = only_cause(x, np.asarray(jax.nn.softmax(x)))
    assert (cause.id, cause.accept_with) == ("low-precision", {"compute": name})
