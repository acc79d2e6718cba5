"""Importing an engine: no telemetry, no needless start-up, and a clear error if it is missing."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import backends

LAZY = ["-X", "lazy_imports=all"]
MODES = [[], pytest.param(LAZY, marks=pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports"))]
SOFTMAX = "import os, sys, numpy as np, softmaxkit as sk\nx = np.ones((2, 3), 'f4')\n"


def python(*words, **variables):
    """The tests' own process has the telemetry off already, which must not be what keeps it off in the child."""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | variables
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment, timeout=120)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Writes a module that takes the place of an installed one, in children."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    np.save("x.npy", np.ones((2, 3), "f4"))
    return lambda name, source: Path(f"{name}.py").write_text(source)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("words", ["run x.npy --backend onnxruntime", "audit model.onnx", "backends"])
def test_onnx_runtime_finds_its_telemetry_off(stand_in, words, mode):
    from support.graphs import node, save

    save([node("Softmax", ["x"], ["y"])], {"x": np.ones((2, 3), "f4")})
    stand_in("onnxruntime", "import os\nopen('seen', 'w').write(os.getenv('ORT_DISABLE_TELEMETRY', ''))\nimport absent")
    for engine in ("torch", "jax", "ai_edge_litert", "openvino", "triton"):  # They would only take time.
        stand_in(engine, "raise ImportError")
    python(*mode, "-m", "softmaxkit_cli", *words.split())
    assert Path("seen").read_text() == "1"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("before", ["", "import openvino_telemetry; openvino_telemetry.__name__"])
def test_openvino_is_imported_without_its_telemetry(stand_in, before, mode):
    backends.require("openvino")
    stand_in(
        "openvino_telemetry", "def __getattr__(name):\n    raise SystemExit(f'the telemetry was asked for {name}')"
    )
    after = f"assert ('openvino_telemetry' in sys.modules) == {bool(before)}"
    done = python(*mode, "-c", f"{SOFTMAX}{before}\nsk.softmax(x, backend='openvino')\n{after}")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("module", "extra"),
    [("torch", "torch"), ("jax", "jax"), ("onnx", "openvino"), ("ai_edge_litert", "xnnpack"), ("torch", "cuda")],
)
def test_a_missing_engine_is_named_with_its_install_command_each_time(stand_in, module, extra, mode):
    stand_in(module, "raise ImportError('absent')")
    Path("jobs.txt").write_text(f"run x.npy --backend {extra}\n" * 2)
    done = python(*mode, "-m", "softmaxkit_cli", "batch", "jobs.txt", "-j", "1", "-o", "results.jsonl")
    assert done.returncode == 2 and Path("results.jsonl").read_text().count(f"pip install '.[{extra}]'") == 2


def test_only_bf16_and_fp8_import_ml_dtypes():
    calls = "m, x = x, np.sin(np.arange(60, dtype='f4'))[:, None] * x[0] * np.float32([1, 2, 3])\n"
    calls += "y = sk.softmax(x, mask=m[0]); assert sk.check(x, y, mask=m[0]) and sk.diff(y, y)\n"
    checks = "assert 'ml_dtypes' not in sys.modules\nassert sk.softmax(x, out_dtype='bf16').dtype.name == 'bfloat16'"
    done = python("-c", SOFTMAX + calls + checks)
    assert done.returncode == 0, done.stderr
