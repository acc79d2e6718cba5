"""What each of ONNX's and ONNX Runtime's softmax and attention operators was asked to do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxkit.dtypes import F32, F64, Array
from softmaxkit.models.calls import Call, UnsupportedError, attention, split_heads
from softmaxkit.models.graph import Node, attributes
from softmaxkit.quantised import Quantised

Values = Callable[[str], Array]  # by a tensor's name
USUAL_FILL = -10000.0  # of ONNX Runtime's own operators


def _inputs(node: Node, values: Values, count: int) -> list[Any]:
    """None for one that is left out. Any further input is a feature that isn't known here."""
    if any(node.input[count:]):
        raise UnsupportedError(
            f"{node.op_type} has the input {next(filter(None, node.input[count:]))}, which isn't supported"
        )
    return [values(name) if name else None for name in [*node.input, *[""] * count][:count]]


def _refuse(node: Node, *features: str) -> None:
    if used := [name for name in features if attributes(node).get(name)]:
        raise UnsupportedError(f"{node.op_type} with {used[0]} isn't supported")


def axis_options(axis: int | None, opset: int) -> dict[str, Any]:
    return (
        {"axis": -1 if axis is None else axis}
        if opset >= 13
        else {"axis": 1 if axis is None else axis, "flatten": True}
    )


def qlinear_softmax(node: Node, values: Values) -> Call:
    x, x_scale, x_zero, scale, zero = _inputs(node, values, 5)
    given = Quantised(x, x_scale, 0 if x_zero is None else x_zero), Quantised(values(node.output[0]), scale, zero)
    settings = attributes(node)
    return Call(
        "softmax",
        dict(zip(("x", "observed"), given, strict=True)),
        axis_options(settings.get("axis", -1), settings["opset"]),
    )


def bias_softmax(node: Node, values: Values) -> Call:
    (x, bias), settings = _inputs(node, values, 2), attributes(node)
    length = int(np.prod(x.shape[settings.get("axis", 1) :]))
    x, bias, observed = (one.reshape(-1, length) for one in (x, bias, values(node.output[0])))
    times = len(x) // len(bias)
    bias = np.repeat(bias, times, 0) if settings["is_inner_broadcast"] else np.tile(bias, (times, 1))
    return Call("softmax", {"x": x, "bias": bias, "observed": observed})


def standard_attention(node: Node, values: Values) -> Call:
    (q, k, v, mask, past_k, past_v, lengths), settings = _inputs(node, values, 7), attributes(node)
    q, observed = (split_heads(one, settings.get("q_num_heads", 0)) for one in (q, values(node.output[0])))
    k, v = (_after(past, split_heads(one, settings.get("kv_num_heads", 0))) for past, one in ((past_k, k), (past_v, v)))
    keys, addends = k.shape[2], []
    if mask is not None:
        padding = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
        addends.append(
            np.pad(mask, padding) if mask.dtype == bool else np.pad(mask.astype(F64), padding, constant_values=-np.inf)
        )
    offsets = np.array(0 if past_k is None else past_k.shape[2])
    if lengths is not None:
        addends.append(np.arange(keys) < lengths.reshape(-1, 1, 1, 1))
        offsets = lengths.astype(np.int64) - q.shape[2]
    ahead = 0 if settings.get("is_causal") else settings.get("right_window_size", -1)
    band = _band(q.shape[2], keys, offsets, settings.get("left_window_size", -1), ahead, addends)
    return attention(
        q, k, v, observed, addends, scale=settings.get("scale"), softcap=settings.get("softcap") or None, **band
    )


def _after(past: Array | None, new: Array) -> Array:
    return new if past is None else np.concatenate([past, new], 2)


def _band(queries: int, keys: int, offsets: Array, behind: int, ahead: int, addends: list[Array]) -> dict[str, Any]:
    """Query i keeps the keys from `behind` before i + offset to `ahead` after it; -1 is no limit.

    As options where they can say it, and otherwise as one more addend.
    """
    alignments = {keys - queries: "bottom-right", 0: "top-left"}
    if ahead == 0 and offsets.min() == offsets.max() and int(offsets.min()) in alignments:
        return {"causal": alignments[int(offsets.min())], "window": behind + 1 if behind >= 0 else None}
    if max(behind, ahead) >= 0:
        distance = np.arange(keys) - np.arange(queries)[:, None] - offsets.reshape(-1, 1, 1, 1)
        addends.append(((behind < 0) | (distance >= -behind)) & ((ahead < 0) | (distance <= ahead)))
    return {}


def _microsoft(node: Node, values: Values, tensors: list[Array], padding: Array | None, bias: Array | None) -> Call:
    """What `Attention` and `MultiHeadAttention` do alike, from q, k and v on."""
    (q, k, v), settings = tensors, attributes(node)
    keys, addends, fill = k.shape[2], [] if bias is None else [bias], settings.get("mask_filter_value", USUAL_FILL)
    if padding is not None:
        if padding.ndim == 1 and len(padding) in (len(q), 2 * len(q)):  # where each sequence ends, and perhaps starts
            ends, starts = padding[: len(q), None], padding[len(q) :, None] if len(padding) > len(q) else 0
            padding = (np.arange(keys) < ends) & (np.arange(keys) >= starts)
        if padding.ndim not in (2, 3):
            raise UnsupportedError(f"{node.op_type} with a mask of shape {list(padding.shape)} isn't supported")
        addends.append(np.where(padding.reshape(len(padding), 1, -1, padding.shape[-1]) > 0, 0.0, fill))
    causal = "bottom-right" if settings.get("unidirectional") and q.shape[2] > 1 else None
    observed = split_heads(values(node.output[0]), settings["num_heads"])
    return attention(q, k, v, observed, addends, scale=settings.get("scale") or None, causal=causal)


