"""Pairs an export's sites with its source's calls, and says where and why the two part.

An export can be wrong while each of its softmaxes is right for its own input. So its result is checked against
the problem that the source stated.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from softmaxkit import arrays
from softmaxkit.api import FUNCTIONS
from softmaxkit.dtypes import F32, F64, Array, name_of
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.models.calls import ATTENTION, Call, attention, masking
from softmaxkit.sources import Shape, everything
from softmaxkit.sources import Source as Stored
from softmaxkit.streaming import Limits
from softmaxkit.verify.attention.checking import KEYWORDS
from softmaxkit.verify.comparing.tally import spread
from softmaxkit.verify.records import Verdict

FORMAT, INPUTS = "softmaxkit capture 1", "inputs"
# How far a row may be from the source's, by the export's precision, after the rounding of earlier layers. Right exports
# of MiniLM and distilgpt2 reach 0.004%, 2.6% and 14%.
MOST_APART = {"f32": 1e-3, "f16": 0.06, "bf16": 0.25}
SAME_VALUES = 0.1  # a distance within which two calls are the same one
MOST_MOVED = 5  # axes whose orders are tried
SAMPLED_VALUES = 4096  # enough to tell one layer's V from another's


class Parting(NamedTuple):
    source: str  # the call's number and kind
    verdict: Verdict
    call: Call  # that was checked: the source's problem, with the export's result
    earlier: str | None  # in words, if the inputs differ already


class Source:
    """The calls of a capture, whose tensors are read when they are needed."""

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self.calls: dict[str, dict[str, Stored]] = {}
        for name, source in tensors.items():
            call, _, tensor = name.rpartition(".")
            if call.partition(".")[0].isdigit():
                self.calls.setdefault(call, {})[tensor] = source
        self.unpaired = sorted(self.calls, key=lambda call: int(call.partition(".")[0]))
        self.last: str | None = None
        self._samples: dict[str, Array] = {}  # of each call's V, so that searching reads it only once

    def partner_of(self, exported: Call) -> tuple[str, Call] | None:
        """Of the calls with as many scores, return the first; or a later one whose V is the same."""
        wanted = _score_count(exported.tensors)
        if self.last and self._is_second_softmax(exported):
            return (self.last, self._call(self.last)) if _score_count(self.calls[self.last]) == wanted else None
        fitting = [name for name in self.unpaired if _score_count(self.calls[name]) == wanted]
        if not fitting:
            return None
        self.last = fitting[0]
        if exported.kind == ATTENTION:
            sample = _sample_of_v(exported.tensors["q"].shape, exported.tensors["v"])
            alike = itertools.takewhile(lambda name: name.endswith(ATTENTION), fitting)
            self.last = next((name for name in alike if _distance(self._sample(name), sample) < SAME_VALUES), self.last)
        self.unpaired.remove(self.last)
        return self.last, self._call(self.last)

    def _sample(self, name: str) -> Array:
        if name not in self._samples:
            q, v = (self.calls[name][key] for key in "qv")
            self._samples[name] = _sample_of_v(q.shape, _on_four_axes(v.read(everything(v.shape))))
        return self._samples[name]

    def _is_second_softmax(self, exported: Call) -> bool:
        return _takes_probabilities(exported) and not (
            self.unpaired and _takes_probabilities(self._call(self.unpaired[0]))
        )

    def _call(self, name: str) -> Call:
        kind, held = (
            name.partition(".")[2],
            {key: one.read(everything(one.shape)) for key, one in self.calls[name].items()},
        )
        if kind != ATTENTION:
            return Call(kind, {key: held[key] for key in ("x", "observed")}, {"axis": int(held["axis"])})
        q, k, v, observed = (_on_four_axes(held[key]) for key in ("q", "k", "v", "observed"))
        scale = float(held.get("scale", q.shape[3] ** -0.5))
        addends, causal = [held["addend"]] if "addend" in held else [], "top-left" if held.get("causal") else None
        return attention(q, k, v, observed, addends, scale=scale, causal=causal)


def parting(name: str, source: Call, exported: Call, limits: Limits, with_maps: bool) -> Parting | None:
    """None if the export does what the source does."""
    real, earlier = precision_between(source, exported), None
    compute = "f16" if real == "f32" else "bf16"  # A coarser one keeps earlier layers' rounding out of the diagnosis.
    if source.kind == exported.kind == ATTENTION:
        observed = exported.tensors["observed"].reshape(source.tensors["observed"].shape)
        call = source._replace(tensors=source.tensors | {"observed": observed}, compute=compute)
        earlier = _earlier_difference(source, exported)
    else:
        call, theirs = _as_softmax(source), _as_softmax(exported, with_result=True)
        x = call.tensors["x"]
        order = _order_like(x, theirs.tensors["x"])
        logits, observed = (theirs.tensors[name].transpose(order).reshape(x.shape) for name in ("x", "observed"))
        # A fill has swallowed the source's own score there, which a replay without the mask needs.
        x = np.where(x <= HIGHEST_FILL, logits * theirs.options.get("scale", 1.0), x) if "mask" in call.tensors else x
        call = call._replace(tensors=call.tensors | {"x": x, "observed": observed}, compute=compute)
    # The limit holds for each row: a small error over the whole tensor doesn't excuse a wrong one.
    if _worst_row(*_results(source, call)) < MOST_APART[real]:
        return None
    verdict = call._replace(options={**call.options, "out_dtype": compute}).check().verdict(limits, with_maps=with_maps)
    if verdict and real != compute:  # A pass takes the real precision.
        call = call._replace(compute=real, options={**call.options, "out_dtype": real})
        verdict = call.check().verdict(limits, with_maps=with_maps)
    return None if verdict else Parting(name, verdict, call, earlier)


def _worst_row(source: Array, exported: Array) -> float:
    """Return the largest norm of a row's difference, over the larger of that row's norm and the median row's."""
    with np.errstate(all="ignore"):
        a, b = (np.atleast_1d(one).astype(F64) for one in (source, exported))
        agree = (a == b) | (np.isnan(a) & np.isnan(b)) | ((a <= HIGHEST_FILL) & (b <= HIGHEST_FILL))
        errors = np.linalg.norm(np.where(agree, 0.0, a - b), axis=-1)
        sizes = np.linalg.norm(np.where(np.isfinite(a) & (a > HIGHEST_FILL), a, 0.0), axis=-1)
        relative = np.where(errors == 0, 0.0, errors / np.maximum(sizes, np.median(sizes)))
        return float(np.nan_to_num(relative, nan=np.inf).max(initial=0.0))


