"""The user's own kernel as a backend."""

import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import softmaxkit as sk

C = """
#include <math.h>
#include <stdint.h>
#define KERNEL(name) void name(const float *x, float *y, int64_t rows, int64_t length)
static void run(const float *x, float *y, int64_t rows, int64_t length, float start) {
    for (; rows--; x += length, y += length) {
        float peak = start;
        double total = 0;
        for (int64_t i = 0; i < length; i++) peak = x[i] > peak ? x[i] : peak;
        for (int64_t i = 0; i < length; i++) total += y[i] = peak == -INFINITY ? 0 : expf(x[i] - peak);
        for (int64_t i = 0; i < length; i++) y[i] = peak == -INFINITY ? 0 : y[i] / total;
    }
}
KERNEL(right) { run(x, y, rows, length, -INFINITY); }
KERNEL(seeded) { run(x, y, rows, length, 0); }
KERNEL(fragile) {
    if (length == 7) *(volatile int *)0 = 0;
    for (volatile int spin = length == 9; spin;) {}
    if (length == 15) y[rows * length] = 0;
    right(x, y, rows, length);
}
KERNEL(idle) {}
KERNEL(before) { right(x, y, rows, length); y[-1] = 0; }
KERNEL(nan_after) { right(x, y, rows, length); y[rows * length] = NAN; }
KERNEL(scales_after) { right(x, y, rows, length); y[rows * length + 3] *= 0.5f; }
KERNEL(in_input) { right(x, y, rows, length); ((float *)x)[5] = 0; }
KERNEL(after_input) { right(x, y, rows, length); ((float *)x)[rows * length] = 0; }
KERNEL(copies_after) { right(x, y, rows, length); y[rows * length] = x[rows * length]; }
KERNEL(skips_nan) {
    for (; rows--; x += length, y += length) if (!isnan(x[0])) right(x, y, 1, length);
}
KERNEL(once) { static int calls; if (!calls++) right(x, y, rows, length); }
void backward(const float *y, const float *dy, float *dx, int64_t rows, int64_t length) {
    for (int64_t i = 0; i < rows * length; i++) dx[i] = y[i] * (1 - y[i]) * dy[i];
}
"""
PYTHON = """
import numpy as np
def usual(x):
    print("a line that must not reach the report")
    terms = np.exp(x - x.max(1, keepdims=True))
    return terms / terms.sum(1, keepdims=True)
def in_place(x):
    x -= x.max(1, keepdims=True)
    return usual(x)
def forgetful(x):
    usual(x)
"""
X = np.random.default_rng(0).normal(0, 2, (3, 7, 20)).astype(np.float32)


@pytest.fixture(autouse=True)
def kernels(command):
    Path("k.py").write_text(PYTHON)
    Path("k.c").write_text(C)
    np.save("x.npy", X)
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "k.c", "-o", "k.so", "-lm"], check=True)


def failures(command, *words):
    outcome = command("cases", "kit", "--json", "--backend", *words)
    failed = {
        one["name"].split("-", 2)[2]: one["causes"][0]["id"]
        for one in outcome.record["results"]
        if one["status"] == "fail"
    }
    assert outcome.status == bool(failed)
    return failed


def test_one_command_tests_the_kit_and_names_the_faults(command):
    assert failures(command, "./k.so:right") == {}
    assert command("batch", "kit/jobs.txt", "-o", "results.jsonl").status == 0
    assert failures(command, "k.so:seeded", "--feature", "range")["near-minus-200"] == "max-seeded-zero"
    assert set(failures(command, "k.so:backward", "--feature", "backward").values()) == {"grad-diagonal-only"}


def test_it_gets_the_tensors_own_values_and_a_case_can_be_left_out(command):
    assert failures(command, "k.py:usual") == {"infinite-rows": "empty-rows"}
    assert failures(command, "k.py:usual", "--skip", "infinite-*") == {}
    assert "no case is named" in command("cases", "kit", "--skip", "typo").err


def test_a_crash_a_hang_and_an_overrun_are_results(command):
    found = failures(command, "k.so:fragile", "--feature", "tails", "--timeout", "2")
    assert found == {"length-7": "crash", "length-9": "hang", "length-15": "kernel-error"}
    assert "Segmentation fault" in command("run", "x.npy", "--axis", "1", "--backend", "k.so:fragile").err


