"""Brings attention's tensors onto [batch, head, position, channel], whatever their order and packing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import F64, Array
from softmaxkit.errors import InputError
from softmaxkit.sources import InMemory, Region, Shape, Source, compact_strides, everything, reshaped, shape_of
from softmaxkit.values import require_choice, require_count, use_python_values
from softmaxkit.verify.comparing.views import Rearranged

Order = Literal["bhsd", "bshd"]
SWAPPED = (0, 2, 1, 3)
READ_KEYS = 1 << 12  # at once


@dataclass(frozen=True)
class Packing:
    order: Order = "bhsd"
    heads: int | None = None
    kv_heads: int | None = None
    lse_base: Literal["e", "2"] = "e"

    def __post_init__(self) -> None:
        use_python_values(self)
        require_choice("order", self.order, get_args(Order))
        require_count("heads", self.heads)
        require_count("kv_heads", self.kv_heads)
        require_choice("lse_base", self.lse_base, ("e", "2"))

    @property
    def other_order(self) -> Order:
        return "bshd" if self.order == "bhsd" else "bhsd"


class Heads(NamedTuple):
    """The inputs. As a source they are the unscaled scores, [B,H,Q,K], which are computed when they are read."""

    q: Source
    k: Source
    v: Source

    @property
    def shape(self) -> Shape:
        return (*self.q.shape[:3], self.k.shape[2])

    @property
    def dtype(self) -> dtypes.DType:
        return F64

    @property
    def strides(self) -> Shape:
        return compact_strides(self.shape, F64.itemsize)

    @property
    def output_shape(self) -> Shape:
        return (*self.q.shape[:3], self.v.shape[3])

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.q.shape[1] // self.k.shape[1]

    def key_heads(self, heads: slice) -> slice:
        return slice(heads.start // self.group, (heads.stop - 1) // self.group + 1)

    def read(self, region: Region) -> Array:
        batches, heads, queries, keys = region
        scores, own = np.empty(shape_of(region)), self.key_heads(heads)
        chosen = np.arange(heads.start, heads.stop) // self.group - own.start
        with np.errstate(all="ignore"):
            q = rows_of(self.q, batches, heads, queries)
            for part in pieces(keys, READ_KEYS):
                k = rows_of(self.k, batches, own, part)[:, chosen]
                scores[..., part.start - keys.start : part.stop - keys.start] = q @ k.swapaxes(2, 3)
        return scores


def rows_of(source: Source, batches: slice, heads: slice, positions: slice) -> Array:
    """With all of their channels, in f64."""
    with np.errstate(invalid="ignore"):
        return source.read((batches, heads, positions, slice(0, source.shape[3]))).astype(F64, order="C")


def pieces(whole: slice, step: int) -> list[slice]:
    return [slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step)]


def inputs_of(tensors: Mapping[str, Source], packing: Packing) -> Heads:
    for name in ("q", "k", "v"):
        _require_floats(name, tensors[name])
    q = _laid("q", tensors["q"], packing.order, packing.heads)
    width = tensors["k"].shape[-1] if len(tensors["k"].shape) in (2, 3) else 0
    k = _laid("k", tensors["k"], packing.order, packing.kv_heads or (width // q.shape[3] if width else None) or None)
    v = _laid("v", tensors["v"], packing.order, packing.kv_heads or k.shape[1])
    _require_equal("k", k, "q", q, (0, 3))
    _require_equal("v", v, "k", k, (0, 1, 2))
    if q.shape[1] % k.shape[1]:
        raise InputError(f"k has {k.shape[1]} heads, which don't divide q's {q.shape[1]}", operand="k")
    return Heads(q, k, v)


def output_of(observed: Source, heads: Heads, order: Order) -> tuple[Source, bool]:
    """And whether only the order that the inputs don't have fits it, as with Hugging Face's."""
    _require_floats("observed", observed)
    wanted = heads.output_shape
    laid = _laid("observed", observed, order, wanted[1] if len(observed.shape) < 4 else None)
    if laid.shape != wanted and Rearranged(laid, SWAPPED).shape == wanted:
        return Rearranged(laid, SWAPPED), True
    _require_equal("observed", laid, "q", heads.q, (0, 1, 2))
    _require_equal("observed", laid, "v", heads.v, (3,))
    return laid, False


def totals_of(lse: Source, heads: Heads, base: str) -> Source:
    """A log-sum-exp in any of its usual shapes, as [B,H,Q,1]."""
    _require_floats("lse", lse)
    (batches, count, queries, _), values = heads.shape, lse.read(everything(lse.shape))
    values = values[..., 0] if values.ndim == 4 and values.shape[3] == 1 else values
    padded = values.ndim == 3 and values.shape[2] in (-(-queries // step) * step for step in (1, 32, 64, 128))
    if padded and values.shape[:2] == (batches, count):
        values = values[..., :queries]
    elif values.shape in ((batches, queries, count), (batches * queries, count)):
        values = values.reshape(batches, queries, count).swapaxes(1, 2)
    elif values.shape == (count, batches * queries) or (values.shape == (queries,) and batches * count == 1):
        values = values.reshape(count, batches, queries).swapaxes(0, 1)
    else:
        usual = f"[{batches}, {count}, {queries}], [{batches}, {queries}, {count}] or [{batches * queries}, {count}]"
        raise InputError(f"lse has shape {list(lse.shape)}, but must be {usual}", operand="lse")
    values = (values.astype(F64) * math.log(2)).astype(values.dtype) if base == "2" else values
    return InMemory(values[..., None])


def _require_floats(name: str, source: Source) -> None:
    if not dtypes.is_float(source.dtype):
        raise InputError(f"{name} holds {dtypes.name_of(source.dtype)}, but must hold floats", operand=name)
    if not math.prod(source.shape):
        raise InputError(f"{name} has shape {list(source.shape)}, so there is nothing to compare", operand=name)


def _laid(name: str, source: Source, order: Order, heads: int | None) -> Source:
    shape, option = source.shape, "heads" if name in ("q", "observed") else "kv_heads"
    if len(shape) == 4:
        laid = source if order == "bhsd" else Rearranged(source, SWAPPED)
        if heads not in (None, laid.shape[1]) and name != "v":
            raise InputError(f"{name} has {laid.shape[1]} heads on axis {order.index('h')}, not {heads}", operand=name)
        return laid
    if len(shape) not in (2, 3):
        raise InputError(f"{name} has shape {list(shape)}, but needs 4 axes, or 3 with packed heads", operand=name)
    if heads is None and len(shape) == 3:
        reason = f"{name} has shape {list(shape)}, and one axis too few"
        reason += ". If it is [S,H,D] or [H,S,D], add a batch axis in front. If it is [B,S,H*D], say how many heads"
        raise InputError(reason, {option: "N"}, operand=name)
    if shape[-1] % (heads or 1):
        reason = f"the last axis of {name} has length {shape[-1]}, which {heads} heads don't divide"
        raise InputError(reason, {option: "N"}, operand=name)
    return _Unpacked(reshaped(source, (1, *shape)[-3:]), heads or 1)


def _require_equal(name: str, source: Source, other: str, wanted: Source, axes: Shape) -> None:
    for axis in axes:
        if source.shape[axis] != wanted.shape[axis]:
            what = ("batches", "heads", "positions", "channels in a head")[axis]
            transposed = name == "k" and axis == 3 and source.shape[2] == wanted.shape[3]
            reason = f"{name} has {source.shape[axis]} {what}, but {other} has {wanted.shape[axis]}"
            raise InputError(reason + "; give k itself, not its transpose" * transposed, operand=name)


class _Unpacked:
    """[B,S,H*D] as [B,H,S,D]."""

    def __init__(self, source: Source, heads: int) -> None:
        (batches, positions, width), (batch, position, channel) = source.shape, source.strides
        self.source, self.dtype, self.shape = source, source.dtype, (batches, heads, positions, width // heads)
        self.strides = (batch, channel * self.shape[3], position, channel)

    def read(self, region: Region) -> Array:
        (batches, heads, positions, channels), depth = region, self.shape[3]
        values = self.source.read((batches, positions, slice(heads.start * depth, heads.stop * depth)))
        return values.reshape(*values.shape[:2], -1, depth).swapaxes(1, 2)[..., channels]
