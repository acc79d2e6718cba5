"""Commands give no false pass and misread nothing, on files and flags as they really come."""

import json
import os
import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import softmaxkit as sk
from softmaxkit import system
from softmaxkit_cli import commands
from softmaxkit_cli.batches import lines
from support.backends import require
from support.tensors import assert_is_softmax, assert_refused, logits

X = logits(4, 5)


def folders():
    for name in "AB":
        Path(name).mkdir()
        np.save(f"{name}/x.npy", X)


def test_linked_folders_are_compared_and_loops_end(command):
    folders()
    for seed, name in enumerate("AB"):
        Path(f"real{name}").mkdir()
        np.save(f"real{name}/l.npy", logits(4, 5, seed=seed))
        Path(name, "layers").symlink_to(f"../real{name}")
        Path(name, "loop").symlink_to(".")
    record = command("diff", "A", "B", "--json").record
    assert [(one["name"], one["status"]) for one in record["tensors"]] == [("layers/l", "fail"), ("x", "pass")]


@pytest.mark.parametrize("link", ["y.npy", "layers"])
def test_a_link_that_leads_nowhere_is_no_pass(command, link):
    folders()
    for name in "AB":
        Path(name, link).symlink_to("gone")
    assert command("diff", "A", "B").status == 2


def save_external(values):
    tensor = onnx.numpy_helper.from_array(X)
    onnx.external_data_helper.set_external_data(tensor, "values.bin")
    tensor.ClearField("raw_data")
    if not Path("x.pb").exists():
        onnx.save_tensor(tensor, "x.pb")
    values.tofile("values.bin")


@pytest.mark.parametrize(
    ("job", "save"),
    [
        ("diff A B", lambda values: np.save("B/x.npy", values)),
        ("diff A C", lambda values: np.save("elsewhere/x.npy", values)),
        ("diff A/x.npy x.pb", save_external),
    ],
)
def test_resume_sees_every_change(command, job, save):
    folders()
    for name in ("elsewhere", "C"):
        Path(name).mkdir()
    Path("B/latest").symlink_to("gone")
    Path("C/x.npy").symlink_to("../elsewhere/x.npy")
    Path("jobs.txt").write_text(job)
    save(X)
    words = ("batch", "jobs.txt", "-o", "r.jsonl", "--resume", "--json")
    assert command(*words).status == 0 and command(*words).record["reused"] == 1
    save(X + 1)
    assert command(*words).status == 1


def test_nan_on_both_sides_is_in_the_first_line_of_several(command):
    x = X.copy()
    x[0, 0] = np.nan
    save_file({"a.x": X, "a.y": sk.softmax(X), "b.x": x, "b.y": sk.softmax(x)}, "d.safetensors")
    for words in (("diff", "d.safetensors", "d.safetensors"), ("check", "d.safetensors:*.x", "d.safetensors:*.y")):
        outcome = command(*words)
        assert outcome.status == 0 and "NaN" in outcome.out.splitlines()[0]


@pytest.mark.parametrize(("flag", "shape"), [("--mask", (4, 6)), ("--bias", (4, 6)), ("--lengths", (4,))])
@pytest.mark.parametrize("order", "CF")
def test_the_advice_for_an_ambiguous_operand_works(command, flag, shape, order):
    x, lengths = logits(4, 4, 6), np.array([6, 1, 2, 3])
    value = {"--mask": np.arange(6) < lengths[:, None], "--bias": logits(4, 6), "--lengths": lengths}[flag]
    np.save("x.npy", x)
    np.save("m.npy", np.array(value, order=order))
    refusal = command("run", "x.npy", flag, "m.npy")
    assert_refused(refusal, "more than one way")
    advice = shlex.split(refusal.err.partition("; use ")[2].partition(" or ")[0].partition(" for ")[0])
    assert command("run", "x.npy", flag, *["m.npy"] * (flag == "--mask"), *advice, "-o", "y.npy").status == 0
    assert np.load("y.npy").tobytes() == sk.softmax(x, **{flag[2:]: value[:, None]}).tobytes()


def test_an_inverted_mask_of_zeros_pads_nothing(command):
    np.save("x.npy", X)
    np.save("pad.npy", np.zeros_like(X))
    assert command("run", "x.npy", "--mask", "pad.npy", "--invert-mask", "-o", "y.npy").status == 0
    assert_is_softmax("y.npy", X)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run x.npy --axis 0 --axis=1", "--axis is given 2 times; give it once, with commas"),
        ("run x.npy -o a.npy --output b.npy", "--output is given 2 times"),
        ("check x.npy x.npy --mask a.npy --mask b.npy", "--mask is given 2 times"),
        ("bench --shape 3,7 --shape 5,3", "--shape is given 2 times"),
        ("run x.npy --flatten", "use --axis 1"),
    ],
)
def test_no_flag_is_silently_without_effect(command, words, message):
    np.save("x.npy", X)
    assert_refused(command(*words.split()), message)


