import csv
import io

import numpy as np
import pytest

from softmaxkit.timing import forms
from softmaxkit.timing.accuracy import Sample
from softmaxkit.timing.workloads import GRID, Case, random_cases
from support import backends

PEERS = ["onednn", "torch", "onnxruntime", "jax"]


def test_every_engine_gets_a_row_with_its_error(command):
    engines = ["native", *map(backends.require, PEERS)]
    outcome = command("bench", "--shape", "2,3,40,40", "--causal", "--scale", 0.125, "--rounds", 3, "--json")
    (case,) = outcome.record["cases"]
    assert outcome.status == 0 and sorted(result["backend"] for result in case["results"]) == sorted(engines)
    seconds = {result["backend"]: result["median_seconds"] for result in case["results"]}
    for result in case["results"]:
        assert result["form"] == ("api" if result["backend"] == "native" else "direct")
        assert 0 < result["error_eps"] < 50
        assert result["ratio_to_fastest"] == pytest.approx(result["median_seconds"] / min(seconds.values()))
        assert result["gigabytes_per_second"] == pytest.approx(2 * 9600 * 4 / 1e9 / result["median_seconds"])
    assert case["speedup"] == pytest.approx(min(seconds[peer] for peer in PEERS) / seconds["native"])


def test_names_stay_text_in_every_format(command):
    np.save("=[red]|x.npy", np.zeros((4, 9), "f4"))
    words = ("bench", "=[red]|x.npy", "--backend", "native", "--rounds", 3, "--backward", "--format")
    assert "=[red]|x.npy" in command(*words, "table").out
    assert r"| =\[red\]\|x.npy | native |" in command(*words, "markdown").out
    (row,) = csv.DictReader(io.StringIO(command(*words, "csv").out))
    assert (row["case"], row["backend"]) == ("'=[red]|x.npy", "native") and "backward" in row["work"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "say what to time"),
        (("--suite", "--causal"), "their own options"),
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


@pytest.mark.parametrize("engine", PEERS)
def test_each_direct_form_computes_the_same_thing(engine):
    backends.require(engine)
    direct = 0
    for case in [*GRID[9:], *random_cases(32, 0)[3::4], *random_cases(32, 1)[3::4]]:
        workload = small(case)._replace(dtype="f32").workload()
        problem, arrays = workload.bound()
        name, prepare = next(forms.forms(engine, workload, 1))
        if name == "direct" and not (engine == "onednn" and "sinks" in arrays):
            sample, result = Sample(problem, arrays), np.asarray(prepare()())
            assert sample.error([result[region] for region in sample.regions]) < 100, case
            direct += 1
    assert direct >= 29


def test_the_error_shows_a_wrong_result():
    problem, arrays = Case("tiny", (3, 50)).workload().bound()
    sample, y = Sample(problem, arrays), forms.FUNCTIONS["softmax", False](arrays["x"])
    assert sample.error([y]) < 8 < 80 < sample.error([y * np.float32(1 + 1e-5)]) < 95
    assert sample.error([np.where(y > 0.1, np.float32("nan"), y)]) == np.inf
