"""A problem as its users would write it in a peer engine: a few whole-tensor operations, written once."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from softmaxkit.dtypes import Array
from softmaxkit.operations import OPERATIONS, Op
from softmaxkit.options import Layout
from softmaxkit.problem import Arrays

Run = Callable[[], Array]  # returns the result, which is `out` if the engine can write there


class Recipe(NamedTuple):
    """Its tensors are C-ordered, of one dtype and rank: x, and maybe dy, addend and add_to."""

    op: Op
    axis: int
    takes_logits: bool = True
    factor: float = 1.0  # of x or, with a cap, of tanh(x * inner_factor)
    inner_factor: float | None = None
    layout: Layout | None = None
    channels: int | None = None


class Steps[Node](Protocol):
    """What an engine supplies. Second operands broadcast, and a result for each row keeps its axis."""

    def affine(self, x: Node, factor: float, addend: Node | None) -> Node: ...
    def multiply(self, first: Node, second: Node) -> Node: ...
    def tanh(self, x: Node) -> Node: ...
    def forward(self, op: Op, z: Node) -> Node: ...
    def backward(self, op: Op, y: Node, dy: Node) -> Node: ...


# Prepares to run a recipe on these very arrays, with that many threads. Raises BackendError if it can't.
Engine = Callable[[Recipe, Arrays, int], Run]


def compose[Node](recipe: Recipe, engine: Steps[Node], tensors: Mapping[str, Node]) -> Node:
    def affine(x: Node, factor: float, addend: Node | None = None) -> Node:
        return x if factor == 1 and addend is None else engine.affine(x, factor, addend)

    y = capped = z = tensors["x"]
    if recipe.takes_logits:
        if recipe.inner_factor is not None:
            capped = engine.tanh(affine(capped, recipe.inner_factor))
        z = affine(capped, recipe.factor, tensors.get("addend"))
    if "dy" not in tensors:
        return engine.forward(recipe.op, z)
    if OPERATIONS[recipe.op].from_output:
        dz = engine.backward(recipe.op, engine.forward(recipe.op, z) if recipe.takes_logits else y, tensors["dy"])
    else:
        dz = engine.multiply(engine.forward("softmax", z), tensors["dy"])
    if recipe.inner_factor is not None:
        dz = affine(engine.multiply(engine.multiply(dz, capped), capped), -1.0, dz)  # times 1 - tanh^2
    slope = recipe.factor * (1.0 if recipe.inner_factor is None else recipe.inner_factor)
    return affine(dz, slope, tensors.get("add_to"))
