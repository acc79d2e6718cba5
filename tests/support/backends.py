"""The backends that every conformance test runs on."""

import os
import sys

import pytest

from softmaxkit import backends, telemetry
from softmaxkit.errors import BackendError
from softmaxkit.imports import NEED_PYTHON_314

ALL = list(backends.BACKENDS)
OURS = [name for name in ALL if name in ("native", "reference", "cuda")]  # held to the documented bounds


def has_a_build(name):
    return sys.version_info < (3, 15) or name not in NEED_PYTHON_314


def require(name):
    """Skips where an engine is missing. CI installs all that its Python can have, so there that is a failure."""
    try:
        backends.load(name).version()
    except BackendError as error:
        if os.environ.get("CI") and has_a_build(name):
            raise
        pytest.skip(str(error))
    return name


def onnxruntime():
    """Return the module, or skip the test."""
    require("onnxruntime")
    return telemetry.import_onnxruntime()
