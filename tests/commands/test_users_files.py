"""No command changes a file other than the one named, or leaves what can't be computed again unsynced."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.tensors import logits

X = logits(4, 5)


@pytest.fixture(autouse=True)
def files(command):
    np.save("x.npy", X)
    save_file({"a": X}, "x.safetensors")
    Path("jobs.txt").write_text("run x.npy\n")


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("out.npy", "run x.npy -o out.npy"),
        ("out.safetensors", "run x.npy -o out.safetensors:p"),
        ("out.html", "diff x.npy x.npy --report out.html"),
        ("out.xml", "batch jobs.txt --junit out.xml"),
        ("out.jsonl", "batch jobs.txt -o out.jsonl"),
        ("out.jsonl", "batch jobs.txt -o out.jsonl --resume"),
    ],
)
def test_a_link_is_replaced_and_its_target_kept(command, link, name, words):
    old = Path("x.safetensors").read_bytes() if "safetensors" in name else b'{"schema": 1}\n'
    Path("blob").write_bytes(old)
    link(Path(name), "blob")
    assert command(*words.split()).status == 0
    assert Path("blob").read_bytes() == old != Path(name).read_bytes() and not Path(name).is_symlink()
    assert "safetensors" not in name or sorted(load_file(name)) == ["a", "p"]


def test_results_still_go_through_dev_stdout(spawn):
    with Path("log").open("w") as log:
        assert spawn("batch", "jobs.txt", "-o", "/dev/stdout", stdout=log).wait() == 0
    assert json.loads(Path("log").read_text())["status"] == "ok"


@pytest.mark.parametrize(
    ("words", "synced"),
    [
        ("x.npy -o y.npy", False),
        ("x.npy -o y.safetensors", False),
        ("x.npy -o x.npy", True),
        ("x.safetensors:a --bias x.npy -o ./x.npy", True),
        ("x.npy -o x.safetensors:p", True),
        ("x.safetensors:a -o x.safetensors:a", True),
    ],
)
def test_what_cannot_be_computed_again_is_synced_first_and_inputs_are_closed(command, monkeypatch, words, synced):
    events, rename = [], os.replace

    def replace(source, target):
        if Path(target).parent == Path():
            held = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
            events.append("open" if os.path.realpath(target) in held else "rename")  # Windows would refuse
        rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append("sync"))
    monkeypatch.setattr(os, "replace", replace)
    assert command("run", *words.split()).status == 0
    assert events == (["sync", "rename", "sync"] if synced else ["rename"])


@pytest.mark.parametrize("name", ["repro.sh", "repro.safetensors"])
@pytest.mark.parametrize("written_before", [False, True])
def test_save_repro_replaces_only_its_own(command, name, written_before):
    words = ("check", "x.npy", "x.npy", "--save-repro", "out", "--json")
    for _ in range(2 * written_before):
        assert command(*words).record["repro"]["script"] == "out/repro.sh"
    Path("out").mkdir(exist_ok=True)
    Path("out", name).write_text("mine")
    repro = command(*words).record["repro"]
    assert repro["script"] == "out/repro.1.sh" and Path("out", name).read_text() == "mine"
    assert command(*repro["command"].split()[1:]).status == 1


def test_a_job_cannot_replace_the_batchs_results(command):
    Path("jobs.txt").write_text("run x.npy -o results.npy")
    assert command("batch", "jobs.txt", "-o", "results.npy").status == 2
    assert "the batch's own files" in json.loads(Path("results.npy").read_text())["error"]