@pytest.mark.parametrize("backend", ["./k.so:right", "k.py:usual"])
def test_run_on_any_axis(command, backend):
    assert command("run", "x.npy", "--axis", "1", "--backend", backend, "--check", "--json").record["status"] == "pass"
    assert sk.check(X, sk.softmax(X, backend=backend))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("k.so:missing",), "no function missing"),
        (("none.so:f",), "no file"),
        (("k.c:right",), "compile it first"),
        (("k.so:idle",), "never writes"),
        (("k.so:before",), "1 element before the start of its result"),
        (("k.so:nan_after",), "1 element past the end of its result"),
        (("k.so:scales_after",), "1 element past the end of its result"),
        (("k.so:in_input",), "changed its input x"),
        (("k.so:after_input",), "past the end of its input x"),
        (("k.py:in_place",), "changed its input x"),
        (("k.py:forgetful",), "returned nothing"),
        (("k.so:right", "--scale", "2"), "without scale"),
    ],
)
def test_refusals(command, words, message):
    status, _, err = command("run", "x.npy", "--backend", *words)
    assert status == 2 and message in err


def test_bench_races_it_and_survives_its_crash(command):
    words = (
        "bench",
        "--shape",
        "50,7",
        "--rounds",
        "3",
        "--backend",
        "native,k.so:right,k.so:fragile,k.so:idle,k.so:once,k.py:usual",
        "--json",
    )
    (case,) = command(*words).record["cases"]
    assert {one["backend"]: one["error_eps"] < 20 for one in case["results"]} == dict.fromkeys(
        ["native", "k.so:right", "k.py:usual"], True
    )
    assert "crashed" in case["refusals"]["k.so:fragile"] and "never writes" in case["refusals"]["k.so:idle"]
    assert "not ranked" in case["refusals"]["k.so:once"]


def test_one_process_serves_every_shape_and_thread_until_the_file_changes():
    def process_of(length):
        return sk.softmax(np.zeros((2, length)), backend="pid.py:f")[0, 0]

    Path("pid.py").write_text("import os\ndef f(x):\n    return x + os.getpid()")
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(process_of, 2).result()
    time.sleep(0.2)  # Linux would by now have killed a child of the thread that has ended.
    assert {process_of(length) for length in range(2, 6)} == {first}
    Path("pid.py").write_text("def f(x):\n    return x - 1")
    assert process_of(2) == -1 and not psutil.pid_exists(int(first))


def test_a_feature_that_was_never_run_does_not_pass(command):
    for features in ("tails,mask", "tails,backward"):
        status, _, err = command("cases", "kit", "--feature", features, "--backend", "k.so:right")
        assert status == 2 and f"can't be run on {features[6:]}" in err
    assert command("cases", "kit", "--feature", "tails", "--skip", "*", "--backend", "k.so:right").status == 2
    assert "not run: " in command("cases", "kit", "--backend", "k.so:right").out.splitlines()[0]


def test_ctrl_c_stops_a_parallel_batch_of_hung_kernels(spawn, request):
    # A background shell ignores SIGINT, and the batch would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    Path("hang.py").write_text("import time\ndef f(x):\n    open('started', 'w').close()\n    time.sleep(600)")
    Path("jobs.txt").write_text("".join(f"run x.npy --backend hang.py:f -o y{n}.npy\n" for n in range(4)))
    with spawn("batch", "jobs.txt", "-j", 2) as batch:
        while batch.poll() is None and not Path("started").exists():
            time.sleep(0.05)
        batch.send_signal(signal.SIGINT)
        batch.communicate(timeout=50)  # This ends once every worker has closed the pipes too.
    assert batch.returncode == 130 and not list(Path().glob(".*.tmp"))


def test_a_copy_from_one_guard_to_another_shows():
    with pytest.raises(sk.BackendError, match="wrote 1 element past the end of its result"):
        sk.softmax(X, backend="k.so:copies_after")


def test_nan_must_be_written_too():
    x = X.copy()
    x[1, 2, 0] = np.nan
    assert sk.check(x, sk.softmax(x, backend="k.so:right"))
    with pytest.raises(sk.BackendError, match="leaves elements unwritten"):
        sk.softmax(x, backend="k.so:skips_nan")
