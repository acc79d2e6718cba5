"""Arguments that could be read in two ways, or wrongly, are refused or read in the one way that fits."""

import ml_dtypes
import numpy as np
import pytest

import softmaxkit as sk
from support.tensors import logits


def operand(name, shape):
    rng = np.random.default_rng(0)
    return {"lengths": rng.integers(1, 6, shape), "bias": logits(*shape), "sinks": logits(*shape)}.get(
        name, rng.random(shape) < 0.7
    )


def outcome(x, name, value, axis=-1):
    if name != "rows":
        return sk.softmax(x, axis, **{name: value}).tobytes()
    wrong = sk.softmax(x, axis) * np.random.default_rng(1).choice([1, 2], (*x.shape[:-1], 1)).astype("f4")
    return sk.check(x, wrong, axis, rows=value).errors[1:4]


@pytest.mark.parametrize(
    ("name", "shape", "given", "meant"),
    [
        ("mask", (2, 3, 4, 6), (2, 6), (2, 1, 1, 6)),
        ("mask", (2, 3, 4, 6), (4, 6), (1, 1, 4, 6)),
        ("mask", (2, 3, 4, 6), (2, 4, 6), (2, 1, 4, 6)),
        ("mask", (6, 6, 6, 6), (6,), (1, 1, 1, 6)),
        ("mask", (2, 3, 5, 4, 6), (2, 6), (2, 1, 1, 1, 6)),
        ("bias", (2, 4, 6), (2, 6), (2, 1, 6)),
        ("lengths", (2, 3, 4, 6), (2,), (2, 1, 1, 1)),
        ("lengths", (2, 3, 4, 6), (4,), (1, 1, 4, 1)),
        ("lengths", (2, 3, 4, 6), (2, 4), (2, 1, 4, 1)),
        ("sinks", (4, 4, 4, 6), (4,), (1, 4, 1, 1)),
        ("rows", (2, 3, 4, 6), (2, 4), (2, 1, 4, 1)),
        ("rows", (2, 3, 4, 6), (2, 3), (2, 3, 1, 1)),
    ],
)
def test_the_only_placement_that_fits_is_used(name, shape, given, meant):
    x, value = logits(*shape), operand(name, given)
    assert outcome(x, name, value) == outcome(x, name, value.reshape(meant))


def test_a_mask_may_lie_along_an_inner_row():
    x, mask = logits(2, 5, 3), operand("mask", (2, 5))
    assert outcome(x, "mask", mask, 1) == outcome(x, "mask", mask[..., None], 1)


@pytest.mark.parametrize(
    ("name", "shape", "given", "ways"),
    [
        ("mask", (4, 2, 4, 6), (4, 6), "[4, 1, 1, 6] or [1, 1, 4, 6]"),
        ("mask", (4, 4, 6), (4, 6), "[4, 1, 6] or [1, 4, 6]"),
        ("mask", (4, 4, 5, 6), (4, 5, 6), "[4, 1, 5, 6] or [1, 4, 5, 6]"),
        ("bias", (4, 4, 5, 6), (4, 1, 6), "[4, 1, 1, 6] or [1, 4, 1, 6]"),
        ("lengths", (4, 2, 4, 6), (4,), "[4, 1, 1] or [1, 1, 4]"),
        ("lengths", (4, 4, 6), (4,), "[4, 1] or [1, 4]"),
        ("rows", (1, 8, 8, 8), (1, 8), "[1, 8, 1] or [1, 1, 8]"),
    ],
)
def test_two_placements_are_both_named(name, shape, given, ways):
    with pytest.raises(sk.InputError) as refusal:
        outcome(logits(*shape), name, operand(name, given))
    assert ways in str(refusal.value)


MASKED = np.ma.array([1.0, 2, 3], mask=[0, 0, 1])
X = logits(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.softmax(MASKED), "masked array"),
        (lambda: sk.softmax([MASKED, MASKED]), "masked array"),
        (lambda: sk.softmax(X, bias=MASKED), "masked array"),
        (lambda: sk.softmax(X, out=MASKED), "masked array"),
        (lambda: sk.check(X, MASKED), "masked array"),
        (lambda: sk.diff(MASKED, X), "masked array"),
        (lambda: sk.softmax([[1.0], [1.0, 2.0]]), "no array"),
        (lambda: sk.softmax_backward(X, None), "dy is None"),
        (lambda: sk.log_softmax_backward(X, None), "dy is None"),
        (lambda: sk.softmax(logits(2, 3, 4), flatten=True), "flatten needs the axis"),
        (lambda: sk.check(X, X, flatten=True), "flatten needs the axis"),
        (lambda: sk.softmax_backward(X, X, from_logits="no"), "from_logits must be"),
        (lambda: sk.softmax(logits(2, 4), out=np.ndarray((2, 4), "f4", bytearray(32), 0, (4, 4))), "overlaps itself"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sk.InputError, match=message):
        call()


@pytest.mark.parametrize(("name", "valid", "invalid"), [("axis", 1, 1.0), ("axis", (1,), (True,)), ("threads", 1, 1.0)])
def test_validation_does_not_depend_on_earlier_calls(name, valid, invalid):
    sk.softmax(logits(3, 5), **{name: valid})
    with pytest.raises(sk.InputError):
        sk.softmax(logits(3, 5), **{name: invalid})


@pytest.mark.parametrize("kind", [np.float32, np.float16, ml_dtypes.bfloat16, np.array])
def test_numpy_scalars_are_numbers(kind):
    x, dy = logits(8, 50, dtype="f8"), logits(8, 50, dtype="f8", seed=1)
    plain = {"scale": 0.125, "temperature": 0.75, "softcap": 3.0, "causal": "top-left", "window": 5}
    typed = {name: kind(value) if isinstance(value, float) else value for name, value in plain.items()}
    typed |= {"window": np.uint8(5), "from_logits": np.True_}
    dx = sk.softmax_backward(x, dy, np.int8(1), **typed)
    assert dx.tobytes() == sk.softmax_backward(x, dy, from_logits=True, **plain).tobytes()
    assert sk.check(x, dx, grad=dy, **typed) and sk.diff(dx, dx, slack=kind(2))


@pytest.mark.parametrize("shape", [(7, 1), (1, 7), (7, 1, 3), (40, 50)])
@pytest.mark.parametrize("axis", [0, -1])
def test_a_fully_broadcast_input(shape, axis):
    np.testing.assert_allclose(sk.softmax(np.broadcast_to(np.float32(3), shape), axis), 1 / shape[axis], 1e-6)