def _results(source: Call, call: Call) -> tuple[Array, Array]:
    own = source if source.kind == call.kind else _as_softmax(source, with_result=True)
    counted = call.tensors.get("rows", True)
    return np.where(counted, own.tensors["observed"], 0), np.where(counted, call.tensors["observed"], 0)


def _floats(call: Call) -> list[Array]:
    return [
        np.asarray(getattr(one, "codes", one)) for name, one in call.tensors.items() if name in ("x", "q", "observed")
    ]


def precision_between(*calls: Call) -> str:
    """Return the narrowest float type that any of the calls holds or computes in, or else f32."""
    names = {name for call in calls for name in (call.compute, *(name_of(one.dtype) for one in _floats(call)))}
    return next((name for name in ("bf16", "f16") if name in names), "f32")


def _earlier_difference(source: Call, exported: Call) -> str | None:
    """A factor doesn't count in q and k, since exporters move the scale about. Nor do keys that nothing keeps.

    Over a whole tensor, rounding stays within half of a row's limit.
    """
    used = source.tensors["mask"].any((1, 2))[:, None, :, None] if "mask" in source.tensors else True
    for name in ("v", "k", "q"):
        counted = source.tensors.get("rows", True) if name == "q" else used
        distance = _distance(source.tensors[name], exported.tensors[name], name != "v", counted)
        if distance > MOST_APART[precision_between(source, exported)] / 2:
            return f"its {name} already differs by {min(distance, 9.99):.1%}, so the fault lies before it"
    return None


