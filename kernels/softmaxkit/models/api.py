"""`capture`, which needs PyTorch only when it is called."""

from typing import Any

from softmaxkit import imports


def capture() -> Any:
    """A context in which every softmax, log-softmax and SDPA call of PyTorch is recorded.

    Afterwards, `.save(path, **inputs)` writes them for `softmaxkit audit --against`.
    """
    return imports.load_extra("softmaxkit.models.capturing", "torch", "capture").Capture()