@pytest.mark.parametrize("save", [np.save, lambda path, x: np.savez(path.replace("npy", "npz"), x=x)])
@pytest.mark.parametrize("dtype", [np.dtype(ml_dtypes.bfloat16).newbyteorder(">"), ml_dtypes.float8_e5m2])
def test_types_that_numpy_saves_under_odd_names(command, save, dtype):
    x = X.astype(dtype)
    save("x.npy", x)
    (path,) = Path().iterdir()
    assert command("run", path, "--out-dtype", "f32", "-o", "y.npy").status == 0
    assert_is_softmax("y.npy", x)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_members_checksum_is_verified(command, save):
    save("a.npz", x=logits(400, 500))
    content = bytearray(Path("a.npz").read_bytes())
    content[400_000] ^= 1
    Path("a.npz").write_bytes(content)
    assert_refused(command("run", "a.npz"), "damaged")


def test_an_archive_of_many_members_needs_few_descriptors(spawn):
    np.savez_compressed("a.npz", **{f"t{number}": X + number for number in range(150)})
    few = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))  # noqa: E731
    assert spawn("run", "a.npz:*", "-o", "y.safetensors", preexec_fn=few).wait() == 0
    assert_is_softmax(load_file("y.safetensors")["t149"], X + 149)


def test_one_unreadable_tensor_does_not_stop_the_others(command):
    for name, x in (("a", X), ("b", X * 2), ("y", sk.softmax(X))):
        np.savez(f"{name}.npz", config=np.array({"a": 1}), x=x)
    expected = {"info a.npz --stats": 0, "diff a.npz a.npz": 2, "diff a.npz b.npz": 1, "check a.npz:* y.npz:*": 2}
    for words, status in (expected | {"run a.npz:* -o y.safetensors": 2}).items():
        record, outcome = command(*words.split(), "--json").record, command(*words.split())
        assert [one["name"] for one in (*record["tensors"], *record["left_out"])] == ["x", "config"]
        assert outcome.status == status and "pickled" in outcome.out
    assert_is_softmax(load_file("y.safetensors")["x"], X)


def test_a_tensor_with_an_empty_name(command):
    save_file({"": X, "a": X}, "s.safetensors")
    assert command("diff", "s.safetensors", "s.safetensors").status == command("info", "s.safetensors").status == 0


def test_a_huge_malformed_header_is_refused_unparsed(command, monkeypatch):
    header = b'{"a":[' + b"[]," * 2_000_000
    Path("bad.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    Path("bad.index.json").write_bytes(header)
    Path("bad.json").write_bytes(b'{"a":[' + b"[[[[[]]]]]," * 2_000_000)
    monkeypatch.setattr(json, "loads", None)
    for name in ("bad.safetensors", "bad.index.json"):
        assert_refused(command("info", name), "more than 2,500,000 values")
    assert_refused(command("info", "bad.json"), "more than 10,000,000 values")
    Path("bad.txt").write_bytes(b"[[[[[[]]]]]]," * 2_000_000)
    assert_refused(command("info", "bad.txt"), "more than 10,000,000 lists")


@pytest.mark.parametrize("backend", ["onnxruntime", "reference", "native"])
def test_many_cores_are_no_reason_to_refuse_a_long_row(command, backend):
    require(backend)
    x = logits(8, 151_936)
    np.save("x.npy", x)
    assert command("run", "x.npy", "--backend", backend, "--threads", 64, "-o", "y.npy").status == 0
    np.testing.assert_allclose(np.load("y.npy"), sk.softmax(x), 1e-4)


@pytest.mark.parametrize(("flags", "threads"), [("", 4), ("--threads 7", 7)])
def test_jobs_share_the_cores(monkeypatch, flags, threads):
    task = lines.task_for(1, f"run x.npy {flags}", Path(), commands.parse)
    monkeypatch.setattr(system, "usable_cores", lambda: 32)
    monkeypatch.setattr(type(task.job), "execute", lambda job: {"threads": job.limits.threads})
    assert task.execute(8)["threads"] == threads


@pytest.mark.parametrize("lines", [2, 50_000], ids=["finished", "killed"])
def test_a_parallel_batch_leaves_no_worker_and_no_temporary_file(spawn, lines):
    np.save("x.npy", X)
    Path("jobs.txt").write_text("run x.npy\n" * lines)
    Path("temporary").mkdir()
    with spawn("batch", "jobs.txt", "-j", 2, env=os.environ | {"TMPDIR": str(Path("temporary").absolute())}) as batch:
        batch.stdout.readline()
        workers = psutil.Process(batch.pid).children(recursive=True)
        if lines > 2:
            assert len(workers) >= 2
            batch.send_signal(signal.SIGKILL)
        batch.communicate()

    def alive():
        return [one for one in psutil.process_iter(["status"]) if one in workers and one.info["status"] != "zombie"]

    deadline = time.monotonic() + 30
    while alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not alive() and not list(Path("temporary").iterdir())


@pytest.mark.parametrize("words", ["run é.npy", "info é.npy", "diff é.npy é.npy", "run --help"])
def test_any_encoding_can_print_a_report(spawn, words):
    np.save("é.npy", X)
    assert spawn(*words.split(), env=os.environ | {"PYTHONIOENCODING": "ascii"}).wait() == 0


@pytest.mark.parametrize("words", ["diff x.npy x.npy", "diff x.npy x.npy --json", "run x.npy -o -", "--help"])
@pytest.mark.parametrize("redirection", [">&-", ">/dev/full", ">&- 2>&-"])
def test_an_error_while_printing_is_no_mismatch(command, words, redirection):
    np.save("x.npy", X)
    line = f"{sys.executable} -m softmaxkit_cli {words} {redirection}"
    assert subprocess.run(line, shell=True, capture_output=True).returncode == 2
