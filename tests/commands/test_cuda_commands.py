"""`run`, `backends` and `bench` with the cuda backend."""

import csv
import functools
import io
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from softmaxkit.timing.workloads import GPU_SUITES
from support import backends, gpu, oracles
from support.cases import Case

BENCH = ("bench", "--shape", "2,3,8,8", "--causal", "--scale", 0.125, "--rounds", 3)
GPU_ENGINES = ["cuda", "torch-compile", "torch-eager"]


@pytest.fixture(autouse=True)
def available():
    backends.require("cuda")


@pytest.mark.parametrize(
    ("shape", "axis", "op", "backward"),
    [((2, 70_001), 1, "log-softmax", False), ((2, 50_001), 1, "softmax", True), ((5003, 3, 7), 0, "softmax", False)],
)
def test_rows_larger_than_memory_are_staged(command, shape, axis, op, backward):
    rng = np.random.default_rng(0)
    x, dy = rng.normal(0, 4, (2, *shape)).astype("f4")
    lengths = rng.integers(shape[axis] // 2, shape[axis], np.delete(shape, axis))
    sinks = rng.normal(9, 4, lengths.shape).astype("f4")
    for name, array in {"x": x, "dy": dy, "lengths": lengths, "sinks": sinks}.items():
        np.save(name, array)
    words = ["x.npy", "-o", "y.npy", "--op", op, "--axis", axis, "--lengths", "lengths.npy", "--sinks", "sinks.npy"]
    words += ["--grad", "dy.npy", "--from", "logits"] * backward
    with gpu.watching() as launches:
        outcome = command("run", *words, "--backend", "cuda", "--max-memory", "1M", "--threads", 2, "--json")
    assert outcome.status == 0 and outcome.record["tensors"][0]["passes"] == 2
    assert {job for job, _ in launches} == {"reduce", "merge", "apply"}
    keywords = {"lengths": lengths, "sinks": sinks, "from_logits": backward}
    oracles.assert_matches(Case(op, x, dy if backward else None, (axis,), keywords), np.load("y.npy"))


def test_tiles_of_whole_rows_know_their_place_under_a_causal_mask(command):
    x = np.random.default_rng(0).normal(0, 4, (3000, 16)).astype("f4")
    np.save("x.npy", x)
    words = ("--causal", "--align", "bottom-right", "--max-memory", "1M", "--threads", 2, "--json")
    (tensor,) = command("run", "x.npy", "-o", "y.npy", "--backend", "cuda", *words).record["tensors"]
    assert tensor["tiles"] > 1 and tensor["passes"] == 1
    oracles.assert_matches(Case("softmax", x, None, (1,), {"causal": "bottom-right"}), np.load("y.npy"))


def test_without_a_gpu_every_command_says_why(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(3, "f4"))
    program = """
from softmaxkit_cli.session import respond
for line in ("backends", "run x.npy -o y.npy --backend cuda", "bench x.npy --backend cuda"):
    print(respond([*line.split(), "--json"]))
"""
    settings = {"env": gpu.COMPILING | {"CUDA_VISIBLE_DEVICES": ""}, "cwd": tmp_path, "text": True}
    lines = subprocess.check_output([sys.executable, "-c", program], **settings).splitlines()
    (listing, *refusals), statuses = map(json.loads, lines[::2]), lines[1::2]
    (cuda,) = (one for one in listing["backends"] if one["name"] == "cuda")
    assert not cuda["available"] and ("without CUDA" in cuda["reason"] or "no NVIDIA GPU" in cuda["reason"])
    assert statuses == ["0", "2", "2"] and all(cuda["reason"] in str(record["error"]) for record in refusals)
    assert not (tmp_path / "y.npy").exists()


def test_the_interpreter_is_never_timed(command, monkeypatch):
    monkeypatch.setattr(gpu.device, "INTERPRETED", True)
    outcome = command(*BENCH, "--backend", "cuda")
    assert outcome.status == 2 and "TRITON_INTERPRET" in outcome.err and not outcome.out


class Timeline:
    """Stands in for the GPU's events. Its time passes only in our launches, PyTorch's softmax, copies and waits."""

    def __init__(self):
        self.milliseconds = 0.0

    def taking(self, milliseconds, function):
        def timed(*arguments, **keywords):
            self.milliseconds += milliseconds
            return function(*arguments, **keywords)

        return timed

    def event(self, enable_timing):
        event = mock.Mock(spec=["record", "elapsed_time", "at"])
        event.record = lambda: setattr(event, "at", self.milliseconds)
        event.elapsed_time = lambda later: later.at - event.at
        return event


@pytest.fixture
def pretend_gpu(monkeypatch):
    from softmaxkit.timing import gpu_clock, gpu_race

    timeline = Timeline()
    for owner, name, value in [
        (gpu_race, "_refuse_interpreter", lambda: None),
        (gpu_clock, "EVICTING_BYTES", 64),
        (gpu_clock, "CALLS", 1),
        (torch.cuda, "Event", timeline.event),
        (torch.cuda, "synchronize", lambda: None),
        (torch.cuda, "_sleep", timeline.taking(1000, lambda cycles: None)),
        (gpu.Launcher, "start", timeline.taking(2, gpu.Launcher.start)),
        (torch.Tensor, "softmax", timeline.taking(6, torch.Tensor.softmax)),
        (torch.Tensor, "copy_", timeline.taking(1, torch.Tensor.copy_)),
        (torch, "compile", lambda function, **_: timeline.taking(-2, function)),
    ]:
        monkeypatch.setattr(owner, name, value)


def test_figures_come_from_device_events(command, pretend_gpu):
    record = command(*BENCH, "--backend", "cuda", "--json").record
    (case,) = record["cases"]
    medians = {result["backend"]: result["median_seconds"] for result in case["results"]}
    assert medians == pytest.approx({"cuda": 0.002, "torch-compile": 0.004, "torch-eager": 0.006})
    assert all(0 < result["error_eps"] < 8 for result in case["results"])
    assert (case["device"], case["fastest_peer"], case["speedup"]) == ("gpu", "torch-compile", pytest.approx(2))
    assert case["transfer_seconds"].keys() == {"to_device", "to_host"} and record["summary"] is None
    means = {name: summary["geometric_mean"] for name, summary in record["gpu_summary"].items()}
    assert means == pytest.approx({"torch-eager": 3, "torch-compile": 2, "copy": 0.5})


def test_transfer_is_shown_apart_in_every_format(command, pretend_gpu, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    words = (*BENCH, "--backend", "cuda", "--format")
    table = command(*words, "table").out
    assert "to the GPU" in table and "3.00x the speed of torch-eager" in table and "…" not in table
    assert [line.split()[0] for line in table.splitlines() if "%" in line] == GPU_ENGINES
    assert "to the GPU" in command(*words, "markdown").out
    rows = list(csv.DictReader(io.StringIO(command(*words, "csv").out)))
    assert [row["backend"] for row in rows] == GPU_ENGINES and {"to_device_seconds", "to_host_seconds"} < rows[0].keys()


def test_all_adds_a_gpu_table_beside_the_cpu_one(command, pretend_gpu, monkeypatch):
    monkeypatch.setattr("softmaxkit_cli.jobs.bench.has_gpu_driver", lambda: True)
    monkeypatch.setattr("softmaxkit_cli.jobs.bench.CPU_PEERS", ())
    cases = command(*BENCH, "--json").record["cases"]
    engines = {case["device"]: [result["backend"] for result in case["results"]] for case in cases}
    assert engines == {"cpu": ["native"], "gpu": GPU_ENGINES}


def test_a_peer_that_fails_is_named_and_the_rest_are_timed(command, pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=RuntimeError("no compiler\nand a long story")))
    (case,) = command(*BENCH, "--backend", "cuda", "--json").record["cases"]
    assert case["refusals"] == {"torch-compile": "failed: no compiler"} and len(case["results"]) == 2
    (case,) = command(*BENCH, "--out-dtype", "f16", "--backend", "cuda", "--json").record["cases"]
    assert case["refusals"].keys() == {"torch-compile"} and case["speedup"]


@pytest.mark.parametrize("suite", GPU_SUITES)
def test_gpu_suites(command, pretend_gpu, monkeypatch, suite):
    small = [case._replace(shape=tuple(min(length, 5) for length in case.shape)) for case in GPU_SUITES[suite]]
    monkeypatch.setitem(GPU_SUITES, suite, small)
    cases = command("bench", "--gpu-suite", suite, "--rounds", 3, "--json").record["cases"]
    assert [(case["name"], len(case["results"])) for case in cases] == [(case.name, 3) for case in small]
    assert all(result["error_eps"] < 16 for case in cases for result in case["results"])


def test_the_peers_recipe_traces_as_one_graph(monkeypatch):
    from softmaxkit.backends.adapter import Laid
    from softmaxkit.options import Options
    from softmaxkit.timing import gpu_peers, workloads
    from softmaxkit.timing.accuracy import Yardstick

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    for op in ("softmax", "log-softmax"):
        options = Options(op=op, causal=True, softcap=5.0, from_logits=True)
        workload = workloads.Benchmark(op, (2, 3, 9, 9), options, backward=True, extras=("sinks", "bias")).workload()
        laid = Laid(*workload.bound(), None, np.dtype("f4"))
        function, tensors = gpu_peers.eager(laid, gpu.device.current())
        result = laid.mended(gpu.pytorch.to_numpy("out", gpu_peers.compiled(function)(tensors)))
        assert Yardstick(*workload.bound()).error([result]) < 16


@gpu.needs_gpu
def test_bench_on_a_real_gpu(command):
    (case,) = command(*BENCH, "--backend", "cuda", "--json").record["cases"]
    assert sorted(result["backend"] for result in case["results"]) == GPU_ENGINES
    assert all(result["error_eps"] < 50 for result in case["results"])
