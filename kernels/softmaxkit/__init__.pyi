# tools/write_stub.py writes this file.

from typing import Any, Literal

from softmaxkit.errors import BackendError, InputError, SoftmaxkitError
from softmaxkit.quantised import Quantised
from softmaxkit.verify.records import Difference, MismatchError, Verdict

__version__: str
__all__ = [
    "BackendError",
    "Difference",
    "InputError",
    "MismatchError",
    "Quantised",
    "SoftmaxkitError",
    "Verdict",
    "capture",
    "check",
    "check_attention",
    "diff",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "logsumexp_backward",
    "softmax",
    "softmax_backward",
]

def capture() -> Any:
    """A context in which every softmax, log-softmax and SDPA call of PyTorch is recorded.

    Afterwards, `.save(path, **inputs)` writes them for `softmaxkit audit --against`.
    """

def check(
    x: Any,
    observed: Any,
    axis: int | tuple[int, ...] = -1,
    *,
    op: Literal["softmax", "log-softmax", "logsumexp"] = "softmax",
    compute: Literal["f16", "bf16", "f32", "f64"] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    empty_rows: Literal["zero", "nan", "uniform", "ignore"] | None = None,
    rows: Any = None,
    max_memory: int = 134217728,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    lengths: Any = None,
    flatten: bool = False,
    keepdims: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    window: int | None = None,
    from_logits: bool = False,
    layout: Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"] | None = None,
    channels: int | None = None,
    out_dtype: Any = None,
    grad: Any = None,
    add_to: Any = None,
    threads: int | None = None,
) -> Verdict:
    """Is `observed` right for `x`, within what rounding explains? If not, `.causes` says why.

    op: the operation that gave it.
    compute: what the other implementation computes in. Default: f32, or f64 for f64 data.
    rtol, atol: replace the part of the bound that grows with the value, and its floor.
    empty_rows: "zero", "nan", "uniform" or "ignore". Default: zero or uniform.
    rows: a mask with a value for each row, true for those to compare.

    Keywords:
        bias: Added after the scale and the cap. It broadcasts.
        sinks: One extra logit in each row's sum, or each head's.
        mask: Bool, 0/1 or additive. True, 1 or an additive 0 keeps.
        lengths: How many entries each row keeps, from its start.
        flatten: Reduce all axes from the given one on, as ONNX before opset 13.
        keepdims: Keep the reduced axes in a logsumexp, with length 1.
        scale: Multiply the input by this first.
        softcap: Then cap it: C * tanh(s / C).
        temperature: Divide by this last, after any bias.
        causal: Keep keys up to each query. Unequal Q and K need an alignment.
        window: Keep only the last W causal keys.
        from_logits: The input holds logits, not the saved output.
        layout: Tensors are channel-blocked; axes count as N,C,H,W.
        channels: The true channel count of a blocked layout.
        out_dtype: The result's type, if not the input's.
        grad: The gradient at the output. Selects the backward pass.
        add_to: Add the result to this gradient, which is only read.
        threads: Threads to use, if not one for each core.
    """

def check_attention(
    q: Any,
    k: Any,
    v: Any,
    observed: Any,
    *,
    lse: Any = None,
    order: Literal["bhsd", "bshd"] = "bhsd",
    heads: int | None = None,
    kv_heads: int | None = None,
    scale: float | None = None,
    lse_base: Literal["e", "2", 2] = "e",
    compute: Literal["f16", "bf16", "f32", "f64"] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    empty_rows: Literal["zero", "nan", "uniform", "ignore"] | None = None,
    rows: Any = None,
    max_memory: int = 134217728,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    lengths: Any = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    window: int | None = None,
    out_dtype: Any = None,
    threads: int | None = None,
) -> Verdict:
    """Is `observed` softmax(scale q k^T) v, within what rounding explains? If not, `.causes` says why.

    lse: the kernel's log-sum-exp for each query, to check as well. `lse_base` is that of its logarithm.
    order: of four axes. Three are [B,S,H*D], and need `heads`.
    kv_heads: of packed k and v, if their width doesn't show it. Query head h reads key head h // (heads / kv_heads).
    scale: by default, 1 / sqrt(D).
    The other keywords are `check`'s. Their tensors are laid on the scores, [B,H,Q,K].

    Keywords:
        bias: Added after the scale and the cap. It broadcasts.
        sinks: One extra logit in each row's sum, or each head's.
        mask: Bool, 0/1 or additive. True, 1 or an additive 0 keeps.
        lengths: How many entries each row keeps, from its start.
        softcap: Then cap it: C * tanh(s / C).
        temperature: Divide by this last, after any bias.
        causal: Keep keys up to each query. Unequal Q and K need an alignment.
        window: Keep only the last W causal keys.
        out_dtype: The result's type, if not the input's.
        threads: Threads to use, if not one for each core.
    """

