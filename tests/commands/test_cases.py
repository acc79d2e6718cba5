"""`cases`, as a kernel author uses it: read case.json, write observed.npy, run jobs.txt."""

import json
import shlex
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from softmaxkit.verify.diagnosis.causes import IDS
from softmaxkit_cli.commands import parse
from support.cases import Case
from support.faults import FAULTS
from support.faults_kernel import Kernel, NotApplicable
from support.sampling import mostly_long

SMALL = ("--op", "softmax", "--dtype", "f32", "--feature", "mask")


@pytest.fixture(scope="session")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a kit")
    assert parse(["cases", str(folder)]).execute()["status"] == "ok"
    return folder


def load(path):
    array = np.load(path)
    return array.view(ml_dtypes.bfloat16) if array.dtype.kind == "V" else array


def read_case(folder):
    parameters = json.loads((folder / "case.json").read_text())
    inputs = {name: load(folder / tensor["file"]) for name, tensor in parameters["inputs"].items()}
    x, dy, options = inputs.pop("x"), inputs.pop("dy", None), parameters["options"]
    assert list(x.shape) == parameters["shape"]
    return Case(parameters["op"], x, dy, (options.pop("axis") % x.ndim,), options | inputs)


def verdicts(kit, kernel, wanted=lambda name: True):
    """Each job's record, once the kernel has written its result. A kernel gives None for what it can't do."""
    for line in (kit / "jobs.txt").read_text().splitlines():
        if words := shlex.split(line, comments=True):
            observed = kit / words[2]
            if wanted(observed.parent.name) and (result := kernel(read_case(observed.parent))) is not None:
                np.save(observed, result)
                yield observed.parent.name, parse(words, kit).execute()


def failures(kit, kernel, dtype):
    records = dict(verdicts(kit, kernel, lambda name: f"-{dtype}-" in name))
    assert len(records) > 100
    assert not [record["error"] for record in records.values() if record["error"]]
    return {
        name: record["causes"][0]["id"] if record["causes"] else None
        for name, record in records.items()
        if record["status"] != "pass"
    }


@mostly_long("dtype", ["bf16", "f32", "f16", "f64"], quick=1)
def test_native_passes_every_case(kit, dtype):
    assert failures(kit, Case.run, dtype) == {}


@pytest.mark.long
def test_native_gives_each_cases_expected_output(kit):
    """`check` takes long rows' right values from native itself, so those need the NumPy definition's file."""
    folders = [path.parent for path in kit.glob("*/case.json")]
    assert len(folders) > 400
    for folder in folders:
        case, expected = read_case(folder), load(folder / "expected.npy")
        if case.dy is None:
            limits = ml_dtypes.finfo(expected.dtype)
            steps = 1 if expected.itemsize == 2 else 1000  # a scale rounds z, and the reference rounds z - max
            result, expected = (array.astype(np.float64) for array in (case.run(), expected))
            np.testing.assert_allclose(result, expected, steps * float(limits.eps), 2 * float(limits.tiny))


def test_the_expected_outputs_are_those_of_an_independent_kernel(kit):
    compared = 0
    for folder in kit.glob("*-f64-*"):
        case = read_case(folder)
        if "layout" not in case.keywords:
            np.testing.assert_allclose(load(folder / "expected.npy"), Kernel(case, None).run(), 1e-9, 1e-14)
            compared += 1
    assert compared > 100


def planted(fault):
    rng = np.random.default_rng(0)

    def kernel(case):
        try:
            return None if "layout" in case.keywords else fault(case, rng).run()
        except NotApplicable:
            return None

    return kernel


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_some_case_catches_and_names_each_planted_fault(kit, fault):
    dtype = "-f16-" if fault.__name__ == "NoMaxShiftInHalf" else "-f32-"
    records = verdicts(kit, planted(fault), lambda name: dtype in name)
    assert any(
        record["status"] == "fail" and record["causes"][:1] and record["causes"][0]["id"] == fault.id
        for _, record in records
    )


def test_every_cause_has_a_planted_fault():
    """But for one that no kernel can make, and those of logsumexp and of codes, which the cases don't cover."""
    codes = {"wrong-zero-point", "wrong-output-scale"}
    assert {fault.id for fault in FAULTS} == set(IDS) - codes - {"swapped-arguments", "lse-base", "shift-not-restored"}


