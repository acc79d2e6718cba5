"""The four kernel functions."""

from typing import Any, TypedDict, Unpack

from numpy.typing import ArrayLike

from softmaxkit.calls import call
from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError
from softmaxkit.options import LAST_AXIS, Alignment, EmptyRows, Layout

Axes = int | tuple[int, ...]


class ProblemKeywords(TypedDict, total=False):
    mask: ArrayLike | None
    lengths: ArrayLike | None
    causal: bool | Alignment
    window: int | None
    bias: ArrayLike | None
    scale: float
    softcap: float | None
    temperature: float
    sinks: ArrayLike | None
    flatten: bool
    layout: Layout | None
    channels: int | None
    out_dtype: Any
    threads: int | None


class Keywords(ProblemKeywords, total=False):
    empty_rows: EmptyRows
    out: Array | None
    backend: str


class BackwardKeywords(Keywords, total=False):
    from_logits: bool
    accumulate: bool


def softmax(x: ArrayLike, axis: Axes = LAST_AXIS, **keywords: Unpack[Keywords]) -> Array:
    """exp(z) over its sum along `axis`, where z = (softcap * tanh(scale * x / softcap) + bias) / temperature.

    Keywords, all optional:
        mask: true keeps an entry. Broadcasts to x. 0/1 and additive masks are recognised.
        lengths: entries kept at the start of each row. Broadcasts to x's shape without the axis.
        causal: True, "top-left" or "bottom-right", on the last two axes.
        window: keep only this many of the last causal keys.
        bias, scale=1.0, softcap, temperature=1.0: as in z above.
        sinks: one extra logit in each row's sum. A 1-d one on [B,H,Q,K] is per head.
        empty_rows: "zero" (the default), "nan" or "uniform", where nothing is kept.
        flatten: normalise all axes from `axis` on together. `axis` may also be a tuple.
        layout, channels: a channel-blocked layout, and the true channel count.
        out, out_dtype: where the result goes, which may be an input, and its type.
        backend="native", threads: the engine, and how many threads it uses (default: one per core).

    A PyTorch tensor on a GPU goes to backend="cuda" and gives a tensor on that GPU, with no copy to the host.
    """
    return call("softmax", x, None, axis, keywords)


def log_softmax(x: ArrayLike, axis: Axes = LAST_AXIS, **keywords: Unpack[Keywords]) -> Array:
    """The logarithm of `softmax`, never taken of a rounded value. Takes the same keywords."""
    return call("log-softmax", x, None, axis, keywords)


def softmax_backward(
    y: ArrayLike, dy: ArrayLike, axis: Axes = LAST_AXIS, **keywords: Unpack[BackwardKeywords]
) -> Array:
    """The gradient at x, from `softmax`'s saved output `y` and the gradient `dy` at that output.

    Takes `softmax`'s keywords, and:
        from_logits: `y` is x itself. `softcap` needs this.
        accumulate: add the gradient to what `out` holds.
    """
    return call("softmax", y, _required(dy), axis, keywords)


def log_softmax_backward(
    y: ArrayLike, dy: ArrayLike, axis: Axes = LAST_AXIS, **keywords: Unpack[BackwardKeywords]
) -> Array:
    """Like `softmax_backward`, for `log_softmax`."""
    return call("log-softmax", y, _required(dy), axis, keywords)


def _required(dy: ArrayLike | None) -> ArrayLike:
    if dy is None:
        raise InputError("dy is None, but the backward pass needs the gradient at the output", operand="dy")
    return dy