def diff(
    a: Any,
    b: Any,
    axis: int | tuple[int, ...] = -1,
    *,
    kind: Literal["values", "probabilities", "logits"] = "values",
    rtol: float | None = None,
    atol: float | None = None,
    slack: float = 1.0,
    max_kl: float | None = None,
    max_mean_kl: float | None = None,
    targets: Any = None,
    top_k: int = 5,
    rows: Any = None,
    layout: Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"] | None = None,
    channels: int | None = None,
    threads: int | None = None,
    max_memory: int = 134217728,
) -> Difference:
    """Is `b` the same as the reference `a`, within what the coarser dtype and a's magnitude explain?

    They are two tensors, or two dicts of tensors, which are matched by name. `.tensors` then has each pair's result.

    Keywords, all optional:
        kind: "probabilities" and "logits" add KL, total variation and top-k agreement along `axis`.
            "logits" ignores a shift of a whole row.
        rtol, atol: replace the terms of |b - a| <= rtol * |a| + atol.
        slack: multiplies both, for rounding that builds up over a model's layers.
        max_kl, max_mean_kl: replace that rule by a limit on each row's KL divergence, or on their mean.
        targets: the index of each row's right entry, for both sides' perplexities. Negative ones are left out.
        rows: a mask with a value for each row, true for those to compare.
    """

def log_softmax(
    x: Any,
    axis: int | tuple[int, ...] = -1,
    *,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    lengths: Any = None,
    flatten: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    window: int | None = None,
    empty_rows: Literal["zero", "nan", "uniform"] = "zero",
    layout: Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"] | None = None,
    channels: int | None = None,
    out_dtype: Any = None,
    out: Any = None,
    backend: str = "native",
    threads: int | None = None,
) -> Any:
    """The logarithm of softmax, never taken of a rounded value.

    z = (softcap * tanh(scale * x / softcap) + bias) / temperature.
    `axis` is one axis, or several to reduce together.
    A NumPy array, PyTorch tensor or JAX array gives one of its kind, and fp8 gives f32.
    PyTorch's autograd flows to x, bias and sinks.

    Keywords:
        bias: Added after the scale and the cap. It broadcasts.
        sinks: One extra logit in each row's sum, or each head's.
        mask: Bool, 0/1 or additive. True, 1 or an additive 0 keeps.
        lengths: How many entries each row keeps, from its start.
        flatten: Reduce all axes from the given one on, as ONNX before opset 13.
        scale: Multiply the input by this first.
        softcap: Then cap it: C * tanh(s / C).
        temperature: Divide by this last, after any bias.
        causal: Keep keys up to each query. Unequal Q and K need an alignment.
        window: Keep only the last W causal keys.
        empty_rows: What a row with nothing kept gives.
        layout: Tensors are channel-blocked; axes count as N,C,H,W.
        channels: The true channel count of a blocked layout.
        out_dtype: The result's type, if not the input's.
        out: Where the result goes. It may be an input, or overlap one.
        backend: The engine. A tensor on a GPU goes to cuda, and stays there.
        threads: Threads to use, if not one for each core.
    """

