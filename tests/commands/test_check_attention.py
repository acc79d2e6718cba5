"""`check-attention`, and its conformance cases."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from softmaxkit_cli.commands import parse
from support import flash
from support.faults_kernel import NotApplicable

RNG = np.random.default_rng(0)
Q, K, V = (RNG.normal(size=(2, heads, 40, 16)).astype(np.float32) for heads in (4, 2, 2))
FILES = ("q.npy", "k.npy", "v.npy", "o.npy")


def attended(kind=flash.Flash, **keywords):
    return kind(Q, K, V, keywords, np.random.default_rng(0))


def save(output):
    for name, array in zip(FILES, (Q, K, V, output), strict=True):
        np.save(name, array)


def test_a_pass_with_an_additive_mask_and_the_log_sum_exp(command):
    mask = np.arange(40) < np.array([[40], [25]])
    right = attended(mask=mask[:, None, None], causal=True)
    save(right.run())
    np.save("mask.npy", np.where(mask, 0, -1e9).astype(np.float32))
    np.save("lse.npy", right.lse)
    words = ("check-attention", *FILES, "--causal", "--mask", "mask.npy", "--lse", "lse.npy")
    (tensor,) = command(*words, "--json").record["tensors"]
    assert (tensor["status"], tensor["scores"], tensor["options"]["scale"]) == ("pass", [2, 4, 40, 40], 0.25)
    assert "log-sum-exp" in command(*words, "-v").out
    assert command(*words[:-4]).status == 1


def test_a_failure_has_its_cause_a_page_and_rows_that_fail_alone(command):
    save(attended(scale=0.5, causal=True).run())
    status, out, _ = command("check-attention", *FILES, "--causal", "--report", "r.html", "--save-repro", "repro")
    assert status == 1 and "--scale 0.5" in out and "head 3 fails" in Path("r.html").read_text()
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", "repro/repro.sh"], capture_output=True, text=True, env=os.environ | path)
    assert done.returncode == 1 and "wrong-scale" in done.stdout


def test_layers_are_paired_by_a_pattern_in_a_batch(command):
    outputs = {"l0": attended().run(), "l1": attended(flash.HeadsTiled).run()}
    save_file(
        {
            f"{layer}.{name}": one
            for layer, o in outputs.items()
            for name, one in zip("qkvo", (Q, K, V, o), strict=True)
        },
        "d.safetensors",
    )
    Path("jobs.txt").write_text("check-attention " + " ".join(f"'d.safetensors:*.{name}'" for name in "qkvo"))
    record = command("batch", "jobs.txt").record
    assert [tensor["status"] for tensor in record["tensors"]] == ["pass", "fail"]
    assert record["causes"][0]["id"] == "head-mapping"


def test_shapes_that_do_not_fit_name_the_file_the_axis_and_the_flag(command):
    for name, array in zip(FILES, (Q, K, V, Q), strict=True):
        np.save(name, array.swapaxes(1, 2))
    status, _, err = command("check-attention", *FILES, "--window", "3", "--causal")
    assert status == 2 and "4 queries and 2 keys" in err and "use --order bshd" in err
    np.save("q.npy", Q.reshape(2, 40, 64))
    assert "q.npy: q has shape [2, 40, 64]" in (err := command("check-attention", *FILES).err) and "--heads" in err


@pytest.fixture(scope="session")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    assert parse(["cases", str(folder), "--op", "attention", "--dtype", "bf16,f32"]).execute()["status"] == "ok"
    return folder


def verdicts(kit, kind, dtypes):
    for words in filter(
        None, (shlex.split(line, comments=True) for line in (kit / "jobs.txt").read_text().splitlines())
    ):
        folder = (kit / words[1]).parent
        case = json.loads((folder / "case.json").read_text())
        inputs = {name: np.load(folder / one["file"]) for name, one in case["inputs"].items()}
        inputs = {name: one.view(ml_dtypes.bfloat16) if one.dtype.kind == "V" else one for name, one in inputs.items()}
        if case["dtype"] not in dtypes:
            continue
        q, k, v = (inputs.pop(name) for name in "qkv")
        try:
            observed = (
                kind(q, k, v, case["options"] | inputs, np.random.default_rng(1)).run()
                if kind
                else np.load(folder / "expected.npy")
            )
        except NotApplicable, KeyError:  # the case lacks what the fault is about
            continue
        np.save(folder / "observed.npy", observed)
        yield parse(words, kit).execute()


@pytest.mark.parametrize("kind", [flash.Flash, None], ids=["a right kernel", "the expected files"])
def test_right_results_pass_every_case(kit, kind):
    statuses = [record["status"] for record in verdicts(kit, kind, ("bf16", "f32"))]
    assert set(statuses) == {"pass"} and len(statuses) == len(list(kit.glob("*/case.json"))) > 60


@pytest.mark.parametrize("fault", flash.FAULTS, ids=lambda fault: fault.__name__)
def test_some_case_catches_and_names_each_planted_fault(kit, fault):
    assert any(
        record["causes"][:1] and record["causes"][0]["id"] == fault.id for record in verdicts(kit, fault, ("f32",))
    )
