"""One softmax or attention as a model ran it: the tensors on both sides, and what states the problem."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import F32, Array
from softmaxkit.errors import SoftmaxkitError
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.operands import BROADCASTING
from softmaxkit.options import Options
from softmaxkit.verify.arguments import source_of
from softmaxkit.verify.attention.checking import AttentionCheck
from softmaxkit.verify.attention.heads import Packing
from softmaxkit.verify.check.checking import Check
from softmaxkit.verify.precision import precision_of
from softmaxkit.verify.tolerance import Tolerance

ATTENTION = "attention"
PROJECTION_ERROR = 3e-5  # of the values' usual size


class UnsupportedError(SoftmaxkitError):
    """A site can't be checked, for this reason."""


class Call(NamedTuple):
    kind: str  # an operation, or ATTENTION
    tensors: dict[str, Any]  # x, or q, k and v as [B,H,S,D]; observed; rows; and the operands that broadcast
    options: Mapping[str, Any] = {}  # of `Options`
    compute: Any = None  # of `Tolerance`
    is_projected: bool = False  # q, k and v were worked out here, from what the operator was given

    @property
    def atol(self) -> float | None:
        """The engine's own projections differ by the rounding of a long product."""
        if not self.is_projected:
            return None
        v = self.tensors["v"]
        eps = precision_of(dtypes.OUTPUTS[self.compute] if self.compute else v.dtype).eps
        size = float(np.sqrt(np.nanmean(np.square(v, dtype=float))))
        return float(f"{size * max(PROJECTION_ERROR, 4 * eps):.2g}")

    @property
    def has_empty_item(self) -> bool:
        """Whether nothing at all is kept in some item of the batch, which may be merged with the heads."""
        x = self.tensors.get("x")
        kept = x > HIGHEST_FILL if isinstance(x, np.ndarray) else self.tensors.get("mask", np.ones(1, bool))
        return bool(kept.size) and not np.atleast_1d(kept).any((-2, -1) if kept.ndim > 2 else -1).all()

    def check(self) -> Check:
        sources = {name: source_of(name, tensor) for name, tensor in self.tensors.items()}
        tolerance = Tolerance(self.compute, atol=self.atol)
        if self.kind == ATTENTION:
            return AttentionCheck(Options(**self.options), sources, Packing(), self.options.get("scale"), tolerance)
        inputs = {name: source for name, source in sources.items() if name in ("x", *BROADCASTING)}
        options = Options(op=self.kind, **self.options)  # type: ignore[arg-type]
        return Check(options, inputs, sources["observed"], tolerance, sources.get("rows"))


def attention(q: Array, k: Array, v: Array, observed: Array, addends: list[Array], **options: Any) -> Call:
    """`addends` are added to the scaled scores or, if they are bool, say which to keep. `sinks` may be an option."""
    sinks = {"sinks": options.pop("sinks").reshape(1, -1, 1, 1)} if "sinks" in options else {}
    operands = masking(addends, observed, 4)
    stated = {name: value for name, value in options.items() if value is not None}
    return Call(ATTENTION, {"q": q, "k": k, "v": v, "observed": observed} | sinks | operands, stated)


def masking(addends: list[Array], observed: Array, rank: int) -> dict[str, Array]:
    """As a mask and a bias. A row that only a finite fill empties has no one right result, unless it gave NaN."""
    if not addends:
        return {}
    with np.errstate(all="ignore"):
        parts = [_as_addend(one).reshape((1,) * (rank - one.ndim) + one.shape) for one in addends]
        kept, closed, bias = np.ones((1,) * rank, bool), np.zeros((1,) * rank, bool), np.zeros((1,) * rank, F32)
        for part in parts:
            kept, closed = kept & ~(part <= HIGHEST_FILL), closed | (part == -np.inf)
            bias = bias + np.where(part <= HIGHEST_FILL, 0, part)
    operands: dict[str, Any] = ({} if kept.all() else {"mask": kept}) | ({"bias": bias} if bias.any() else {})
    filled = ~kept.any(-1, keepdims=True) & ~closed.all(-1, keepdims=True)
    if filled.any():
        operands["rows"] = ~filled | np.isnan(observed).any(-1, keepdims=True)
    return operands


def _as_addend(values: Array) -> Array:
    if values.dtype == bool:
        return np.where(values, F32.type(0), -np.inf)
    return values if values.dtype.itemsize >= 4 else values.astype(F32)


def split_heads(packed: Array, heads: int) -> Array:
    """[B,S,H*D] as [B,H,S,D]. Four axes stay as they are."""
    return packed if packed.ndim == 4 else packed.reshape(*packed.shape[:2], heads, -1).swapaxes(1, 2)