def log_softmax_backward(
    y: Any,
    dy: Any,
    axis: int | tuple[int, ...] = -1,
    *,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    lengths: Any = None,
    flatten: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    window: int | None = None,
    empty_rows: Literal["zero", "nan", "uniform"] = "zero",
    from_logits: bool = False,
    layout: Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"] | None = None,
    channels: int | None = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    out: Any = None,
    backend: str = "native",
    threads: int | None = None,
) -> Any:
    """The gradient at x, from `log_softmax`'s saved output `y` and the gradient `dy` at its output.

    Keywords:
        bias: Added after the scale and the cap. It broadcasts.
        sinks: One extra logit in each row's sum, or each head's.
        mask: Bool, 0/1 or additive. True, 1 or an additive 0 keeps.
        lengths: How many entries each row keeps, from its start.
        flatten: Reduce all axes from the given one on, as ONNX before opset 13.
        scale: Multiply the input by this first.
        softcap: Then cap it: C * tanh(s / C).
        temperature: Divide by this last, after any bias.
        causal: Keep keys up to each query. Unequal Q and K need an alignment.
        window: Keep only the last W causal keys.
        empty_rows: What a row with nothing kept gives.
        from_logits: The input holds logits, not the saved output.
        layout: Tensors are channel-blocked; axes count as N,C,H,W.
        channels: The true channel count of a blocked layout.
        out_dtype: The result's type, if not the input's.
        accumulate: Add the gradient to what `out` holds.
        out: Where the result goes. It may be an input, or overlap one.
        backend: The engine. A tensor on a GPU goes to cuda, and stays there.
        threads: Threads to use, if not one for each core.
    """

def logsumexp(
    x: Any,
    axis: int | tuple[int, ...] = -1,
    *,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    lengths: Any = None,
    flatten: bool = False,
    keepdims: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    window: int | None = None,
    empty_rows: Literal["zero", "nan", "uniform"] = "zero",
    layout: Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"] | None = None,
    channels: int | None = None,
    out_dtype: Any = None,
    out: Any = None,
    backend: str = "native",
    threads: int | None = None,
) -> Any:
    """The logarithm of the sum of exp(z) along `axis`.

    z = (softcap * tanh(scale * x / softcap) + bias) / temperature.
    `axis` is one axis, or several to reduce together.
    A NumPy array, PyTorch tensor or JAX array gives one of its kind, and fp8 gives f32.
    PyTorch's autograd flows to x, bias and sinks.

    Keywords:
        bias: Added after the scale and the cap. It broadcasts.
        sinks: One extra logit in each row's sum, or each head's.
        mask: Bool, 0/1 or additive. True, 1 or an additive 0 keeps.
        lengths: How many entries each row keeps, from its start.
        flatten: Reduce all axes from the given one on, as ONNX before opset 13.
        keepdims: Keep the reduced axes in a logsumexp, with length 1.
        scale: Multiply the input by this first.
        softcap: Then cap it: C * tanh(s / C).
        temperature: Divide by this last, after any bias.
        causal: Keep keys up to each query. Unequal Q and K need an alignment.
        window: Keep only the last W causal keys.
        empty_rows: What a row with nothing kept gives.
        layout: Tensors are channel-blocked; axes count as N,C,H,W.
        channels: The true channel count of a blocked layout.
        out_dtype: The result's type, if not the input's.
        out: Where the result goes. It may be an input, or overlap one.
        backend: The engine. A tensor on a GPU goes to cuda, and stays there.
        threads: Threads to use, if not one for each core.
    """

def logsumexp_backward(
    x: Any,
    dy: Any,
    axis: int | tuple[int, ...] = -1,
    *,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    lengths: Any = None,
    flatten: bool = False,
    keepdims: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    window: int | None = None,
    empty_rows: Literal["zero", "nan", "uniform"] = "zero",
    layout: Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"] | None = None,
    channels: int | None = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    out: Any = None,
    backend: str = "native",
    threads: int | None = None,
) -> Any:
    """The gradient at x, from `logsumexp`'s input `x` and the gradient `dy` at its output.

    Keywords:
        bias: Added after the scale and the cap. It broadcasts.
        sinks: One extra logit in each row's sum, or each head's.
        mask: Bool, 0/1 or additive. True, 1 or an additive 0 keeps.
        lengths: How many entries each row keeps, from its start.
        flatten: Reduce all axes from the given one on, as ONNX before opset 13.
        keepdims: Keep the reduced axes in a logsumexp, with length 1.
        scale: Multiply the input by this first.
        softcap: Then cap it: C * tanh(s / C).
        temperature: Divide by this last, after any bias.
        causal: Keep keys up to each query. Unequal Q and K need an alignment.
        window: Keep only the last W causal keys.
        empty_rows: What a row with nothing kept gives.
        layout: Tensors are channel-blocked; axes count as N,C,H,W.
        channels: The true channel count of a blocked layout.
        out_dtype: The result's type, if not the input's.
        accumulate: Add the gradient to what `out` holds.
        out: Where the result goes. It may be an input, or overlap one.
        backend: The engine. A tensor on a GPU goes to cuda, and stays there.
        threads: Threads to use, if not one for each core.
    """

