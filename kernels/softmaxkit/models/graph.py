"""An ONNX model in memory, without the weights that lie in other files. Its own file is only read."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError

Node = Any  # an onnx.NodeProto
IN_F32 = "/softmaxkit/f32"
SHAPE_ONLY = ("Shape", "Size")


def attributes(node: Node) -> dict[str, Any]:
    return {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}


def bodies(node: Node) -> dict[str, Any]:
    return {one.name: one.g for one in node.attribute if one.type == onnx.AttributeProto.GRAPH}


def nested(nodes: Any) -> Iterator[Node]:
    """These, and all that lie in their bodies."""
    for node in nodes:
        yield node
        for body in bodies(node).values():
            yield from nested(body.node)


class Graph:
    def __init__(self, path: Path) -> None:
        try:
            self.model = onnx.load(path, "protobuf", load_external_data=False)
        except OSError:
            raise
        except Exception as error:  # protobuf's own
            raise InputError(f"{path} is no ONNX model, or is damaged or cut off") from error
        if not self.model.graph.node:
            raise InputError(f"{path} is no ONNX model: it has no operators")
        self.path, self.is_rewritten = path, bool(self.model.functions)
        if self.is_rewritten:
            import onnx.inliner as inliner

            self.model = inliner.inline_local_functions(self.model)
        self.opset = max((one.version for one in self.model.opset_import if one.domain in ("", "ai.onnx")), default=13)
        self._index()

    def _index(self) -> None:
        graph = self.model.graph
        self.nodes: list[Node] = list(graph.node)
        self.producers: dict[str, Node] = {name: node for node in self.nodes for name in node.output if name}
        self.consumers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(name for inner in nested([node]) for name in inner.input):
                self.consumers[name].append(node)
        self.initialisers = {one.name: one for one in graph.initializer}
        self.inputs = [one for one in graph.input if one.name not in self.initialisers]
        self.outputs: list[str] = [one.name for one in graph.output]

    @property
    def has_external_data(self) -> bool:
        return any(one.data_location == onnx.TensorProto.EXTERNAL for one in self.initialisers.values())

    def is_constant(self, name: str) -> bool:
        return name in self.initialisers or (name in self.producers and self.producers[name].op_type == "Constant")

    def constant(self, name: str) -> Array:
        value = (
            self.initialisers[name]
            if name in self.initialisers
            else next(iter(attributes(self.producers[name]).values()))
        )
        if not isinstance(value, onnx.TensorProto):
            return np.asarray(value)
        copy = onnx.TensorProto()
        copy.CopyFrom(value)  # reading external data would put it into the model
        return np.asarray(onnx.numpy_helper.to_array(copy, str(self.path.parent)))

    def is_small_constant(self, name: str) -> bool:
        return self.is_constant(name) and (name not in self.initialisers or np.prod(self.initialisers[name].dims) == 1)

    def sources_of(self, names: Collection[str], stops: Collection[str] = SHAPE_ONLY) -> set[str]:
        """The tensors whose values these depend on, as far back as operators of the kinds that `stops` names."""
        found, pending = set(names), list(names)
        while pending:
            node = self.producers.get(pending.pop())
            if node is not None and node.op_type not in stops:
                fresh = {name for inner in nested([node]) for name in inner.input} - found
                found |= fresh
                pending += fresh
        return found

    def tapped(self, names: Collection[str]) -> bytes:
        """The model with these as further outputs. A name that ends in `IN_F32` stands for a tensor's cast to f32."""
        outputs, nodes = self.model.graph.output, self.model.graph.node
        outputs.extend(onnx.ValueInfoProto(name=name) for name in names if name not in self.outputs)
        for name in (name for name in names if name.endswith(IN_F32)):
            nodes.append(onnx.helper.make_node("Cast", [name.removesuffix(IN_F32)], [name], to=onnx.TensorProto.FLOAT))
        try:
            return bytes(self.model.SerializeToString())
        finally:
            del outputs[len(self.outputs) :], nodes[len(self.nodes) :]

    def take_branch(self, choice: Node, which: str) -> None:
        """Puts a body of an `If` in its place, since no tensor inside a body can be an output."""
        graph, body = self.model.graph, bodies(choice)[which]
        own = [*(name for node in body.node for name in node.output), *(one.name for one in body.initializer)]
        renamed = {name: f"{choice.output[0]}/{which}/{name}" for name in own if name}
        for node in nested(body.node):
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        for tensor in body.initializer:
            tensor.name = renamed[tensor.name]
        pairs = zip(body.output, choice.output, strict=True)
        ends = [onnx.helper.make_node("Identity", [renamed.get(one.name, one.name)], [name]) for one, name in pairs]
        place = next(place for place, node in enumerate(self.nodes) if node.output == choice.output)
        nodes = onnx.GraphProto(node=[*self.nodes[:place], *body.node, *ends, *self.nodes[place + 1 :]]).node
        graph.initializer.extend(body.initializer)
        del graph.node[:]
        graph.node.extend(nodes)
        self.is_rewritten = True
        self._index()
