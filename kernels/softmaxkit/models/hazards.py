"""What the graph shows to be risky, whatever the inputs are. The ids are those of the causes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from softmaxkit import dtypes
from softmaxkit.models.calls import ATTENTION, Call
from softmaxkit.models.graph import SHAPE_ONLY, Graph, Node, attributes
from softmaxkit.models.sites import KINDS, Site

MOVING = (
    "Identity",
    "Cast",
    "Reshape",
    "Transpose",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Dropout",
    "Slice",
    "QuantizeLinear",
    "DequantizeLinear",
)
BEFORE_A_MASK = (*SHAPE_ONLY, "MatMul", "Gemm", "Conv", "Softmax", "Attention", "LayerNormalization")
F16_MOST = float(dtypes.limits(dtypes.F16).max)


class Hazard(NamedTuple):
    id: str
    site: str
    summary: str


def of_graph(graph: Graph, sites: Sequence[Site]) -> Iterator[Hazard]:
    for site in sites:
        for node in _next_steps(graph, site.node.output[0]) if site.node.op_type == "Softmax" else ():
            if node.op_type == "Log":
                yield Hazard(
                    "log-of-softmax",
                    site.name,
                    "a logarithm follows it, which is -inf for small probabilities; use LogSoftmax",
                )
            elif node.op_type in KINDS:
                yield Hazard("applied-twice", site.name, f"a second {node.op_type} follows it")
        if fill := _overflowing_fill(graph, site):
            yield Hazard(
                "empty-rows",
                site.name,
                f"its fill of {fill:.3g} becomes -inf in f16, so a row with nothing kept gives NaN",
            )
    reached = graph.sources_of([name for site in sites for name in site.node.input])
    for one in graph.inputs if sites else ():
        if "mask" in one.name.lower() and one.name not in reached:
            yield Hazard(
                "mask-ignored", one.name, "this input reaches no softmax; was the model traced without padding?"
            )


def of_axes(site: Site, call: Call) -> Iterator[Hazard]:
    """Few graphs state their inner shapes, so these come from the run."""
    if call.kind != ATTENTION:
        shape, axis = np.shape(getattr(x := call.tensors["x"], "codes", x)), call.options.get("axis", -1)
        lengths = shape[axis:] if call.options.get("flatten") else (shape[axis],)
        if max(lengths) == 1:
            yield Hazard(
                "wrong-axis", site.name, f"axis {axis} of {list(shape)} has length 1, so the result is constant"
            )
        elif max(lengths[1:], default=1) > 1 and lengths[0] > 1:
            summary = f"before opset 13, axis {axis} of {list(shape)} is normalised together with all later ones"
            yield Hazard("flattened-axes", site.name, summary)


def _next_steps(graph: Graph, name: str) -> Iterator[Node]:
    for node in graph.consumers[name]:
        yield from _next_steps(graph, node.output[0]) if node.op_type in MOVING and node.input[0] == name else [node]


def _overflowing_fill(graph: Graph, site: Site) -> float | None:
    """A finite one, with a cast to f16 between it and the softmax."""
    nodes = (graph.producers.get(name) for name in graph.sources_of(site.node.input, BEFORE_A_MASK))
    casts = [
        node for node in nodes if node and node.op_type == "Cast" and attributes(node)["to"] == onnx.TensorProto.FLOAT16
    ]
    for name in sorted(
        graph.sources_of([cast.input[0] for cast in casts], (*BEFORE_A_MASK, "Less", "Greater", "Equal"))
    ):
        value = graph.constant(name) if graph.is_small_constant(name) else np.zeros(0)
        if value.size == 1 and value.dtype.kind == "f" and -np.inf < value.item() < -F16_MOST:
            return float(value.item())
    return None
