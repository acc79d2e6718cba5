"""Files larger than the memory budget give the bits that the library gives in memory."""

import os
import pty
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.special

import softmaxkit as sk
from softmaxkit_cli.errors import flags_for
from support.cases import random_case
from support.sampling import mostly_long, seeds
from support.tensors import assert_is_softmax, assert_refused, logits

SHAPES = {
    "rows": ((700, 501), (1,)),
    "attention": ((2, 3, 250, 250), (3,)),
    "one row": ((400_003,), (0,)),
    "axis 0": ((40_003, 9), (0,)),
    "wide axis 0": ((1500, 300), (0,)),
    "channels": ((2, 21, 9001), (1,)),
    "axes apart": ((300, 3, 400), (0, 2)),
}


def words_for(case):
    """Saves the case's tensors."""
    keywords = {"op": case.op, "axis": case.axes, **case.keywords, "grad": case.dy}
    for name, value in list(keywords.items()):
        if isinstance(value, np.ndarray):
            np.save(name, value)
            keywords[name] = f"{name}.npy"
    if "out_dtype" in keywords:
        keywords["out_dtype"] = sk.dtypes.name_of(keywords["out_dtype"])
    np.save("x", case.x)
    return ["x.npy", *flags_for({name: value for name, value in keywords.items() if value is not None})]


@seeds(4)
@pytest.mark.parametrize("name", SHAPES)
def test_tiles_give_the_same_bits(command, name, seed):
    case = random_case(seed + 10 * list(SHAPES).index(name), *SHAPES[name], relay=False)
    case = case._replace(x=np.asfortranarray(case.x)) if seed == 3 else case
    outcome = command("run", *words_for(case), "--max-memory", "1M", "--threads", 1 + seed % 3, "-o", "y.npy", "--json")
    assert outcome.status == 0, outcome
    assert outcome.record["tensors"][0]["tiles"] > 1
    assert np.load("y.npy").tobytes() == case.run().tobytes(), case


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    ("shape", "axis", "order"), [((4_000_000,), 0, "C"), ((250_000, 16), 0, "C"), ((2000, 2000), 1, "F")]
)
def test_memory_stays_within_the_budget(command, backend, shape, axis, order):
    np.save("x", x := np.asarray(logits(*shape), order=order))
    words = ("run", "x.npy", "--axis", axis, "--backend", backend, "--max-memory", "2M", "--threads", 1, "-o", "y.npy")
    command(*words)  # imports and compiles
    tracemalloc.start()
    status, peak = command(*words).status, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0 and peak < 2 << 20
    assert_is_softmax("y.npy", x, axis)


def test_a_peer_says_when_a_row_is_too_long(command):
    pytest.importorskip("torch")
    np.save("x", logits(400_000))
    assert_refused(command("run", "x.npy", "--backend", "torch", "--max-memory", "1M"), "needs whole rows")


def test_the_progress_bar_shows_on_a_terminal_only(tmp_path):
    np.save(tmp_path / "x", logits(700, 500))
    program = "import softmaxkit_cli.reports.progress as p, softmaxkit_cli.main as m; p.PATIENCE_SECONDS = 0; m.main()"
    words = [sys.executable, "-c", program, "run", tmp_path / "x.npy", "--max-memory", "1M"]
    screen, terminal = pty.openpty()
    subprocess.run(words, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"%" in os.read(screen, 1 << 16)
    assert subprocess.run(words, capture_output=True, check=True).stderr == b""


@mostly_long("backend", ["native", "reference", "cuda"], quick=1)
@pytest.mark.parametrize(("shape", "axis"), [((700, 600), 1), ((2, 200_001), 1), ((9001, 40), 0), ((300_000,), 0)])
def test_logsumexp_is_streamed_checked_and_differentiated(command, backend, shape, axis):
    np.save("x.npy", x := np.random.default_rng(0).normal(0, 3, shape).astype("f4"))
    words = ("--op", "logsumexp", "--axis", axis, "--max-memory", "1M", "--json")
    record = command("run", "x.npy", *words, "--backend", backend, "-o", "y.npy", "--check").record
    assert record["status"] == "pass" and record["tensors"][0]["tiles"] > 1
    np.testing.assert_allclose(y := np.load("y.npy"), scipy.special.logsumexp(x.astype("f8"), axis), 2e-7)
    assert backend != "native" or y.tobytes() == sk.logsumexp(x, axis).tobytes()
    assert command("run", "x.npy", *words, "--grad", "y.npy", "--check").record["status"] == "pass"
    np.save("y.npy", y / np.float32(np.log(2)))
    record = command("check", "x.npy", "y.npy", *words, "--save-repro", "repro", "--report", "page.html").record
    assert record["causes"][0]["id"] == "lse-base" and command(*record["repro"]["command"].split()[1:]).status == 1
