"""Channel-blocked layouts, against the dense result and against oneDNN's own blocked kernels."""

import numpy as np
import pytest

from softmaxkit.backends.recipe import Recipe
from support import backends, oracles
from support.cases import FUNCTIONS, random_case
from support.tensors import logits

pytestmark = pytest.mark.levels
LANES = {"nchw8c": 8, "nchw16c": 16, "nc4hw4": 4, "c4nhw4": 4}


def blocked(dense, layout, junk):
    lanes, (batch, channels, *spatial) = LANES[layout], dense.shape
    padded = np.full((batch, channels + -channels % lanes, *spatial), junk, dense.dtype)
    padded[:, :channels] = dense
    stored = np.moveaxis(padded.reshape(batch, -1, lanes, *spatial), 2, -1)
    return np.ascontiguousarray(stored.swapaxes(0, 1) if layout == "c4nhw4" else stored)


def unblocked(stored, layout):
    split = np.moveaxis(stored.swapaxes(0, 1) if layout == "c4nhw4" else stored, -1, 2)
    return split.reshape(len(split), -1, *split.shape[3:])


@pytest.mark.parametrize("layout", LANES)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, 21, 5, 9), (1,)), ((3, 3), (1,)), ((2, 32, 37), (1,)), ((2, 5, 6, 7), (3,)), ((9, 19, 2, 3, 2), (0, 1))],
)
def test_every_option_with_junk_in_the_padding(layout, shape, axes):
    for seed in range(2):
        dense = random_case(seed + sum(shape) + 100 * list(LANES).index(layout), shape, axes, relay=False)
        x, dy = (None if tensor is None else blocked(tensor, layout, np.nan) for tensor in (dense.x, dense.dy))
        result = unblocked(dense._replace(x=x, dy=dy).run(layout=layout, channels=shape[1]), layout)
        oracles.assert_matches(dense, result[:, : shape[1]])
        assert not result[:, shape[1] :].any()


@pytest.mark.parametrize("layout", ["nchw8c", "nchw16c"])
@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
def test_against_onednn_on_the_same_memory(op, layout):
    backends.require("onednn")
    from softmaxkit.backends import onednn

    x, dy = (blocked(logits(2, 21, 5, 9, seed=seed), layout, 0) for seed in range(2))
    recipe, keywords = Recipe(op, 1, layout=layout, channels=21), {"layout": layout, "channels": 21}
    y = onednn.engine(recipe, {"x": x, "out": np.zeros_like(x)}, 1)()
    dx = onednn.engine(recipe._replace(takes_logits=False), {"x": y, "dy": dy, "out": np.zeros_like(x)}, 1)()
    np.testing.assert_allclose(FUNCTIONS[op, False](x, 1, **keywords), y, 1e-5, 4e-6 * (op != "softmax"))
    np.testing.assert_allclose(FUNCTIONS[op, True](y, dy, 1, **keywords), dx, 1e-5, 1e-5)


@pytest.mark.parametrize("layout", LANES)
def test_from_the_command_line_in_tiles(command, layout):
    x, mask = blocked(logits(2, 21, 90, 90), layout, np.inf), np.arange(21).reshape(21, 1, 1) != 3
    np.save("x", x)
    np.save("mask", mask)
    words = ("--layout", layout, "--channels", 21, "--axis", 1, "--mask", "mask.npy", "--max-memory", "1M")
    assert command("run", "x.npy", *words, "-o", "y.npy").status == 0
    expected = FUNCTIONS["softmax", False](x, 1, mask=mask, layout=layout, channels=21)
    np.testing.assert_array_equal(np.load("y.npy"), expected)
