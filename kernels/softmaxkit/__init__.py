"""Fast, accurate softmax, log-softmax and masked softmax, forward and backward."""

import importlib
from typing import TYPE_CHECKING

from softmaxkit import system
from softmaxkit.api import log_softmax, log_softmax_backward, softmax, softmax_backward
from softmaxkit.errors import BackendError, InputError, SoftmaxkitError

if TYPE_CHECKING:
    from softmaxkit.verify.api import check, diff
    from softmaxkit.verify.records import Difference, MismatchError, Verdict

__version__ = "0.2.0"
__all__ = [
    "BackendError",
    "Difference",
    "InputError",
    "MismatchError",
    "SoftmaxkitError",
    "Verdict",
    "check",
    "diff",
    "log_softmax",
    "log_softmax_backward",
    "softmax",
    "softmax_backward",
]
_LAZY = {"check": "api", "diff": "api", "Difference": "records", "MismatchError": "records", "Verdict": "records"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Verifying is imported on first use, so that programs which only compute start sooner."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with system.no_fork:
            return getattr(importlib.import_module(f"{__name__}.verify.{_LAZY[name]}"), name)
