"""Attention that an exporter wrote out as MatMul, scale, mask, Softmax and MatMul. It is tapped at its edges only."""

from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import F64, Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.models.calls import Call, UnsupportedError, attention
from softmaxkit.models.graph import Graph, Node, attributes
from softmaxkit.models.operators import Values

UNCHANGING = ("Cast", "CastLike", "Identity", "Dropout")
# The inputs through which scores may pass.
PASSING = {"Add": (0, 1), "Mul": (0, 1), "Div": (0,), "Where": (1, 2), "Tanh": (0,)} | dict.fromkeys(UNCHANGING, (0,))
MOST_STEPS = 10


class Step(NamedTuple):
    node: Node
    place: int  # of the input that holds the scores

    @property
    def operands(self) -> list[str]:
        names = [] if self.node.op_type in UNCHANGING else self.node.input
        return [name for place, name in enumerate(names) if place != self.place]


class Block(NamedTuple):
    q: str
    transposed_k: str
    v: str
    output: str
    steps: tuple[Step, ...]  # from the product on, with the factors of q and k first
    axis: int

    @property
    def taps(self) -> list[str]:
        return [
            self.q,
            self.transposed_k,
            self.v,
            self.output,
            *(name for step in self.steps for name in step.operands),
        ]

    def call(self, values: Values) -> Call:
        q, k, v, output = map(values, (self.q, self.transposed_k, self.v, self.output))
        if min(q.ndim, k.ndim, v.ndim) < 2 or self.axis not in (-1, output.ndim - 1):
            raise UnsupportedError("its softmax is not along the keys")
        scale, cap, addends = _folded(self.steps, values)
        leading = output.shape[:-2]

        def laid(tensor: Array, shared_heads: bool = False) -> Array:
            """On [B,H,...]. Further axes join the heads."""
            tensor = tensor.reshape((1,) * (output.ndim - tensor.ndim) + tensor.shape)
            if len(leading) == 2 and shared_heads:
                return tensor
            full = np.broadcast_to(tensor, (*leading, *tensor.shape[-2:]))
            return full.reshape(leading[0] if len(leading) > 1 else 1, -1, *tensor.shape[-2:])

        tensors = (laid(q), laid(k).swapaxes(2, 3), laid(v), laid(output))
        return attention(*tensors, [laid(one, shared_heads=True) for one in addends], scale=scale, softcap=cap)


def block_around(graph: Graph, softmax: Node, axis: int) -> Block | None:
    mixing, steps = _mixing(graph, softmax.output[0]), _steps_to(graph, softmax.input[0], MOST_STEPS)
    if mixing is None or steps is None:
        return None
    (q, q_steps), (k, k_steps) = (_unscaled(graph, name) for name in steps[0].node.input)
    return Block(q, k, mixing.input[1], mixing.output[0], (*q_steps, *k_steps, *steps[1:]), axis)


def _mixing(graph: Graph, name: str) -> Node | None:
    """The product with the values, after any casts and a guard that turns NaN into 0."""
    for node in graph.consumers[name]:
        guard = graph.producers.get(node.input[0]) if node.op_type == "Where" else None
        is_guard = guard is not None and guard.op_type == "IsNaN" and node.input[2] == name
        if node.op_type == "MatMul" and node.input[0] == name and not graph.is_constant(node.input[1]):
            return node
        if (is_guard or node.op_type in UNCHANGING) and (found := _mixing(graph, node.output[0])):
            return found
    return None


def _steps_to(graph: Graph, name: str, most: int) -> list[Step] | None:
    """From the product of q and k."""
    node = graph.producers.get(name)
    if node is None or node.op_type == "MatMul":
        return None if node is None else [Step(node, 0)]
    for place in PASSING.get(node.op_type, ()) if most else ():
        if (steps := _steps_to(graph, node.input[place], most - 1)) is not None:
            return [*steps, Step(node, place)]
    return None


def _unscaled(graph: Graph, name: str) -> tuple[str, list[Step]]:
    """Engines fuse a factor of q or k too."""
    node = graph.producers.get(name)
    if node is not None and node.op_type in ("Mul", "Div"):
        factor = graph.producers.get(node.input[1])
        if graph.is_small_constant(node.input[1]) or (factor is not None and factor.op_type == "Sqrt"):
            return node.input[0], [Step(node, 0)]
    return name, []


def _folded(steps: tuple[Step, ...], values: Values) -> tuple[float, float | None, list[Array]]:
    """The scale, the cap and the addends that the steps amount to."""
    inner, factor, addends = None, 1.0, list[Array]()
    for step in steps:
        kind, operands = step.node.op_type, [values(name) for name in step.operands]
        if kind in ("Mul", "Div") and operands[0].size == 1 and float(operands[0].item()) > 0:
            number = float(operands[0].item()) ** (1 if kind == "Mul" else -1)
            factor, addends = factor * number, [one.astype(F64) * number for one in addends]
        elif kind == "Add":
            addends.append(operands[0])
        elif kind == "Where" and operands[1].astype(F64).max() <= HIGHEST_FILL:
            addends.append(np.where(operands[0] == (step.place == 1), 0.0, operands[1].astype(F64)))
        elif kind == "Tanh" and inner is None and not addends:
            inner, factor = factor, 1.0
        elif kind not in UNCHANGING or attributes(step.node).get("to", 1) not in (1, 10, 11, 16):
            raise UnsupportedError(f"its {kind} is no scale, cap, bias or mask")
    return (factor, None, addends) if inner is None else (inner * factor, factor, addends)
