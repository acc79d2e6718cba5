import io
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# Kernels are shared by the workers of one run, and never land in the user's own cache.
if "SOFTMAXKIT_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="softmaxkit-tests-")
    os.environ["SOFTMAXKIT_CACHE"] = _cache.name
os.environ.setdefault("TRITON_CACHE_DIR", str(Path(os.environ["SOFTMAXKIT_CACHE"], "triton")))

# Without a GPU the cuda backend's kernels run in Triton's interpreter. Asking PyTorch would take seconds.
if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
    os.environ.setdefault("TRITON_INTERPRET", "1")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="Run the tests in a random order.")


def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("--shuffle")) is not None:
        random.Random(seed).shuffle(items)


@pytest.fixture(autouse=True)
def fresh_random_numbers(request):
    """A module's `RNG` starts anew for each test, so that no test's input depends on which ran before it."""
    if hasattr(request.module, "RNG"):
        request.module.RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def record(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"bare {name} in JSON"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    from softmaxkit_cli.session import respond

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*words):
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            status = respond([str(word) for word in words])
        assert "internal error" not in err.getvalue(), err.getvalue()
        return Outcome(status, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def spawn(tmp_path, monkeypatch):
    """Starts a command line as a process of its own, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def start(*words, **settings):
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | settings
        return subprocess.Popen([sys.executable, "-m", "softmaxkit_cli", *map(str, words)], **settings)

    return start
