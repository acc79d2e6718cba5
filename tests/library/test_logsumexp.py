"""`logsumexp`, forward and backward: on every backend and memory pattern, and through `check`."""

from contextlib import nullcontext

import mpmath
import numpy as np
import pytest
import scipy.special

import softmaxkit as sk
from softmaxkit.layouts import LAYOUTS, Blocking
from softmaxkit.sources import InMemory, everything
from support import backends, oracles
from support.cases import random_logsumexp
from support.sampling import seeds
from support.schedules import SHAPES, tiny_thresholds
from support.tensors import logits

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("backend", backends.ALL)
@seeds(40)
def test_random_options_match_pytorch(backend, seed):
    case = random_logsumexp(seed, most_entries=3000)
    if backends.require(backend) in ("onednn", "xnnpack", "openvino") and 8 in (case.x.itemsize, case.run().itemsize):
        pytest.skip(f"{backend} has no f64")
    (oracles.assert_matches if backend in backends.OURS else oracles.assert_close_for_a_peer)(
        case, case.run(backend=backend)
    )


@pytest.mark.levels
@pytest.mark.parametrize("name", SHAPES)
def test_every_pattern_and_schedule_gives_the_same_bits(name):
    case = random_logsumexp(list(SHAPES).index(name), *SHAPES[name], relay=False)
    case = case._replace(dy=None)
    oracles.assert_matches(case, alone := case.run(threads=1))
    for thresholds in (nullcontext, tiny_thresholds):
        with thresholds():
            assert case.run(threads=3).tobytes() == alone.tobytes()


@pytest.mark.levels
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("length", "spread", "offset"), [(3, 1, 0), (700, 30, -500), (5000, 0.01, -8.5), (90, 4, 1e6)])
def test_the_bound_against_mpmath(dtype, length, spread, offset):
    x = (logits(3, length, dtype="f8") / 3 * spread + offset).astype(dtype)
    with mpmath.workdps(40):
        for row, result in zip(x.tolist(), sk.logsumexp(x).tolist(), strict=True):
            exact = mpmath.log(mpmath.fsum(map(mpmath.exp, row)))
            assert abs(result - exact) <= 8 * float(np.finfo(dtype).eps) * (abs(exact) + 1)


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("length", [3, 70, 40_000])
def test_special_rows(backend, length):
    x = np.zeros((6, length), "f4")
    x[0], x[1, -1], x[2, -1], x[3, 0], x[3, -1], x[4], x[5, 1:] = -INF, INF, NAN, INF, NAN, 3e38, -INF
    result = sk.logsumexp(x, backend=backends.require(backend))
    np.testing.assert_array_equal(result, np.float32([-INF, INF, NAN, NAN, 3e38, 0]))


@pytest.mark.parametrize("backend", backends.OURS)
def test_shapes(backend):
    run = lambda *arguments, **keywords: sk.logsumexp(*arguments, backend=backend, **keywords)  # noqa: E731
    assert run(np.float32(3)).shape == run(np.float32(3), keepdims=True).shape == run(logits(4)).shape == ()
    assert run(logits(2, 3, 4), (0, 2), keepdims=True).shape == (1, 3, 1) and run(logits(0, 3)).shape == (0,)
    assert run(logits(2, 0)).tolist() == [-INF, -INF] and run(logits(2, 0), sinks=[1.0, 2.0]).tolist() == [1, 2]
    x, out = logits(4, 9), np.zeros((4, 2), "f4")
    run(x, out=out[:, 0])
    np.testing.assert_allclose(out, np.c_[scipy.special.logsumexp(x, 1), np.zeros(4)], 1e-6)
    with pytest.raises(sk.InputError, match="must have the shape"):
        sk.logsumexp_backward(x, x)


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("layout", ["nchw8c", "c4nhw4"])
@pytest.mark.parametrize("axis", [1, 2])
def test_blocked_layouts(backend, layout, axis):
    x, blocking = logits(2, 11, 5, 3), Blocking(*LAYOUTS[layout], 11)

    def blocked(array):
        return blocking.stored(InMemory(array)).read(everything(blocking.stored_shape(array.shape)))

    options = {"layout": layout, "channels": 11, "backend": backends.require(backend)}
    exact, result = scipy.special.logsumexp(x, axis), sk.logsumexp(blocked(x), axis, **options)
    np.testing.assert_allclose(result, exact if axis == 1 else blocked(exact), 1e-5, 1e-6)
    dx = sk.logsumexp_backward(blocked(x), np.ones_like(result), axis, **options)
    np.testing.assert_allclose(dx, blocked(scipy.special.softmax(x, axis)), 1e-5)
    stated = {"op": "logsumexp", "layout": layout, "channels": 11}
    assert sk.check(blocked(x), result, axis, **stated) and not sk.check(blocked(x), result * 1.001, axis, **stated)
    assert sk.check(blocked(x), dx, axis, grad=np.ones_like(result), **stated)


@seeds(80)
def test_check_passes_right_results_and_fails_moved_ones(seed):
    case = random_logsumexp(seed, most_entries=40_000)
    keywords, right = case.keywords | {"op": "logsumexp", "grad": case.dy}, case.run(backend="reference")
    verdict = sk.check(case.x, case.run(), case.axes, **keywords)
    assert verdict, (case, verdict)
    assert not sk.check(case.x, (right.astype("f8") * 1.5 + 3).astype(right.dtype), case.axes, **keywords)


X, KEEP = logits(6, 9, 9), np.arange(9) < 6


@pytest.mark.parametrize(
    ("observed", "keywords", "cause"),
    [
        (scipy.special.logsumexp(X, -1) / np.float32(np.log(2)), {}, "lse-base"),
        (scipy.special.logsumexp(X - X.max(-1, keepdims=True), -1), {}, "shift-not-restored"),
        (scipy.special.logsumexp(X, -1), {"mask": KEEP}, "mask-ignored"),
        (scipy.special.logsumexp(X, -1), {"scale": 0.125}, "wrong-scale"),
        (sk.logsumexp(X, causal=True), {}, "unstated-mask"),
    ],
)
def test_causes(observed, keywords, cause):
    assert [one.id for one in sk.check(X, observed, op="logsumexp", **keywords).causes][:1] == [cause]
