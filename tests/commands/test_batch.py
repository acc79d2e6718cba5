"""`batch`: its lines, their order, resuming, and a real Dask cluster on loopback."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.tensors import assert_is_softmax, assert_refused, logits, softmax

X = logits(4, 9)
CHECK = "check x.npy y.npy"


@pytest.fixture(autouse=True)
def tensors(command):
    np.save("x.npy", X)
    np.save("y.npy", softmax(X).astype("f4"))
    np.save("wrong.npy", softmax(X, 0).astype("f4"))


@pytest.fixture
def batch(command):
    def run(lines, *words):
        Path("jobs.txt").write_text("\n".join(lines))
        return command("batch", "jobs.txt", *words)

    return run


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def statuses(text):
    return [record["status"] for record in records(text)]


def test_lines_as_people_save_them(command):
    Path("kit").mkdir()
    for name in ("#1.npy", r"a\b.npy", "it's $HOME; *.npy"):
        np.save(f"kit/{name}", X)
    lines = [
        "# title",
        "",
        "softmaxkit run #1.npy -o y.npy",
        "  # note",
        r"check a\b.npy y.npy  ",
        'run "it\'s $HOME; *.npy"',
    ]
    Path("kit/jobs.txt").write_text("\r\n".join(lines), "utf-8-sig", newline="")
    outcome = command("batch", "kit/jobs.txt")
    assert [(record["line"], record["status"]) for record in records(outcome.out)] == [
        (3, "ok"),
        (5, "pass"),
        (6, "ok"),
    ]
    assert outcome.status == 0 and "3 jobs" in outcome.err
    alone = command("check", r"kit/a\b.npy", "kit/y.npy", "--json").record
    assert records(outcome.out)[1].items() >= (alone | {"seconds": records(outcome.out)[1]["seconds"]}).items()


def test_jobs_from_stdin(spawn):
    process = spawn("batch", "-", stdin=subprocess.PIPE)
    out, _ = process.communicate(f"{CHECK}\ndiff y.npy wrong.npy\n".encode())
    assert (process.returncode, statuses(out)) == (1, ["pass", "fail"])


def test_a_bad_job_is_recorded_and_the_rest_go_on(batch):
    bad = {
        "bench x.npy": "starts with run, check",
        "softmaxkit": "starts with",
        "run 'x.npy": "quote is not closed",
        "run x.npy --help": "not a job",
        "run x.npy --axsi 1": "--axsi",
        "run x.npy | cat": "unexpected extra",
        "run <missing>&.npy": "No such file",
        "run x.npy -o -": "stdin or stdout",
        "run wrong.npy -o ./wrong.npy": "may be run twice",
        "run d.safetensors:* -o d.safetensors:*.y": "may be run twice",
    }
    outcome = batch(["check x.npy wrong.npy", *bad, CHECK], "--junit", "report.xml")
    assert outcome.status == 2 and statuses(outcome.out) == ["fail", *["error"] * len(bad), "pass"]
    for record, message in zip(records(outcome.out)[1:], bad.values(), strict=False):
        assert message in record["error"]
    assert "wrong-axis" in outcome.err
    (suite,) = ElementTree.parse("report.xml").getroot()
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["12", "1", "10"]
    assert suite[0][0].get("type") == "wrong-axis" and suite[7].get("name") == "line 8: run <missing>&.npy"


def test_what_stops_a_batch_before_it_starts(batch, command):
    assert_refused(batch(["# nothing", ""]), "no jobs")
    assert_refused(batch([CHECK], "--resume"), "-o")
    assert_refused(batch([CHECK], "-o", "jobs.txt"), "different files")
    assert_refused(batch(["run " + "x" * 70_000]), "limit")
    for words in ((), ("--resume",)):
        assert_refused(batch([CHECK], "-o", "y.npy", *words), "other than a batch's results")
    assert_is_softmax("y.npy", X)
    Path("jobs.txt").write_text(CHECK, "utf-16")
    assert_refused(command("batch", "jobs.txt"), "not UTF-8")


@pytest.mark.parametrize("failure", ["--axis 5", "--axsi 1"])
def test_an_old_file_does_not_stand_in_for_one_that_failed_to_be_written(batch, failure):
    lines = [f"run x.npy {failure} -o y.npy", "run y.npy -o z.npy", "diff z.npy x.npy", "run x.npy -o y.npy", CHECK]
    found = records(batch(lines).out)
    assert [record["status"] for record in found] == ["error", "error", "error", "ok", "pass"]
    assert "line 1 failed to write" in found[1]["error"] and "line 2" in found[2]["error"]


def chains(count):
    """Jobs that pass only if those that share a file keep their order."""
    for number in range(count):
        scratch, scale = f"scratch{number % 3}.npy", f"--scale {1 + number / 8}"
        yield f"run x.npy {scale} -o {scratch}"
        yield f"check x.npy ./{scratch} {scale}"
        yield f"run x.npy {scale} -o all.safetensors:{number}"
        yield f"diff all.safetensors:{number} {scratch}"


def assert_chains_are_right(text, count):
    assert [record["line"] for record in records(text)] == list(range(1, 4 * count + 1))
    assert statuses(text) == ["ok", "pass"] * 2 * count
    for name, tensor in load_file("all.safetensors").items():
        np.testing.assert_allclose(tensor, softmax(X.astype(float) * (1 + int(name) / 8)), 1e-4, 1e-37)
    assert len(load_file("all.safetensors")) == count


def test_processes_never_change_the_results(spawn):
    Path("jobs.txt").write_text("\n".join(chains(30)))
    assert_chains_are_right(spawn("batch", "jobs.txt", "--jobs", 4).communicate()[0], 30)


def test_resume_reruns_only_what_changed(batch):
    lines = [CHECK, "check x.npy wrong.npy", "run x.npy -o a.npy", "diff a.npy y.npy"]
    lines += ["run x.npy -o d.safetensors:a", "run d.safetensors:a -o d.safetensors:b"]

    def rerun(lines):
        before = [record["seconds"] for record in records(Path("out.jsonl").read_text().rpartition("\n")[0])]
        outcome = batch(lines, "-o", "out.jsonl", "--resume", "--json")
        after = records(Path("out.jsonl").read_text())
        assert [(record["line"], record["job"]) for record in after] == list(enumerate(lines, 1))
        fresh = [record["line"] for record in after if record["seconds"] not in before]
        assert outcome.status == 1 and outcome.record["reused"] == len(lines) - len(fresh)
        return fresh

    Path("out.jsonl").touch()
    assert rerun(lines) == [1, 2, 3, 4, 5, 6]
    assert rerun(lines) == []
    Path("a.npy").unlink()
    assert rerun(lines) == [3, 4]
    np.save("y.npy", np.load("y.npy"))
    assert rerun(lines) == [1, 4]
    lines = [f"{CHECK} --compute f16", *lines[:4], "run x.npy --axis 0 -o d.safetensors:a", lines[5]]
    assert rerun(lines) == [1, 6, 7]
    lines.append("diff y.npy y.npy")
    with Path("out.jsonl").open("a") as file:
        file.write('{"schema": 1, "command": "di')
    assert rerun(lines) == [8]


def wait_for_results(count):
    deadline = time.monotonic() + 120
    while not Path("out.jsonl").exists() or Path("out.jsonl").read_text().count("\n") < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_kills_lose_no_result(spawn):
    Path("jobs.txt").write_text("\n".join(f"run x.npy -o {number}.npy" for number in range(600)))
    seen = set()
    for count in (50, 200, None):
        process = spawn("batch", "jobs.txt", "-o", "out.jsonl", "--resume", "--jobs", 2)
        if count:
            wait_for_results(count)
            process.kill()
        process.communicate()
        whole = set(Path("out.jsonl").read_text().split("\n")[:-1])
        assert whole >= seen
        seen = whole
    assert process.returncode == 0
    assert [record["line"] for record in records(Path("out.jsonl").read_text())] == list(range(1, 601))


@pytest.fixture
def cluster(command):
    """A scheduler's address, and its two workers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    with ExitStack() as stack:

        def dask(*words):
            settings = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")
            Path("elsewhere").mkdir(exist_ok=True)
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *words, *settings], cwd="elsewhere", stderr=subprocess.PIPE
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def await_line(process, text):
            assert any(text in line for line in process.stderr)

        await_line(dask("scheduler", "--host", address), b"Scheduler at")
        workers = [dask("worker", address, "--host", "127.0.0.1", "--no-nanny", "--nthreads", "1") for _ in range(2)]
        for worker in workers:
            await_line(worker, b"Registered to")
        yield address, workers


@pytest.mark.long
def test_a_cluster_that_loses_every_worker(cluster, command, monkeypatch):
    Path("jobs.txt").write_text("\n".join(chains(40)))
    address, workers = cluster
    monkeypatch.setattr("softmaxkit_cli.batches.workers.CLUSTER_PATIENCE_SECONDS", 3)
    threading.Thread(target=lambda: (wait_for_results(20), [worker.kill() for worker in workers])).start()
    outcome = command("batch", "jobs.txt", "-o", "out.jsonl", "--scheduler", address)
    assert outcome.status == 2 and "has no workers" in outcome.err


def test_a_cluster_that_loses_a_worker(cluster, spawn):
    Path("jobs.txt").write_text("\n".join(chains(40)))
    address, workers = cluster
    process = spawn("batch", "jobs.txt", "-o", "out.jsonl", "--scheduler", address)
    wait_for_results(20)
    workers[0].kill()
    assert Path("out.jsonl").read_text().count("\n") < 160
    _, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    assert_chains_are_right(Path("out.jsonl").read_text(), 40)
