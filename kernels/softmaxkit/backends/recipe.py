"""A problem as its users would write it in a peer engine: a few whole-tensor operations, written once."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from softmaxkit.dtypes import Array
from softmaxkit.options import Layout
from softmaxkit.problem import Arrays

Node = TypeVar("Node")
Run = Callable[[], Array]  # returns the result, which is `out` if the engine can write there


class Recipe(NamedTuple):
    """Its tensors are C-ordered, of one dtype and rank: x, and maybe dy, addend, keep, sinks and add_to."""

    logarithm: bool
    axis: int
    takes_logits: bool = True
    factor: float = 1.0  # of x or, with a cap, of tanh(x * inner_factor)
    inner_factor: float | None = None
    layout: Layout | None = None
    channels: int | None = None


class Operations(Protocol[Node]):
    """What an engine supplies. Second operands broadcast."""

    def affine(self, x: Node, factor: float, addend: Node | None) -> Node: ...
    def multiply(self, first: Node, second: Node) -> Node: ...
    def tanh(self, x: Node) -> Node: ...
    def softmax(self, x: Node) -> Node: ...
    def softmax_with_sinks(self, x: Node, sinks: Node) -> Node: ...
    def backward(self, y: Node, dy: Node) -> Node: ...


# Prepares to run a recipe on these very arrays, with that many threads. Raises BackendError if it can't.
Engine = Callable[[Recipe, Arrays, int], Run]


def compose(recipe: Recipe, engine: Operations[Node], tensors: Mapping[str, Node]) -> Node:
    def affine(x: Node, factor: float, addend: Node | None = None) -> Node:
        return x if factor == 1 and addend is None else engine.affine(x, factor, addend)

    y = capped = tensors["x"]
    if recipe.takes_logits:
        if recipe.inner_factor is not None:
            capped = engine.tanh(affine(capped, recipe.inner_factor))
        z = affine(capped, recipe.factor, tensors.get("addend"))
        y = engine.softmax_with_sinks(z, tensors["sinks"]) if "sinks" in tensors else engine.softmax(z)
    if "dy" not in tensors:
        return y
    dy = engine.multiply(tensors["dy"], tensors["keep"]) if "keep" in tensors else tensors["dy"]
    dz = engine.backward(y, dy)
    if recipe.inner_factor is not None:
        dz = affine(engine.multiply(engine.multiply(dz, capped), capped), -1.0, dz)  # times 1 - tanh^2
    slope = recipe.factor * (1.0 if recipe.inner_factor is None else recipe.inner_factor)
    return affine(dz, slope, tensors.get("add_to"))
