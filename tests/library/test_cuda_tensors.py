"""PyTorch tensors through the cuda backend, used where they are."""

import numpy as np
import pytest
import torch

import softmaxkit as sk
from support import backends, gpu, oracles
from support.cases import random_case


@pytest.fixture(autouse=True)
def where():
    backends.require("cuda")
    return gpu.device.current()


@pytest.fixture
def logits(where):
    return lambda *shape: (4 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(where)


@pytest.mark.parametrize("seed", range(16))
def test_tensors_go_in_and_come_out_without_visiting_the_host(seed, where, monkeypatch):
    case = random_case(seed, most_entries=2000, relay=False)
    on_device = case.with_arrays(gpu.to_tensor)
    with monkeypatch.context() as patch:
        for owner, name in [(gpu.pytorch, "to_numpy"), (gpu.pytorch, "copied_to"), (torch.Tensor, "__array__")]:
            patch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))
        result = on_device.run(backend="cuda")
    assert isinstance(result, torch.Tensor) and result.device == where
    oracles.assert_matches(case, gpu.pytorch.to_numpy("out", result))


def test_views_are_read_where_they_lie(logits, monkeypatch):
    whole, read, start = logits(6, 41), [], gpu.Launcher.start

    def watched(self, job, tensors, *more):
        read.append(tensors["x"].data_ptr())
        start(self, job, tensors, *more)

    monkeypatch.setattr(gpu.Launcher, "start", watched)
    # The second and third differ only in alignment, which a compiled kernel may rely on.
    flat = whole.view(-1)
    for x in (whole.T, flat[:128].view(2, 64), flat[1:129].view(2, 64), whole[::2, 1::3], whole[:1].expand(4, 41)):
        torch.testing.assert_close(sk.softmax(x, backend="cuda"), x.softmax(-1))
        assert read.pop() == x.data_ptr()


def test_out_may_be_or_overlap_the_input_and_accumulates(logits):
    memory = logits(3 * 1500 + 700)
    x, out = memory[:-700].view(3, 1500), memory[700:].view(3, 1500)
    expected = x.softmax(-1)
    assert sk.softmax(x, out=out, backend="cuda") is out
    torch.testing.assert_close(out, expected)
    dy, total = logits(3, 1500), torch.ones_like(out)
    sk.softmax_backward(out, dy, out=total, accumulate=True, backend="cuda")
    torch.testing.assert_close(total, 1 + torch._softmax_backward_data(dy, expected, -1, torch.float32))
    torch.testing.assert_close(sk.log_softmax(out, out=out, backend="cuda"), expected.log_softmax(-1))


def test_nothing_is_written_outside_out(logits, where):
    for shape, axis in [((5, 10), 1), ((3, 67), 1), ((7, 21), 0)]:
        frame = torch.full((shape[0] + 2, shape[1] + 8), -1.0, device=where)
        inside = sk.softmax(logits(*shape), axis, out=frame[1:-1, 4:-4], backend="cuda")
        assert (inside >= 0).all() and (frame == -1).sum() == frame.numel() - inside.numel()


def test_masks_of_every_kind(logits, where):
    x, keep = logits(3, 9), torch.arange(9, device=where) % 3 > 0
    for mask in (keep, keep.long(), torch.where(keep, 0.0, -1e9), keep.cpu().numpy()):
        torch.testing.assert_close(sk.softmax(x, mask=mask, backend="cuda"), x.masked_fill(~keep, -np.inf).softmax(-1))
    with pytest.raises(sk.InputError, match="bias"):
        sk.softmax(x, mask=keep * 0.5, backend="cuda")


def test_out_must_be_on_the_device(logits):
    with pytest.raises(sk.InputError, match="out must be a tensor"):
        sk.softmax(logits(2, 3), out=np.empty((2, 3), "f4"), backend="cuda")


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_beyond_32_bits(logits, where, axis):
    stride = (1 << 30) + 16  # fits 32 bits, though twice it does not. On the host, untouched pages cost nothing
    x = torch.empty(2 * stride + 40, dtype=torch.float16, device=where).as_strided((3, 40), (stride, 1))
    x.copy_(logits(3, 40))
    expected = x.float().softmax(axis).half()
    torch.testing.assert_close(sk.softmax(x, axis, out=x, backend="cuda"), expected)


@gpu.needs_gpu
def test_a_row_of_more_than_2_to_the_31_entries(where):
    x = torch.zeros((1 << 31) + 64, dtype=torch.bfloat16, device=where)
    x[-1] = 21
    total = np.log(len(x) - 1 + np.exp(21))
    result = sk.log_softmax(x, out=x)
    np.testing.assert_allclose(result[[0, -2, -1]].float().cpu(), [-total, -total, 21 - total], rtol=2**-8)


@gpu.needs_gpu
def test_work_is_queued_on_the_current_stream(logits):
    x, out = logits(2, 100_000), logits(2, 100_000)
    sk.softmax(x, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # captures its own stream only, and fails if the host waits
        sk.softmax(x, out=out)
    x.neg_()
    graph.replay()
    torch.testing.assert_close(out, x.softmax(-1), rtol=1e-5, atol=0)
