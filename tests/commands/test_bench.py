import csv
import io
from contextlib import closing

import numpy as np
import pytest

from softmaxkit import api, reference
from softmaxkit import backends as registry
from softmaxkit.options import Options
from softmaxkit.sources import everything
from softmaxkit.timing import worker
from softmaxkit.timing.accuracy import Yardstick
from softmaxkit.timing.worker import Worker
from softmaxkit.timing.workloads import GRID, Benchmark, random_cases
from softmaxkit_cli.reports import bench
from softmaxkit_cli.reports.terminal import console_for
from support import backends
from support.sampling import mostly_long
from support.tensors import assert_refused

PEERS = ["onednn", "torch", "onnxruntime", "jax", "xnnpack", "openvino"]


def test_every_engine_gets_a_row_with_its_error(command):
    peers = [backends.require(peer) for peer in PEERS if backends.has_a_build(peer)]
    engines = ["native", *peers]
    outcome = command("bench", "--shape", "2,3,40,40", "--causal", "--scale", 0.125, "--rounds", 3, "--json")
    (case,) = outcome.record["cases"]
    assert outcome.status == 0 and sorted(result["backend"] for result in case["results"]) == sorted(engines)
    seconds = {result["backend"]: result["median_seconds"] for result in case["results"]}
    for result in case["results"]:
        assert result["form"] == ("api" if result["backend"] == "native" else "direct")
        assert 0 < result["error_eps"] < 50
        assert result["ratio_to_fastest"] == pytest.approx(result["median_seconds"] / min(seconds.values()))
        assert result["gigabytes_per_second"] == pytest.approx(2 * 9600 * 4 / 1e9 / result["median_seconds"])
    assert case["speedup"] == pytest.approx(min(seconds[peer] for peer in peers) / seconds["native"])


def test_names_stay_text_in_every_format(command):
    np.save("=[red]|x.npy", np.zeros((4, 9), "f4"))
    words = ("bench", "=[red]|x.npy", "--backend", "native", "--rounds", 3, "--backward", "--format")
    assert "=[red]|x.npy" in command(*words, "table").out
    assert r"| =\[red\]\|x.npy | native |" in command(*words, "markdown").out
    (row,) = csv.DictReader(io.StringIO(command(*words, "csv").out))
    assert (row["case"], row["backend"]) == ("'=[red]|x.npy", "native") and "backward" in row["work"]


def test_the_widest_table_fits_80_columns(command, monkeypatch):
    record = command("bench", "--shape", "4,4", "--backend", "native", "--rounds", 3, "--json").record
    results = record["cases"][0]["results"]
    slow = {"median_seconds": 0.0123, "gigabytes_per_second": 0.00123, "ratio_to_fastest": 123.0, "error_eps": 1.39e6}
    results.append(results[0] | slow | {"backend": "onnxruntime", "form": "adapted"})
    monkeypatch.setenv("COLUMNS", "80")
    bench.draw(record, console_for(stream := io.StringIO()))
    (row,) = (line.split() for line in stream.getvalue().splitlines() if line.startswith("onnxruntime*"))
    assert {"12.3", "0.00123", "123.00x", "1.39e+06"} < set(row) and "…" not in stream.getvalue()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "say what to time"),
        (("--suite", "--causal"), "their own options"),
        (("--suite", "--gpu-suite", "patterns"), "say what to time"),
        (("--only", "nothing"), "no case nothing"),
        (("--shape", "4,0"), "at least 1"),
        (("--shape", "100000,100000"), "limit"),
        (("--shape", "4,4", "--backend", "tensorrt"), "no backend 'tensorrt'"),
    ],
)
def test_refusals(command, words, message):
    outcome = command("bench", *words)
    assert outcome.status == 2 and message in outcome.err


def test_a_chosen_engine_that_cannot_do_the_work_is_not_replaced(command):
    outcome = command("bench", "--shape", "4,4", "--dtype", "f64", "--backend", backends.require("onednn"))
    assert outcome.status == 2 and "no f64 kernel" in outcome.err


def small(case):
    return case._replace(shape=tuple(min(length, 9) for length in case.shape))


@mostly_long("engine", PEERS, quick=2)
def test_bench_times_what_the_backend_runs(engine):
    backends.require(engine)
    cases = [*GRID[9:], *random_cases(32, 0)[3::4], *random_cases(32, 1)[3::4]]
    with closing((one := Worker(engine, 1)).child):
        for case in [*cases, GRID[0]._replace(options=Options(op="logsumexp"))]:
            workload = small(case)._replace(dtype="f32").workload()
            problem, arrays = workload.bound()
            form, _, (result,) = one.ask(worker.take, workload, [everything(problem.operands["out"].shape)])
            exact = reference.evaluate(problem, arrays, (0,) * len(problem.shape), reference.over_whole_rows(problem))
            # With an absolute part, since peers round away the logarithm of a row's winner.
            np.testing.assert_allclose(result, exact, rtol=1e-4, atol=5e-5, err_msg=case.name)
            backend = registry.load(engine).prepare(problem, 1)
            backend(arrays | {"out": (out := problem.allocate())})
            assert form == "direct" and result.tobytes() == out.tobytes()


def test_the_error_shows_a_wrong_result():
    problem, arrays = Benchmark("tiny", (3, 50)).workload().bound()
    sample, y = Yardstick(problem, arrays), api.FUNCTIONS["softmax", False](arrays["x"])
    assert sample.error([y]) < 8 < 80 < sample.error([y * np.float32(1 + 1e-5)]) < 95
    assert sample.error([np.where(y > 0.1, np.float32("nan"), y)]) == np.inf


@pytest.mark.long
def test_series(command):
    backends.require("torch")
    record = command("bench", "--series", "--rounds", 3, "--json").record
    assert len(record["series"]) == 11 and all(min(one["seconds"].values()) > 0 for one in record["series"])
    assert_refused(command("bench", "--series", "--causal"), "its own")
