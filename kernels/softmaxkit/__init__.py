"""Fast, accurate softmax, log-softmax and logsumexp, forward and backward, and verdicts on other implementations."""

import importlib

from softmaxkit import api, system
from softmaxkit.errors import BackendError, InputError, SoftmaxkitError

__version__ = "0.2.0"
_KERNELS = {function.__name__: function for function in api.FUNCTIONS.values()}
_VERIFYING = {"check": "api", "diff": "api", "Difference": "records", "MismatchError": "records", "Verdict": "records"}
globals().update(_KERNELS)
__all__ = ["BackendError", "InputError", "SoftmaxkitError"]
__all__ += [*_KERNELS, *_VERIFYING]


def __getattr__(name: str) -> object:
    """Verifying is imported on first use, so that programs which only compute start sooner."""
    if name not in _VERIFYING:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with system.no_fork:
        return getattr(importlib.import_module(f"{__name__}.verify.{_VERIFYING[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_VERIFYING})
