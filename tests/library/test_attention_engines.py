"""Real engines' attention passes, and so do the cases of ONNX's own definition."""

import warnings

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import softmaxkit as sk
from softmaxkit.arrays import to_numpy
from softmaxkit.models.operators import standard_attention
from softmaxkit.streaming import Limits
from support.backends import onnxruntime
from support.onnx_cases import cases_of

SCALE = 96**-0.5
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def tensors(dtype):
    """With a language model's large scores: a few channels of q and k share a high value."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 150, 96, generator=generator) * 1.5 for heads in (4, 2, 2))
    q[..., :3] += 8
    k[..., :3] += 8
    return q.to(dtype), k.to(dtype), v.to(dtype)


def sdpa(backend):
    def run(q, k, v):
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return run


def flex(q, k, v):
    with warnings.catch_warnings(action="ignore"):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score.where(j <= i, -torch.inf), enable_gqa=True)


def with_jax(*inputs):
    return jax.nn.dot_product_attention(*(to_numpy("x", one).swapaxes(1, 2) for one in inputs), is_causal=True)


def with_onnxruntime(*inputs):
    feed, helper = {name: to_numpy(name, one) for name, one in zip("qkv", inputs, strict=True)}, onnx.helper
    kind = helper.np_dtype_to_tensor_dtype(feed["q"].dtype)
    ends = [[helper.make_tensor_value_info(name, kind, None) for name in names] for names in ("qkv", "o")]
    graph = helper.make_graph([helper.make_node("Attention", list(feed), ["o"], is_causal=1)], "graph", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    return onnxruntime().InferenceSession(model.SerializeToString()).run(None, feed)[0]


def eager(q, k, v, scale=SCALE, early=False):
    k, v = (one.repeat_interleave(2, 1) for one in (k, v))
    scores = (q * scale) @ k.mT if early else q @ k.mT * scale
    scores = scores + torch.full((150, 150), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


ENGINES = {
    "math": sdpa(SDPBackend.MATH),
    "flash": sdpa(SDPBackend.FLASH_ATTENTION),
    "flex": flex,
    "jax": with_jax,
    "onnxruntime": with_onnxruntime,
    "eager": eager,
    "eager, with q scaled first": lambda *inputs: eager(*inputs, early=True),
}


@pytest.mark.parametrize(
    ("engine", "dtype"),
    [(engine, dtype) for engine in ENGINES for dtype in DTYPES[: 2 if engine == "onnxruntime" else 3]],
    ids=str,
)
def test_an_engine_passes_without_options(engine, dtype):
    inputs = tensors(dtype)
    verdict = sk.check_attention(*inputs, ENGINES[engine](*inputs), causal=True)
    verdict.raise_if_failed()
    assert not engine.startswith("eager") or bool(verdict.notes) == (dtype != torch.float32)


def test_a_habit_hides_no_fault():
    inputs = tensors(torch.bfloat16)
    assert not sk.check_attention(*inputs, eager(*inputs, scale=SCALE * 1.02), causal=True)
    assert sk.check_attention(*inputs, eager(*inputs, scale=SCALE * 1.4), causal=True).causes[0].id == "wrong-scale"


def test_the_cases_of_onnx_pass():
    cases = cases_of("Attention")
    assert len(cases) >= 90
    for case in cases:
        (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
        names = [[one.name for one in ends] for ends in (case.model.graph.input, case.model.graph.output)]
        values = dict(zip(names[0] + names[1], map(as_array, [*inputs, *outputs]), strict=True))
        call = standard_attention(node, values.__getitem__)
        # NumPy's reference rounds every step of a 16-bit case.
        compute = {np.dtype(np.float16): "f16", np.dtype(ml_dtypes.bfloat16): "bf16"}.get(call.tensors["q"].dtype)
        call._replace(compute=compute).check().verdict(Limits()).raise_if_failed(case.name)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