def _distance(first: Array, second: Array, up_to_factor: bool = False, counted: Array | bool = True) -> float:
    """Beside the first's size. Shared key heads are repeated."""
    if first.ndim == second.ndim == 4 and len(first) == len(second) and first.shape[1] != second.shape[1]:
        heads = max(first.shape[1], second.shape[1])
        first, second = (np.repeat(one, heads // one.shape[1], 1) for one in (first, second))
    if first.size != second.size:
        return np.inf
    with np.errstate(all="ignore"):
        a, b = (np.where(counted, one.astype(F64).reshape(first.shape), 0.0).ravel() for one in (first, second))
        a, b = (
            np.where((a == b) | (np.isnan(a) & np.isnan(b)), np.nan_to_num(a, posinf=0, neginf=0), one)
            for one in (a, b)
        )
        b = b * (a @ b) / (b @ b) if up_to_factor and b.any() else b
        return float(np.nan_to_num(np.linalg.norm(a - b) / max(float(np.linalg.norm(a)), 1e-300), nan=np.inf))


def _takes_probabilities(call: Call) -> bool:
    if call.kind == ATTENTION:
        return False
    x = arrays.to_numpy("x", call.tensors["x"])
    return bool(x.ndim and x.min() >= 0 and np.allclose(x.sum(-1, dtype=F64), 1, atol=0.01))


def _on_four_axes(tensor: Array) -> Array:
    return tensor.reshape(len(tensor) if tensor.ndim > 3 else 1, -1, *tensor.shape[-2:])


def _score_count(tensors: Mapping[str, Any]) -> int:
    """Return a call's number of scores, from shapes alone. Exporters merge axes, and move them."""
    if "q" in tensors:
        return int(math.prod(tensors["q"].shape[:-1]) * tensors["k"].shape[-2])
    return math.prod(getattr(tensors["x"], "codes", tensors["x"]).shape)


def _sample_of_v(q_shape: Shape, v: Array) -> Array:
    """Return the same elements of V, whether or not its shared heads have been repeated for each query head."""
    heads, rows = math.prod(q_shape[:-2]), v.reshape(-1, math.prod(v.shape[-2:]))
    head, place = np.divmod(spread(heads * rows.shape[1], SAMPLED_VALUES / (heads * rows.shape[1])), rows.shape[1])
    return np.asarray(rows[head * len(rows) // heads, place])


def _order_like(source: Array, exported: Array) -> tuple[int, ...]:
    """Before opset 13, exporters put a softmax between two transposes. The order of axes that undoes the first."""
    own = tuple(range(exported.ndim))
    orders = [order for order in itertools.permutations(own[:MOST_MOVED]) if len(order) == len(own)]
    orders = [order for order in orders if exported.transpose(order).shape == source.shape] or [own]
    distances = {order: _distance(source, exported.transpose(order)) for order in orders[:24]}
    nearest = min(distances, key=distances.__getitem__)
    return nearest if distances[nearest] < SAME_VALUES else orders[0]


def _as_softmax(call: Call, with_result: bool = False) -> Call:
    """Attention by its scores; a softmax with the fills in its input as a mask."""
    if call.kind != ATTENTION:
        x, observed = (arrays.to_numpy(name, call.tensors[name]) for name in ("x", "observed"))
        is_last = call.options.get("axis", -1) in (-1, x.ndim - 1)
        operands = masking([np.where(x <= HIGHEST_FILL, x, 0)], observed, x.ndim) if is_last else {}
        return Call(call.kind, {"x": x, "observed": observed} | operands, call.options)
    q, k = (call.tensors[name].astype(F32) for name in "qk")
    scores = q @ np.repeat(k, q.shape[1] // k.shape[1], 1).swapaxes(2, 3)
    operands = {name: one for name, one in call.tensors.items() if name in KEYWORDS}
    options = {"scale": q.shape[3] ** -0.5, **{name: one for name, one in call.options.items() if name != "out_dtype"}}
    result = {"observed": FUNCTIONS["softmax", False](scores, **operands, **options)} if with_result else {}
    rows = {"rows": call.tensors["rows"]} if "rows" in call.tensors else {}
    return Call("softmax", {"x": scores} | operands | rows | result, options)
