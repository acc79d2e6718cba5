"""The Python functions' arguments, results and errors."""

import subprocess
import sys

import numpy as np
import pytest

import softmaxkit as sk
from softmaxkit.jit import copying
from support.tensors import assert_is_softmax, logits

X = logits(2, 3, 5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"axis": 3}, "out of range"),
        ({"axis": (1, -2)}, "twice"),
        ({"axis": 1.5}, "whole numbers"),
        ({"temperature": 0}, "above 0"),
        ({"causal": True}, "causal='top-left'"),
        ({"mask": np.ones((4, 5), bool)}, "does not broadcast"),
        ({"mask": X}, "bias="),
        ({"out": X[0].copy()}, "must have the shape"),
        ({"out": np.broadcast_to(X, X.shape)}, "writable"),
        ({"out": X.astype(int)}, "results are"),
        ({"out": X.copy(), "out_dtype": "f16"}, "out_dtype is f16"),
        ({"threads": 0}, "at least 1"),
        ({"accumulate": True}, "out="),
    ],
)
def test_bad_arguments_are_value_errors(keywords, message):
    sk.softmax(X, 1)
    with pytest.raises(ValueError, match=message):
        sk.softmax(X, **keywords)


def test_a_mistyped_keyword_is_not_ignored():
    with pytest.raises(TypeError, match="temprature"):
        sk.softmax(X, temprature=2)


def test_lists_integers_and_other_masks():
    assert_is_softmax(sk.softmax([[1, 2, 3]]), [[1, 2, 3]])
    for mask in ([1, 1, 0, 0, 1], np.float32([0, 0, -1e9, -np.inf, 0])):
        assert_is_softmax(sk.softmax(X, mask=mask), np.where([1, 1, 0, 0, 1], X, -np.inf))


def test_a_repeated_call_sees_its_own_values():
    for seed, scale in enumerate([0.5, 0.5, 1.5, 0.5]):  # only a call with the same scale is a repeat
        x, bias = logits(4, 50, seed=seed), logits(50, seed=seed + 5).round()
        np.testing.assert_allclose(sk.softmax(x, bias=bias, scale=scale), sk.softmax(x * scale + bias), 1e-5)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(301, 257), (5, 20_001), (20_001, 6), (37, 45, 53)])
def test_the_transposing_copy(shape, dtype):
    source = np.asfortranarray(np.random.default_rng(0).integers(0, 256, shape).astype(dtype))
    copying.copy(source, target := np.zeros(shape, dtype))
    np.testing.assert_array_equal(target, source)


def test_the_library_imports_nothing_of_the_command_line_or_its_peers():
    program = "import sys, softmaxkit; softmaxkit.softmax([1.0]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "llvmlite" in loaded and not {"typer", "rich", "safetensors", "softmaxkit_cli", "torch", "jax"} & set(loaded)
