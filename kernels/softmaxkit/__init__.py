"""Fast, accurate softmax, log-softmax and logsumexp, forward and backward, and verdicts on other implementations."""

from softmaxkit import imports
from softmaxkit.errors import BackendError, InputError, SoftmaxkitError
from softmaxkit.quantised import Quantised

imports.finish_lazy_imports("numpy")
__version__ = "0.3.0"
_KERNELS = {function.__name__: function for function in imports.load("softmaxkit.api").FUNCTIONS.values()}
_ON_DEMAND = {
    "capture": "models.api",
    "check": "verify.check.api",
    "check_attention": "verify.attention.api",
    "diff": "verify.diff.api",
    "Difference": "verify.records",
    "MismatchError": "verify.records",
    "Verdict": "verify.records",
}
globals().update(_KERNELS)
__all__ = ["BackendError", "InputError", "Quantised", "SoftmaxkitError"]
__all__ += [*_KERNELS, *_ON_DEMAND]


def __getattr__(name: str) -> object:
    """Verifying is imported on first use, so that programs which only compute start sooner."""
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(imports.load(f"{__name__}.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_DEMAND})
