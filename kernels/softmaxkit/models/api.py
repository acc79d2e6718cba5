"""`capture`, which needs PyTorch only when it is called."""

from typing import Any

from softmaxkit.errors import BackendError


def capture() -> Any:
    """A context in which every softmax, log-softmax and SDPA call of PyTorch is recorded.

    Afterwards, `.save(path, **inputs)` writes them for `softmaxkit audit --against`.
    """
    try:
        from softmaxkit.models.capturing import Capture
    except ImportError as error:
        raise BackendError(f"capture needs PyTorch ({error}): pip install torch") from error
    return Capture()
