"""`check` and `run --check`, as a user types them."""

import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import softmaxkit as sk
from softmaxkit.backends import native
from softmaxkit_cli.commands import parse

X = np.random.default_rng(0).standard_normal((3, 6, 10), np.float32) * 3
AWKWARD = "[red]<img src=x>&"


def save(**arrays):
    for name, array in arrays.items():
        np.save(name, array)


def test_a_pass(command):
    save(x=X, y=sk.softmax(X))
    status, out, _ = command("check", "x.npy", "y.npy", "--save-repro", "repro")
    assert status == 0 and out.startswith("PASS  All 180 entries") and "not exercised" in out
    assert not Path("repro").exists()


def test_the_options_that_a_cause_names_make_it_pass(command):
    save(x=X, y=sk.softmax(X, 1))
    outcome = command("check", "x.npy", "y.npy", "--json")
    cause = outcome.record["causes"][0]
    assert (outcome.status, outcome.record["status"], cause["id"]) == (1, "fail", "wrong-axis")
    assert command("check", "x.npy", "y.npy", *cause["accept_with"]).status == 0


def test_without_a_cause_it_shows_where_in_80_columns(command, monkeypatch):
    y = sk.softmax(X)
    y[1, 2:4, 7] = np.nan
    save(x=X, y=y, rows=np.array([1, 0, 1]))
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = command("check", "x.npy", "y.npy")
    assert status == 1 and "no known cause" in out and "axis 0: 1 (of 3); axis 1: 2-3 (of 6); axis 2: 7" in out
    assert "[1, 2, 7]" in out and "NaN in place of some values" in out and "…" not in out
    assert command("check", "x.npy", "y.npy", "--json").record["tensors"][0]["errors"]["worst_share"] == "inf"
    assert command("check", "x.npy", "y.npy", "--rows", "rows.npy").status == 0


def test_patterns_pair_tensors_and_names_stay_text(command):
    tensors = {f"{layer}.x": X for layer in ("l10", "l2", AWKWARD)}
    tensors |= {"l10.y": sk.softmax(X), "l2.y": sk.softmax(X), f"{AWKWARD}.y": X}
    save_file(tensors, "d.safetensors")
    words = ("check", "d.safetensors:*.x", "d.safetensors:*.y", "--report", "r.html")
    status, out, _ = command(*words)
    assert status == 1 and f"1 of 3 tensors fail, first {AWKWARD}.x" in out and out.index("l2.x") < out.index("l10.x")
    page = Path("r.html").read_text()
    assert "[red]&lt;img src=x&gt;&amp;.x" in page and "<img src=x>" not in page
    assert page.count('src="data:image/png') == 3 and "http" not in page and "<script" not in page
    assert command("check", "d.safetensors:l*.x", "d.safetensors:l*.y").status == 0


@pytest.mark.parametrize("backward", [False, True])
def test_the_saved_rows_fail_alone_and_pass_once_mended(command, backward):
    problem = {"causal": "bottom-right", "bias": X[0, 0], "sinks": X[:, :, 0], "scale": 0.5}
    right = sk.softmax_backward(X, X[::-1], from_logits=True, **problem) if backward else sk.softmax(X, **problem)
    wrong = right.copy()
    wrong[2, 3, 1] += 0.1
    save(x=X, y=wrong, dy=X[::-1], bias=problem["bias"], sinks=problem["sinks"])
    flags = shlex.split("--align bottom-right --bias bias.npy --sinks sinks.npy --scale 0.5 --save-repro 'a b' --json")
    repro = command("check", "x.npy", "y.npy", *flags, *["--grad", "dy.npy", "--from", "logits"] * backward).record[
        "repro"
    ]
    assert repro["rows"] == [[2, 3, 0]]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ran = subprocess.run(["sh", repro["script"]], capture_output=True, env=os.environ | {"PATH": path})
    assert ran.returncode == 1 and ran.stdout.startswith(b"FAIL  1 of 10 entries")
    save_file(load_file("a b/repro.safetensors") | {"observed": right[2, 3][None]}, "a b/repro.safetensors")
    assert command(*shlex.split(repro["command"])[1:]).status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("x.npy turned.npy", "turned.npy: observed has shape"),
        ("none.npy none.npy", "nothing to compare"),
        ("x.npy x.npy --rows turned.npy", "turned.npy: rows has shape"),
        ("x.npy x.npy --report x.npy", "ends in .html"),
        ("x.npy x.npy --report no/r.html", "folder doesn't exist"),
        ("x.npy x.npy --save-repro x.npy", "not a folder"),
        ("x.npy x.npy --empty-rows some", "'ignore'"),
        ("x.npy x.npy --rtol -1", "rtol"),
    ],
)
def test_bad_input(command, words, message):
    save(x=X, turned=X.T, none=X[:0])
    status, _, err = command("check", *words.split())
    assert status == 2 and message in err and err.count("\n") == 1


def test_a_job_can_be_sent_elsewhere_and_lists_its_files():
    job = parse(shlex.split("check x.npy y.npy --mask m.npy --rows r.npy --report p.html --save-repro d"))
    assert pickle.loads(pickle.dumps(job)) == job
    assert [str(name) for name in job.reads + job.writes] == ["x.npy", "y.npy", "m.npy", "r.npy", "p.html", "d"]


@pytest.mark.parametrize("more", [(), ("-o", "x.npy"), ("--axis", "0", "--max-memory", "1M")])
def test_run_checks_its_own_result(command, more):
    save(x=np.tile(X, (300, 1, 1)))
    status, out, _ = command("run", "x.npy", "--check", *more)
    assert status == 0 and "PASS  All 54,000 entries" in out


def test_run_is_checked_against_other_code_than_its_own(command, monkeypatch):
    def faulty(problem, threads):
        return lambda arrays, origin=None: arrays["out"].fill(0.1)

    save(x=np.tile(X, (300, 1, 1)))
    monkeypatch.setattr(native, "prepare", faulty)
    outcome = command("run", "x.npy", "--check", "--json")
    assert outcome.status == 1 and outcome.record["tensors"][0]["errors"]["failing_rows"] == 5400
