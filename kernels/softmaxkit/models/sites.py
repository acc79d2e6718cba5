"""The places in a graph where a softmax is taken."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from softmaxkit.models import blocks
from softmaxkit.models.calls import ATTENTION, Call
from softmaxkit.models.graph import Graph, Node, attributes
from softmaxkit.models.operators import OPERATORS, Values, axis_options
from softmaxkit.quantised import Quantised

KINDS = {"Softmax": "softmax", "LogSoftmax": "log-softmax"}


class Site(NamedTuple):
    name: str
    kind: str
    node: Node
    taps: list[str]
    read: Callable[[Values], Call] | None  # None for an operator that isn't known
    plain: Site | None = None  # its softmax alone, for a block that turns out to be no attention


def holds_softmax(node: Node) -> bool:
    return "Softmax" in node.op_type or node.op_type.endswith("Attention")


def name_of(node: Node) -> str:
    return str(node.name or node.output[0])


def kind_of(node: Node) -> str:
    return ATTENTION if node.op_type.endswith("Attention") else KINDS.get(node.op_type, "softmax")


def sites_of(graph: Graph) -> Iterator[Site]:
    """In the graph's order, and outside any bodies."""
    for node in filter(holds_softmax, graph.nodes):
        key = ("" if node.domain == "ai.onnx" else node.domain, node.op_type)
        if key in OPERATORS:
            read, outputs = OPERATORS[key]
            taps = list(filter(None, [*node.input, *node.output[:outputs]]))
            yield Site(name_of(node), kind_of(node), node, taps, partial(read, node))
        elif not key[0] and node.op_type in KINDS:
            yield _softmax(graph, node)
        else:
            yield Site(name_of(node), kind_of(node), node, [], None)


def _softmax(graph: Graph, node: Node) -> Site:
    """Between DequantizeLinear and QuantizeLinear, the codes are its edges."""
    options, kind = axis_options(attributes(node).get("axis"), graph.opset), KINDS[node.op_type]
    before, after = graph.producers.get(node.input[0]), graph.consumers[node.output[0]]
    x, observed = [node.input[0]], [node.output[0]]
    if before and before.op_type == "DequantizeLinear" and [one.op_type for one in after] == ["QuantizeLinear"]:
        coded = [*filter(None, before.input)], [after[0].output[0], *filter(None, after[0].input[1:])]
        x, observed = coded if all(graph.is_small_constant(names[1]) for names in coded) else (x, observed)

    def read(values: Values) -> Call:
        def tensor(names: list[str]) -> Any:
            return Quantised(*map(values, names)) if len(names) > 1 else values(names[0])  # type: ignore[arg-type]

        return Call(kind, {"x": tensor(x), "observed": tensor(observed)}, options)

    plain = Site(name_of(node), kind, node, x + observed, read)
    block = blocks.block_around(graph, node, options["axis"]) if kind == "softmax" else None
    return Site(plain.name, ATTENTION, node, block.taps, block.call, plain) if block else plain
