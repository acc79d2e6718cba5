"""Quantised tensors: real engines pass in their own steps, and wrong codes are named."""

import numpy as np
import pytest

import softmaxkit as sk
from support.quantised import litert, qlinear_softmax

RNG = np.random.default_rng(0)
X = sk.Quantised(RNG.integers(-128, 128, (200, 4)).astype(np.int8), 0.07, -5)
Y = sk.softmax(X)


def codes(levels=256, zero=-128, dtype=np.int8):
    return np.clip(np.rint(Y * levels) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def test_it_is_read_as_its_values():
    values = (X.codes.astype(np.float32) + 5) * np.float32(0.07)
    noise = RNG.uniform(-0.035, 0.035, values.shape).astype(np.float32)
    np.testing.assert_array_equal(Y, sk.softmax(values))
    assert sk.diff(values, X, rtol=0, atol=0) and sk.diff(values + noise, X) and not sk.diff(values + 4 * noise, X)


@pytest.mark.parametrize("length", [2, 10, 1000])
@pytest.mark.parametrize(
    ("engine", "dtype", "scale", "result"),
    [
        (litert, np.int8, 0.1, (1 / 256, -128)),
        (lambda *given: litert(*given, delegates=False), np.int8, 0.1, (1 / 256, -128)),
        (litert, np.uint8, 0.02, (1 / 256, 0)),
        (litert, np.int16, 1 / 8192, (1 / 32768, 0)),
        (litert, np.int16, 1 / 512, (1 / 32768, 0)),
        (qlinear_softmax, np.uint8, 0.1, (1 / 256, 0)),
        (qlinear_softmax, np.int8, 0.1, (1 / 256, -128)),
    ],
)
def test_real_engines_pass_and_a_few_steps_more_fail(engine, dtype, scale, result, length):
    limits = np.iinfo(dtype)
    x = sk.Quantised(np.random.default_rng(length).integers(limits.min, limits.max, (64, length)).astype(dtype), scale)
    given = engine(x, result)
    verdict = sk.check(x, sk.Quantised(given, *result))
    verdict.raise_if_failed()
    assert "steps off" in verdict.notes[0]
    given[0, given[0].argmin()] += 3 if given.itemsize == 1 else 30
    assert sk.check(x, sk.Quantised(given, *result)).errors.failing_entries > 0


def test_a_saturated_log_softmax_passes():
    x, result = sk.Quantised(X.codes, 0.2), (1 / 16, 127)
    assert sk.check(x, sk.Quantised(litert(x, result, "LOG_SOFTMAX"), *result), op="log-softmax")


@pytest.mark.parametrize(
    ("given", "name", "parameters"),
    [
        (codes(dtype=np.int16).astype(np.int8), "quantised", {"wraps": True}),
        (codes(zero=-120), "wrong-zero-point", {"zero_point": -120}),
        (codes(zero=0), "wrong-zero-point", {"zero_point": 0}),
        (codes(zero=0, dtype=np.uint8).view(np.int8), "wrong-zero-point", {"zero_point": 0, "dtype": "u8"}),
        (codes(128), "wrong-output-scale", {"scale": 1 / 128}),
        (codes(127, 0), "wrong-output-scale", {"zero_point": 0}),
    ],
)
def test_wrong_codes_are_named(given, name, parameters):
    cause = sk.check(X, sk.Quantised(given, 1 / 256, -128)).causes[0]
    assert cause.id == name and parameters.items() <= cause.parameters.items()


def test_a_wrong_input_scale_is_named():
    cause = sk.check(sk.Quantised(X.codes, 0.1, -5), sk.Quantised(codes(), 1 / 256, -128)).causes[0]
    assert (cause.id, cause.parameters["scale"]) == ("wrong-scale", pytest.approx(0.7, 0.01))


@pytest.mark.parametrize(
    ("observed", "message"),
    [
        (codes(), "Quantised"),
        (sk.Quantised(Y, 1), "integers"),
        (sk.Quantised(codes(), 0), "scale"),
        (sk.Quantised(codes(), 1, 128), "-128 to 127"),
        (sk.Quantised(codes(), [1, 2]), "one scale"),
    ],
)
def test_refusals(observed, message):
    with pytest.raises(sk.InputError, match=message):
        sk.check(X, observed)
