"""PyTorch's and JAX's values go in as they are, and autograd and `torch.compile` see through the functions."""

import importlib.util
import inspect
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import softmaxkit as sk
from softmaxkit import arrays
from softmaxkit.options import OPTIONS
from support.sampling import mostly_long

FORWARD = [sk.softmax, sk.log_softmax, sk.logsumexp]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]


def randn(*shape, dtype=torch.float64, grad=False, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_(grad)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::2, 1::3], lambda x: x[:1].expand(5, -1)])
def test_tensors_of_every_type_and_stride_are_read_in_place(dtype, view):
    x = view(randn(12, 20, dtype=dtype))
    assert arrays.to_numpy("x", x).ctypes.data == x.data_ptr()
    y, exact = sk.softmax(x), x.double().softmax(-1)
    assert type(y) is torch.Tensor and y.dtype == (dtype if dtype.itemsize > 1 else torch.float32)
    torch.testing.assert_close(y.double(), exact, rtol=8 * torch.finfo(y.dtype).eps, atol=0)
    assert sk.check(x, y) and sk.diff(exact, y) and not sk.check(x, y.flip(-1))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn])
def test_jax_arrays(dtype):
    x = jnp.asarray(randn(6, 20).numpy(), dtype)
    assert arrays.to_numpy("x", x).ctypes.data == x.unsafe_buffer_pointer()
    y = sk.softmax(x, mask=jnp.arange(20) < 15, out_dtype=jnp.bfloat16)
    assert isinstance(y, jax.Array) and y.dtype == jnp.bfloat16 and sk.check(x, y, mask=jnp.arange(20) < 15)
    assert sk.logsumexp(x, out_dtype="f64").dtype == np.float64
    with pytest.raises(sk.InputError, match="outside jit"):
        jax.jit(sk.softmax)(x)


def test_out_dtype_out_and_a_negation_that_was_put_off():
    x, out = randn(3, 5, dtype=torch.bfloat16), torch.zeros(5, 3).T
    assert sk.softmax(x, out=out) is out and torch.equal(out, sk.softmax(x, out_dtype=torch.float32))
    assert torch.equal(sk.softmax(torch._neg_view(x)), sk.softmax(-x))
    assert sk.softmax(x.float().numpy(), out_dtype=torch.float16, mask=torch.ones(5, dtype=torch.int64)).dtype == "f2"


def test_writing_to_a_saved_tensor_is_noticed():
    x = randn(3, 5, grad=True)
    y = x.exp()
    sk.softmax(randn(3, 5), out=y.detach())
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.softmax(torch.eye(3).to_sparse()), "no dense tensor"),
        (lambda: sk.softmax(torch.empty(3, device="meta")), "no dense tensor"),
        (lambda: sk.softmax(torch.ones(3, dtype=torch.complex64)), "not supported"),
        (lambda: sk.softmax(randn(3, grad=True), out=randn(3)), "out="),
        (lambda: sk.softmax(randn(3, grad=True), temperature=0), "temperature must be"),
        (lambda: sk.softmax(randn(3, grad=True), flatten=True), "flatten needs"),
        (lambda: sk.softmax_backward(randn(3, grad=True), randn(3)).sum().backward(), "first derivatives"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sk.InputError, match=message):
        call()


@pytest.mark.parametrize("function", FORWARD)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": (1, 3), "scale": -0.7},
        {"causal": "bottom-right", "window": 3, "scale": 0.5, "temperature": 0.7, "softcap": 1.5},
        {"mask": np.arange(5) < np.c_[[5, 3]], "lengths": torch.tensor([[[4]], [[0]]]), "empty_rows": "uniform"},
    ],
)
@mostly_long("operands", [{"bias": (2, 5), "sinks": ()}, {}, {"bias": (3, 4, 5)}], quick=1)
def test_gradcheck(function, options, operands):
    def run(x, *tensors):
        return function(x, **options, **dict(zip(operands, tensors, strict=True))).nan_to_num(neginf=0)

    inputs = [randn(*[shape], grad=True, seed=len(shape)) for shape in ((2, 3, 4, 5), *operands.values())]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("function", FORWARD)
