"""Fast, accurate softmax, log-softmax and masked softmax, forward and backward."""

from softmaxkit.api import log_softmax, log_softmax_backward, softmax, softmax_backward
from softmaxkit.errors import BackendError, InputError, SoftmaxkitError

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "InputError",
    "SoftmaxkitError",
    "log_softmax",
    "log_softmax_backward",
    "softmax",
    "softmax_backward",
]
