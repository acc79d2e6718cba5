"""Real engines pass with no flags, and fail where they really are wrong."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch

import softmaxkit as sk
from support.backends import require
from support.faults_corpus import real_tensors
from support.sampling import mostly_long

OPS = {"softmax": (sk.softmax, sk.softmax_backward), "log-softmax": (sk.log_softmax, sk.log_softmax_backward)}
SHAPES = [((64, 2), 1), ((64, 10), 1), ((40, 1000), 1), ((2, 151_936), 1), ((1, 2_000_000), 1), ((4, 21, 300), 1)]
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
TORCH_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ENGINES = [(name, "f32") for name in ("onednn", "onnxruntime", "torch", "jax")] + [("torch", "f16"), ("torch", "bf16")]


def normal(shape, dtype="f32", spread=4.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * spread).astype(TYPES[dtype])


def as_array(tensor, dtype):
    return tensor.detach().float().numpy().astype(TYPES[dtype])


@mostly_long("op", OPS, quick=1)
@pytest.mark.parametrize(("engine", "dtype"), ENGINES)
def test_engines_pass_forward_and_backward(engine, dtype, op):
    forward, backward = OPS[op]
    for shape, axis in SHAPES:
        x, dy = normal(shape, dtype), normal(shape, dtype, 1.0, seed=1)
        y = forward(x, axis, backend=require(engine))
        sk.check(x, y, axis, op=op).raise_if_failed()
        sk.check(y, backward(y, dy, axis, backend=engine), axis, op=op, grad=dy).raise_if_failed()


@pytest.mark.parametrize(("op", "function"), [("softmax", "softmax"), ("log-softmax", "log_softmax")])
def test_scipy_passes(op, function):
    for shape, axis in SHAPES:
        x = normal(shape)
        sk.check(x, getattr(scipy.special, function)(x, axis), axis, op=op).raise_if_failed()


@pytest.mark.parametrize("layer", ["layer0", "layer5"])
def test_a_models_left_padded_attention_passes(layer):
    tensors, mask, _ = real_tensors()
    problem = {"scale": 0.125, "causal": True, "mask": mask[:, None, None, :]}
    verdict = sk.check(tensors[f"{layer}.scores"], tensors[f"{layer}.probs"], **problem)
    assert verdict.passed and verdict.empty_rows.uniform == verdict.empty_rows.rows > 0
    assert not sk.check(tensors[f"{layer}.scores"], tensors[f"{layer}.probs"], empty_rows="zero", **problem)


@pytest.mark.parametrize("dtype", TYPES)
def test_autograd_through_an_additive_mask_passes(dtype):
    tensors, mask, _ = real_tensors()
    kept = np.tril(np.ones((18, 18), bool)) & mask[:, None, None, :].astype(bool)
    x, dy = (torch.tensor(tensors[f"layer5.{name}"]).to(TORCH_TYPES[dtype]) for name in ("scores", "grad"))
    scores = x.requires_grad_().float() * 0.125 + torch.where(torch.tensor(kept), 0, torch.finfo(torch.float32).min)
    y = scores.softmax(-1).to(x.dtype)
    y.backward(dy)
    x, y, dy, dx = (as_array(tensor, dtype) for tensor in (x, y, dy, x.grad))
    sk.check(x, y, scale=0.125, mask=kept).raise_if_failed()
    sk.check(x, dx, scale=0.125, mask=kept, grad=dy, from_logits=True).raise_if_failed()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", OPS)
def test_autograd_from_logits_passes(op, dtype):
    x, dy = (torch.tensor(normal((30, 700), seed=seed)).to(TORCH_TYPES[dtype]) for seed in (0, 1))
    (torch.softmax if op == "softmax" else torch.log_softmax)(x.requires_grad_(), -1).backward(dy)
    x, dy, dx = (as_array(tensor, dtype) for tensor in (x, dy, x.grad))
    sk.check(x, dx, op=op, grad=dy, from_logits=True).raise_if_failed()


def test_pytorchs_f16_log_softmax_fails_on_long_flat_rows():
    x = torch.zeros(2, 70_000, dtype=torch.float16)
    y = x.log_softmax(-1).numpy()
    if np.isfinite(y).all():
        pytest.skip("this PyTorch keeps the sum in range")
    verdict = sk.check(x.numpy(), y, op="log-softmax")
    assert not verdict and verdict.errors.unexpected["infinity"] == y.size
    assert [(cause.id, cause.parameters["dtype"]) for cause in verdict.causes] == [("narrow-accumulator", "f16")]


def test_pytorchs_serial_sum_fails_along_a_long_first_axis():
    x = torch.full((2_000_000, 4), -0.1)
    x[0] = 0
    y = x.softmax(0).numpy()
    if abs(y.sum(0, np.float64) - 1).max() < 1e-3:
        pytest.skip("this PyTorch sums long columns accurately")
    verdict = sk.check(x.numpy(), y, 0)
    assert not verdict and verdict.row_sums.failing_rows == 4
    assert [(cause.id, cause.parameters["dtype"]) for cause in verdict.causes] == [("narrow-accumulator", "f32")]


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_jax_in_16_bits_needs_its_compute_type(dtype):
    require("jax")
    import jax

    x = normal((64, 1000), dtype)
    y = np.asarray(jax.nn.softmax(x))
    assert not sk.check(x, y)
    sk.check(x, y, compute=dtype).raise_if_failed()


@mostly_long("compute", [None, "bf16", "f16", "f32", "f64"], quick=1)
@mostly_long("dtype", ["bf16", "f16", "f32"], quick=1)
def test_what_an_absolute_tolerance_hides_fails(dtype, compute):
    x = normal((1, 262_144), dtype, 1.0)
    assert not sk.check(x, np.zeros_like(x), compute=compute)
    x = x[:, :151_936]
    logarithms = sk.log_softmax(x, out_dtype="f32")
    assert not sk.check(x, logarithms + np.float32(np.log(0.5)), op="log-softmax", compute=compute)
    assert not sk.check(x, (0.92 * sk.softmax(x, out_dtype="f32")).astype(x.dtype), compute=compute)
