"""Imports that happen on first use: safe beside a fork, and with a clear error where an extra is missing."""

import importlib
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from softmaxkit.errors import BackendError
from softmaxkit.system import no_fork

# These engines publish no wheel for Python 3.15 yet.
NEED_PYTHON_314 = {"onnxruntime": "ONNX Runtime", "xnnpack": "LiteRT"}


@contextmanager
def guarded() -> Iterator[None]:
    """Wrap an import statement in this, so that it has finished before another thread can fork.

    A forked child inherits the lock of a module that was being imported, but not the thread that would release it.
    """
    with no_fork, _eagerly():
        yield


def load(name: str) -> Any:
    """Import the module `name` under `guarded`, and return it."""
    with guarded():
        return importlib.import_module(name)


def load_extra(name: str, extra: str, purpose: str) -> Any:
    """Import a module that needs one of our extras, or raise a BackendError that says how to install it.

    Args:
        name: The module.
        extra: The extra that provides what it imports.
        purpose: What the user asked for, as the subject of the error's sentence.
    """
    try:
        return load(name)
    except ImportError as error:
        raise BackendError(f"{purpose} needs the {extra} extra ({error}): {install_advice(extra)}") from error


def install_advice(extra: str) -> str:
    """Return what to do to get an extra. The project isn't on PyPI, so it is installed from its clone."""
    advice = f"run pip install '.[{extra}]' in softmaxkit's folder"
    if sys.version_info >= (3, 15) and extra in NEED_PYTHON_314:
        return (
            f"{NEED_PYTHON_314[extra]} has no build for Python 3.15 yet; in a new environment of Python 3.14, {advice}"
        )
    return advice


@contextmanager
def _eagerly() -> Iterator[None]:
    """Suspend `-X lazy_imports=all`, under which a module's own imports would run later, at any time and unguarded.

    A missing engine then also fails at its import, where the error is explained.
    """
    if sys.version_info >= (3, 15) and sys.get_lazy_imports() == "all":
        sys.set_lazy_imports("normal")
        try:
            yield
        finally:
            sys.set_lazy_imports("all")
    else:
        yield


def finish_lazy_imports(package: str) -> None:
    """Run the imports that a package has put off, if the program imported it lazily before it imported us."""
    if sys.version_info >= (3, 15) and sys.get_lazy_imports() == "all":
        with guarded():
            for module in [one for name, one in list(sys.modules.items()) if name.partition(".")[0] == package]:
                for name, value in list(vars(module).items()):
                    if isinstance(value, types.LazyImportType):
                        getattr(module, name)