def softmax(
    x: Any,
    axis: int | tuple[int, ...] = -1,
    *,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    lengths: Any = None,
    flatten: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    window: int | None = None,
    empty_rows: Literal["zero", "nan", "uniform"] = "zero",
    layout: Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"] | None = None,
    channels: int | None = None,
    out_dtype: Any = None,
    out: Any = None,
    backend: str = "native",
    threads: int | None = None,
) -> Any:
    """exp(z) over its sum along `axis`.

    z = (softcap * tanh(scale * x / softcap) + bias) / temperature.
    `axis` is one axis, or several to reduce together.
    A NumPy array, PyTorch tensor or JAX array gives one of its kind, and fp8 gives f32.
    PyTorch's autograd flows to x, bias and sinks.

    Keywords:
        bias: Added after the scale and the cap. It broadcasts.
        sinks: One extra logit in each row's sum, or each head's.
        mask: Bool, 0/1 or additive. True, 1 or an additive 0 keeps.
        lengths: How many entries each row keeps, from its start.
        flatten: Reduce all axes from the given one on, as ONNX before opset 13.
        scale: Multiply the input by this first.
        softcap: Then cap it: C * tanh(s / C).
        temperature: Divide by this last, after any bias.
        causal: Keep keys up to each query. Unequal Q and K need an alignment.
        window: Keep only the last W causal keys.
        empty_rows: What a row with nothing kept gives.
        layout: Tensors are channel-blocked; axes count as N,C,H,W.
        channels: The true channel count of a blocked layout.
        out_dtype: The result's type, if not the input's.
        out: Where the result goes. It may be an input, or overlap one.
        backend: The engine. A tensor on a GPU goes to cuda, and stays there.
        threads: Threads to use, if not one for each core.
    """

def softmax_backward(
    y: Any,
    dy: Any,
    axis: int | tuple[int, ...] = -1,
    *,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    lengths: Any = None,
    flatten: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    window: int | None = None,
    empty_rows: Literal["zero", "nan", "uniform"] = "zero",
    from_logits: bool = False,
    layout: Literal["nchw8c", "nchw16c", "nc4hw4", "c4nhw4"] | None = None,
    channels: int | None = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    out: Any = None,
    backend: str = "native",
    threads: int | None = None,
) -> Any:
    """The gradient at x, from `softmax`'s saved output `y` and the gradient `dy` at its output.

    Keywords:
        bias: Added after the scale and the cap. It broadcasts.
        sinks: One extra logit in each row's sum, or each head's.
        mask: Bool, 0/1 or additive. True, 1 or an additive 0 keeps.
        lengths: How many entries each row keeps, from its start.
        flatten: Reduce all axes from the given one on, as ONNX before opset 13.
        scale: Multiply the input by this first.
        softcap: Then cap it: C * tanh(s / C).
        temperature: Divide by this last, after any bias.
        causal: Keep keys up to each query. Unequal Q and K need an alignment.
        window: Keep only the last W causal keys.
        empty_rows: What a row with nothing kept gives.
        from_logits: The input holds logits, not the saved output.
        layout: Tensors are channel-blocked; axes count as N,C,H,W.
        channels: The true channel count of a blocked layout.
        out_dtype: The result's type, if not the input's.
        accumulate: Add the gradient to what `out` holds.
        out: Where the result goes. It may be an input, or overlap one.
        backend: The engine. A tensor on a GPU goes to cuda, and stays there.
        threads: Threads to use, if not one for each core.
    """
