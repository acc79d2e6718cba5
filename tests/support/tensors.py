"""Small tensors for the command tests, and SciPy's answers for them."""

import json
from pathlib import Path

import numpy as np
import scipy.special

SAMPLES = Path(__file__).parents[2] / "samples"


def logits(*shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).normal(0, 3, shape).astype(dtype)


def softmax(x, axis=-1):
    return scipy.special.softmax(np.asarray(x).astype(np.float64), axis)


def assert_is_softmax(result, x, axis=-1):
    np.testing.assert_allclose(np.load(result) if isinstance(result, str) else result, softmax(x, axis), 1e-6, 1e-37)


def write_safetensors(path, code, array, name="x", padding=0):
    """By hand, for types and alignments that the library won't write."""
    header = json.dumps({name: {"dtype": code, "shape": array.shape, "data_offsets": [0, array.nbytes]}})
    header += " " * (-len(header) % 8 + padding)
    Path(path).write_bytes(len(header).to_bytes(8, "little") + header.encode() + array.tobytes())


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def assert_refused(outcome, *parts):
    assert outcome.status == 2 and outcome.err.count("\n") == 1, outcome
    for part in parts:
        assert part in outcome.err, outcome.err