def _projected(
    node: Node, values: Values, x: Array, weights: Array, bias: Array | None, past: Array | None
) -> list[Array]:
    _refuse(node, "do_rotary", "past_present_share_buffer")
    settings, dtype = attributes(node), values(node.output[0]).dtype
    packed = (x.astype(F64) @ weights.astype(F64) + (0.0 if bias is None else bias)).astype(dtype)
    ends = np.cumsum(settings["qkv_hidden_sizes"][:2]).tolist() if "qkv_hidden_sizes" in settings else 3
    q, k, v = (split_heads(one, settings["num_heads"]) for one in np.split(packed, ends, 2))
    return [q, k, v] if past is None else [q, _after(past[0], k), _after(past[1], v)]


def microsoft_attention(node: Node, values: Values) -> Call:
    x, weights, bias, padding, past, added = _inputs(node, values, 6)
    call = _microsoft(node, values, _projected(node, values, x, weights, bias, past), padding, added)
    return call._replace(is_projected=True)


def quantised_attention(node: Node, values: Values) -> Call:
    x, weights, bias, x_scale, weight_scale, padding, x_zero, weight_zero, past = _inputs(node, values, 9)
    x, weights = (
        (codes.astype(F64) - (0 if zero is None else zero)) * scale
        for codes, scale, zero in ((x, x_scale, x_zero), (weights, weight_scale, weight_zero))
    )
    call = _microsoft(node, values, _projected(node, values, x, weights, bias, past), padding, None)
    return call._replace(is_projected=True)


def multi_head_attention(node: Node, values: Values) -> Call:
    q, k, v, bias, padding, added, past_k, past_v = _inputs(node, values, 8)
    if k is None or v is None:
        raise UnsupportedError("MultiHeadAttention with packed keys isn't supported")
    if bias is not None:
        parts = np.split(bias, [q.shape[2], 2 * q.shape[2]])
        q, k, v = (one + part if one.ndim == 3 else one for one, part in zip((q, k, v), parts, strict=True))
    q, k, v = (split_heads(one, attributes(node)["num_heads"]) for one in (q, k, v))
    return _microsoft(node, values, [q, _after(past_k, k), _after(past_v, v)], padding, added)


def group_query_attention(node: Node, values: Values) -> Call:
    """Its cache outputs hold the keys and values as they were used."""
    _refuse(node, "sliding_window_cache", "kv_cache_bit_width")
    (q, separate, _, _, _, last, total, cos, sin, positions, added, sinks), settings = (
        _inputs(node, values, 12),
        attributes(node),
    )
    if len(node.output) < 3 or not all(node.output[:3]):
        raise UnsupportedError("GroupQueryAttention without its cache outputs isn't supported")
    heads, queries, ends = settings["num_heads"], q.shape[1], last.astype(np.int64).reshape(-1) + 1
    q = split_heads(q, heads + 2 * settings["kv_num_heads"] * (separate is None))[:, :heads]
    k, v = (values(name)[:, :, : int(total.item())] for name in node.output[1:3])
    offsets = (ends - queries) * (queries != total.item())  # a first prompt is padded on the right
    if settings.get("do_rotary"):
        at = offsets[:, None] + np.arange(queries) if positions is None else positions
        q = _rotated(q, cos[at][:, None], sin[at][:, None], bool(settings.get("rotary_interleaved")))
    addends = [
        np.arange(k.shape[2]) < ends.reshape(-1, 1, 1, 1),
        *([] if added is None else [added[..., : k.shape[2]]]),
    ]
    window = settings.get("local_window_size", -1)
    options = _band(
        queries, k.shape[2], offsets, window - 1 if window > 0 else -1, settings.get("causal", 1) - 1, addends
    )
    if sinks is not None or settings.get("smooth_softmax") == 1:
        options["sinks"] = np.zeros(heads, F32) if sinks is None else sinks
    options |= {"scale": settings.get("scale") or None, "softcap": settings.get("softcap") or None}
    call = attention(q, k, v, split_heads(values(node.output[0]), heads), addends, **options)
    real = offsets.reshape(-1, 1, 1, 1) + np.arange(queries)[:, None] < ends.reshape(-1, 1, 1, 1)
    return call._replace(tensors=call.tensors | {"rows": real & call.tensors.get("rows", True)})


def _rotated(q: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    half, rotated = cos.shape[-1], q.astype(F64)
    pair = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    first, second = (q[..., part].astype(F64) for part in pair)
    rotated[..., pair[0]], rotated[..., pair[1]] = first * cos - second * sin, second * cos + first * sin
    return rotated.astype(q.dtype)


# By domain and type: how to read a node, and how many of its outputs that takes.
OPERATORS: dict[tuple[str, str], tuple[Callable[[Node, Values], Call], int]] = {
    ("", "Attention"): (standard_attention, 1),
    ("com.microsoft", "Attention"): (microsoft_attention, 1),
    ("com.microsoft", "QAttention"): (quantised_attention, 1),
    ("com.microsoft", "MultiHeadAttention"): (multi_head_attention, 1),
    ("com.microsoft", "GroupQueryAttention"): (group_query_attention, 3),
    ("com.microsoft", "QLinearSoftmax"): (qlinear_softmax, 1),
    ("com.microsoft", "BiasSoftmax"): (bias_softmax, 1),
}
