"""The backends that every conformance test runs on."""

import os

import pytest

from softmaxkit import backends
from softmaxkit.errors import BackendError

ALL = list(backends.BACKENDS)
OURS = [name for name in ALL if name in ("native", "reference", "cuda")]  # held to the documented bounds


def require(name):
    """Skips where an engine is missing, except in CI, which installs them all."""
    try:
        backends.load(name).version()
    except BackendError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return name