def pytorch(case):
    """What a model would write: `masked_fill` with -inf, the built-in operation, and autograd's formulas."""
    if case.keywords.keys() - {"mask", "lengths", "causal", "window"}:
        return None
    dtype, (axis,) = getattr(torch, case.x.dtype.name), case.axes
    x, dy = (None if array is None else torch.tensor(array.astype(float)).to(dtype) for array in (case.x, case.dy))
    dropped, name = torch.tensor(~Kernel(case, None).kept()), case.op.replace("-", "_")
    if dy is None:
        result = getattr(torch, name)(x.masked_fill(dropped, -torch.inf), axis)
    else:
        result = getattr(torch, f"_{name}_backward_data")(dy, x, axis, dtype).masked_fill(dropped, 0)
    return result.double().numpy().astype(case.x.dtype)


@mostly_long("dtype", ["f16", "f32", "bf16", "f64"], quick=1)
def test_what_pytorch_fails_and_why(kit, dtype):
    empty = ("infinite-rows", "empty-rows", "lengths", "bottom-right-19x5", "left-padding")
    known = {f"{op}-{dtype}-{name}": "empty-rows" for op in ("softmax", "log-softmax") for name in empty}
    for name in ("backward-mask", "backward-empty-rows"):
        known[f"log-softmax-{dtype}-{name}"] = "grad-includes-dropped"
    if dtype == "f16":
        known["log-softmax-f16-flat-70001"] = "narrow-accumulator"
    assert failures(kit, pytorch, dtype) == known


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_filters_choose_cases_without_changing_them(command, kit):
    record = command("cases", "few", *SMALL, "--feature", "window,sinks", "--json").record
    assert {case["feature"] for case in record["cases"]} == {"mask", "window", "sinks"}
    assert all(case["name"].startswith("softmax-f32-") for case in record["cases"])
    assert Path("few/jobs.txt").read_text().splitlines()[1:] == [case["job"] for case in record["cases"]]
    assert Path("few/softmax-f32-mask/x.npy").read_bytes() == (kit / "softmax-f32-mask/x.npy").read_bytes()


@pytest.mark.parametrize("seed", [0, 1])
def test_writing_again_sets_earlier_results_aside_and_keeps_the_users_files(command, seed):
    assert "softmaxkit batch kit/jobs.txt" in command("cases", "kit", *SMALL).out
    Path("kit/notes.txt").write_text("mine")
    before = contents("kit")
    for number in (1, 2):
        for path in Path("kit").glob("*/expected.npy"):
            shutil.copy(path, path.with_name("observed.npy"))
        assert command("batch", "kit/jobs.txt").status == 0
        assert "run your kernel again" in command("cases", "kit", *SMALL, "--seed", seed).out
        assert command("batch", "kit/jobs.txt").status == 2
        assert Path(f"kit/softmax-f32-mask/observed.{number}.npy").exists()
    after = contents("kit")
    assert (after["softmax-f32-mask/x.npy"] != before["softmax-f32-mask/x.npy"]) == bool(seed)
    assert after["notes.txt"] == b"mine"
    assert after["softmax-f32-mask/observed.1.npy"] == before["softmax-f32-mask/expected.npy"]


@pytest.mark.parametrize("written_before", [False, True])
@pytest.mark.parametrize("name", ["jobs.txt", "softmax-f32-empty-rows/x.npy", ".softmaxkit-cases"])
def test_a_file_that_it_did_not_write_stops_it_before_any_change(command, name, written_before):
    if written_before:
        command("cases", "kit", *SMALL)
    Path("kit", name).parent.mkdir(parents=True, exist_ok=True)
    Path("kit", name).write_text("mine")
    before = contents("kit")
    outcome = command("cases", "kit", *SMALL, "--seed", 1)
    assert outcome.status == 2
    assert name in outcome.err
    assert contents("kit") == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["kit", "--dtype", "f8"], "--dtype takes f16, bf16, f32, f64"),
        (["kit", "--feature", "tails,"], "--feature takes tails"),
        (["kit", "--seed", "-1"], "--seed"),
        (["taken"], "taken is not a folder"),
        ([""], "not a folder name"),
    ],
)
def test_bad_requests_are_refused(command, words, message):
    Path("taken").write_text("mine")
    outcome = command("cases", *words)
    assert outcome.status == 2
    assert message in outcome.err
    assert contents(".") == {"taken": b"mine"}
