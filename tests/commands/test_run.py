"""`run`: its options, masks, report and refusals."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

import softmaxkit as sk
from softmaxkit_cli import commands
from support import backends, oracles
from support.cases import Case
from support.tensors import SAMPLES, assert_is_softmax, assert_refused, listing, logits

X = logits(2, 3, 5, 7)
KEEP = np.arange(7) < np.array([[4], [7]])


@pytest.fixture(autouse=True)
def tensors(command):
    saved = {"x": X, "keep": KEEP, "bias": logits(5, 7, seed=1), "sinks": logits(3), "dy": logits(*X.shape, seed=2)}
    saved |= {"lengths": np.array([3, 6]).reshape(2, 1, 1), "y": sk.softmax(X)}
    for name, array in saved.items():
        np.save(name, array)
    return saved


@pytest.mark.parametrize("backend", [name for name in backends.ALL if name != "cuda"])
def test_real_attention_matches_the_models_own(command, backend):
    scores, options = f"{SAMPLES}/attention.safetensors:layer5.scores", ("--causal", "--scale", 0.125, "-o", "p.npy")
    outcome = command("run", scores, "--mask", SAMPLES / "mask.npy", *options, "--backend", backends.require(backend))
    assert outcome.status == 0 and "GB/s" in outcome.out and "laid on the input as [2, 1, 1, 18]" in outcome.out
    real = np.load(SAMPLES / "mask.npy").astype(bool)
    expected = load_file(SAMPLES / "attention.safetensors")["layer5.probs"]
    np.testing.assert_allclose(np.load("p.npy").swapaxes(1, 2)[real], expected.swapaxes(1, 2)[real], 1e-5)


@pytest.mark.parametrize(
    ("words", "axes", "keywords"),
    [
        ("--axis 1,3", (1, 3), {}),
        ("--axis -2 --flatten --out-dtype f16", (2, 3), {}),
        ("--scale 0.5 --softcap 2 --temperature 0.7", (3,), {"scale": 0.5, "softcap": 2, "temperature": 0.7}),
        ("--align bottom-right --window 3", (3,), {"causal": "bottom-right", "window": 3}),
        ("--bias bias.npy --sinks sinks.npy --lengths lengths.npy", (3,), {"bias": ..., "sinks": ..., "lengths": ...}),
        ("--mask keep.npy --invert-mask --empty-rows nan", (3,), {"mask": ~KEEP[:, None, None], "empty_rows": "nan"}),
        ("--grad dy.npy --from logits --softcap 4", (3,), {"from_logits": True, "softcap": 4}),
    ],
)
@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
def test_options_reach_the_kernel(command, tensors, op, words, axes, keywords):
    assert command("run", "x.npy", "--op", op, *words.split(), "-o", "out.npy").status == 0
    keywords = {name: tensors[name] if value is ... else value for name, value in keywords.items()}
    oracles.assert_matches(
        Case(op, X, tensors["dy"] if "--grad" in words else None, axes, keywords), np.load("out.npy")
    )


def test_add_to_is_only_read(command, tensors):
    assert command("run", "y.npy", "--grad", "dy.npy", "--add-to", "x.npy", "-o", "out.npy").status == 0
    np.testing.assert_allclose(np.load("out.npy"), X + sk.softmax_backward(tensors["y"], tensors["dy"]), 1e-6)
    np.testing.assert_array_equal(np.load("x.npy"), X)


@pytest.mark.parametrize(
    "mask",
    [
        KEEP.astype("i8"),
        KEEP.astype("f2"),
        np.where(KEEP, 0, -10000),
        np.where(KEEP, 0, np.finfo("f2").min).astype("f2"),
        np.where(KEEP, -0.0, -np.inf).astype(">f4")[:, None, None],
    ],
    ids=lambda mask: str(mask.dtype),
)
def test_every_reading_of_a_mask(command, mask):
    np.save("mask.npy", mask)
    assert "keeps" in command("run", "x.npy", "--mask", "mask.npy", "-o", "out.npy").out
    assert_is_softmax("out.npy", np.where(KEEP[:, None, None], X, -np.inf))


def test_an_all_zero_float_mask_keeps_everything(command):
    np.save("mask.npy", np.zeros((2, 7), "f4"))
    assert "additive" in command("run", "x.npy", "--mask", "mask.npy", "-o", "out.npy").out
    assert_is_softmax("out.npy", X)


def test_a_mask_that_fits_two_ways_needs_its_axes(command):
    np.save("x.npy", x := X[:, :, :2])
    assert_refused(command("run", "x.npy", "--mask", "keep.npy"), "--mask-axes 0,-1")
    for axes, laid in (("0,-1", KEEP[:, None, None]), ("-2,-1", KEEP)):
        assert command("run", "x.npy", "--mask", "keep.npy", "--mask-axes", axes, "-o", "out.npy").status == 0
        assert_is_softmax("out.npy", np.where(laid, x, -np.inf))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--axis 4", "x.npy: axis 4 is out of range"),
        ("--axis one", "whole numbers"),
        ("--temperature 0", "temperature must be"),
        ("--scale nan", "scale must be"),
        ("--causal", "--align top-left"),
        ("--window 3", "--causal"),
        ("--mask bias.npy", "--bias"),
        ("--mask sinks.npy", "does not broadcast"),
        ("--bias keep.npy", "keep.npy: bias holds bool"),
        ("--lengths bias.npy", "must hold integers"),
        ("--grad bias.npy", "must have the shape"),
        ("--grad dy.npy", "--from logits"),
        ("--from logits", "--grad"),
        ("--empty-rows ignore", "must be one of"),
        ("--layout nchw8c", "stored as"),
        ("--backend tensorrt", "choose from native"),
        ("--max-memory 5", "at least 1M"),
        ("--no-such-flag", "run --help"),
        ("-o out.txt", ".npy or .safetensors"),
        ("-o nowhere/out.npy", "folder doesn't exist"),
    ],
)
def test_bad_input_gets_one_message_and_touches_nothing(command, words, message):
    before = listing()
    outcome = command("run", "x.npy", *["-o", "out.npy"] * ("-o " not in words), *words.split(), "--json")
    assert_refused(outcome, message)
    assert outcome.record["status"] == "error" and message in outcome.record["error"] and listing() == before


def test_the_preview_and_its_strict_json(command):
    assert "[0,0,1,:]" in command("run", "x.npy").out
    record = command("run", "x.npy", "--mask", "keep.npy", "--op", "log-softmax", "--json").record
    assert (record["schema"], record["command"], record["status"], record["error"]) == (1, "run", "ok", None)
    assert record["tensors"][0]["preview"][0]["values"][4:] == ["-inf"] * 3


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_nothing(command, shape):
    np.save("x.npy", np.zeros(shape, "f4"))
    assert command("run", "x.npy").status == command("run", "x.npy", "-o", "out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), np.ones(shape, "f4"), strict=True)


def test_a_command_only_parses_and_its_job_can_travel(command):
    job = pickle.loads(pickle.dumps(commands.parse(["run", "x.npy", "--mask", "keep.npy", "-o", "out.npy"])))
    assert (list(map(str, job.reads)), list(map(str, job.writes))) == (["x.npy", "keep.npy"], ["out.npy"])
    assert "out.npy" not in listing() and job.execute()["status"] == "ok" and "out.npy" in listing()


def test_version_help_and_backends(command):
    assert command("--version").out == f"softmaxkit {sk.__version__}\n"
    for name in commands.NAMES:
        assert f"softmaxkit {name}" in command(name, "--help").out.partition("Examples:")[2]
    listed = {one["name"]: one for one in command("backends", "--json").record["backends"]}
    assert list(listed) == backends.ALL and "LLVM" in listed["native"]["version"]