def test_gradcheck_of_sinks_for_each_head_and_of_a_blocked_layout(function):
    inputs = randn(2, 3, 4, 5), randn(3, grad=True)
    assert torch.autograd.gradcheck(lambda x, sinks: function(x, sinks=sinks), inputs)
    inputs, blocked = (randn(2, 2, 3, 4, grad=True), randn(1, 6, 3, grad=True)), {"layout": "nc4hw4", "channels": 6}
    assert torch.autograd.gradcheck(lambda x, bias: function(x, 1, bias=bias, **blocked), inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients_match_pytorchs(dtype):
    x, bias, weights = (
        randn(4, 50, dtype=dtype, grad=True),
        randn(50, dtype=dtype, grad=True, seed=1),
        randn(4, 50, seed=2),
    )
    ours = torch.autograd.grad(sk.softmax(x, scale=0.5, bias=bias, out_dtype=torch.float64), (x, bias), weights)
    theirs = torch.autograd.grad((x.double() * 0.5 + bias.double()).softmax(-1), (x, bias), weights)
    torch.testing.assert_close(ours, theirs)
    assert sk.check(x, sk.softmax(x)) and sk.diff({"x": x}, {"x": x})


COMPILING = """
import torch
import softmaxkit as sk

def loss(x, sinks, mask, temperature):
    y = sk.softmax(x * 2, mask=mask, causal=True, sinks=sinks, temperature=temperature, out_dtype=torch.float64)
    return (y * x).sum() + sk.logsumexp(x, (1, 2)).sum() + sk.log_softmax(x.transpose(1, 2), axis=1)[0].mean()

compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
for length, temperature in [(5, 0.7), *((6 + step, 0.7 + step / 10) for step in range(10))]:
    x, sinks = torch.randn(2, 3, length, length, requires_grad=True), torch.randn(3, requires_grad=True)
    arguments = x, sinks, torch.rand(2, 1, 1, length) < 0.8, temperature
    results = [function(*arguments) for function in (compiled, loss)]
    torch.testing.assert_close(*[(one, torch.autograd.grad(one, (x, sinks))) for one in results])
"""


def test_torch_compile_from_the_first_call():
    done = subprocess.run([sys.executable, "-c", COMPILING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_importing_imports_no_framework():
    program = (
        "import sys, softmaxkit as sk; sk.check([1.0], sk.softmax([1.0])); print({'torch', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_signatures_show_every_option():
    shown = [inspect.signature(function).parameters for function in (sk.softmax_backward, sk.logsumexp, sk.check)]
    assert set(OPTIONS) - {"op"} <= shown[0].keys() | shown[1].keys() and set(OPTIONS) <= shown[2].keys()
    assert "keepdims" not in shown[0] and "temperature: " in sk.softmax.__doc__
    assert pickle.loads(pickle.dumps(sk.logsumexp)) is sk.logsumexp
    with pytest.raises(TypeError, match="temprature"):
        sk.softmax([1.0], temprature=2)


def test_the_stub_for_editors_is_current():
    spec = importlib.util.spec_from_file_location("tool", Path(__file__).parents[2] / "tools/write_stub.py")
    spec.loader.exec_module(tool := importlib.util.module_from_spec(spec))
    assert tool.STUB.read_text() == tool.stub(), "run tools/write_stub.py"


@pytest.mark.parametrize("tracer", ["export", "make_fx", "make_fx before dispatch", "make_fx with fake tensors"])
def test_a_trace_records_the_call(tracer):
    class Model(torch.nn.Module):
        def forward(self, x):
            return sk.softmax(x, scale=0.5)

    example, x = torch.zeros(3), torch.tensor([9.0, 0, 0])
    if tracer == "export":
        traced = torch.export.export(Model(), (example,)).module()
    else:
        settings = {"pre_dispatch": "before" in tracer, "tracing_mode": "fake" if "fake" in tracer else "real"}
        traced = make_fx(Model(), **settings)(example)
    torch.testing.assert_close(traced(x), (x * 0.5).softmax(0))


@pytest.mark.filterwarnings("ignore")
def test_other_derivatives_are_refused_rather_than_dropped():
    x, forward = torch.tensor([1.0, 2, 3]), torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(sk.InputError, match="forward-mode"):
        sk.softmax(forward.make_dual(x, x))
    with pytest.raises(sk.InputError, match="vmap"):
        torch.vmap(sk.softmax)(x[None])
    with pytest.raises(sk.InputError, match="first derivatives"):
        torch.autograd.functional.hessian(lambda x: sk.logsumexp(x), x)


def test_out_sets_the_results_type_and_is_validated_under_torch_compile():
    def call(x, out):
        return sk.softmax(x, out=out)

    x, compiled = torch.arange(6.0).reshape(2, 3).bfloat16(), torch.compile(call, backend="aot_eager")
    assert torch.equal(compiled(x, torch.zeros(2, 3)), call(x, torch.zeros(2, 3)))
    for out in (torch.zeros(2, 3, dtype=torch.int32), torch.zeros(4, 2, 3)):
        with warnings.catch_warnings(action="ignore"), pytest.raises(sk.InputError):
            compiled(x, out)


@pytest.mark.parametrize("function", FORWARD)
@pytest.mark.parametrize("sink", [-40.0, -15.0, 0.0, 25.0])
def test_a_sinks_gradient_keeps_its_relative_accuracy(function, sink):
    x, sinks = randn(8, 64, dtype=torch.float32), torch.full((8,), sink, requires_grad=True)
    result = function(x, sinks=sinks, scale=0.5, temperature=2)
    weights = randn(*result.shape, seed=1).abs()
    (ours,) = torch.autograd.grad(result, sinks, weights)
    z = x.double() / 4
    share = torch.sigmoid(sink - z.logsumexp(-1))
    by_share = {sk.logsumexp: weights, sk.log_softmax: -weights.sum(-1)}.get(function)
    by_share = (
        -((z - torch.logaddexp(z.logsumexp(-1, True), sinks[0])).exp() * weights).sum(-1)
        if by_share is None
        else by_share
    )
    torch.testing.assert_close(ours.double(), share * by_share, rtol=2e-5, atol=0)


def test_a_learned_mask_is_refused_and_a_learned_bias_is_not():
    x, learned = randn(4, 8), torch.nn.Parameter(torch.zeros(4, 8))
    with pytest.raises(sk.InputError, match="bias="):
        sk.softmax(x, mask=learned)
    sk.softmax(x, bias=learned)[:, 0].sum().backward()
    with torch.no_grad():
        assert learned.grad.abs().max() > 0.01 and torch.equal(sk.softmax(x, mask=learned), sk.softmax(x))


def test_collections_of_tensors():
    x = torch.arange(6.0).bfloat16()
    assert sk.diff([x, (x, x)], [x, (x, x + 1)]).first_divergence == "1.1"
    with pytest.raises(sk.InputError, match="both named"):
        sk.diff({"a": {"b": x}, "a.b": x}, {"a": {"b": x + 1}, "a.b": x})
