"""What a backend must offer. Its module has these names, or a `PEER` that has them."""

from collections.abc import Callable
from typing import Protocol

from softmaxkit.dtypes import Array
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape


class Kernel(Protocol):
    def __call__(self, arrays: Arrays, origin: Shape | None = None, /) -> None:
        """Write the result to `arrays["out"]`.

        Arrays are as the problem's operands describe them, give or take axes of length 1, and `out` is
        either an input itself or apart from all of them. `origin` is where a tile starts.
        Safe to call from several threads.
        """


class Stages(Protocol):
    """A kernel taken apart, for rows that don't fit one tile: reduce and merge `count` times, then apply.

    Totals are one opaque element per row. Tiles are merged in x's memory order.
    """

    @property
    def count(self) -> int: ...

    def start(self) -> Array:
        """The totals of every row before any tile is merged, in the problem's `row_shape`."""

    def reduce(self, stage: int, tile: Problem, arrays: Arrays, origin: Shape, totals: Array) -> Callable[[], None]:
        """Reduce a tile, given the totals of earlier stages. Returns the step that merges it into `totals`."""

    def apply(self, tile: Problem, arrays: Arrays, origin: Shape, totals: Array) -> None: ...


class Backend(Protocol):
    # Bytes of temporary memory per element, beyond the operands.
    WORKING_BYTES: int

    def version(self) -> str:
        """The engine's version. Raises BackendError, with the reason, if it can't run here."""

    def prepare(self, problem: Problem, threads: int | None) -> Kernel:
        """Do all that needs no data. Raises BackendError if the engine can't do this work."""

    def grain(self, problem: Problem) -> Shape:
        """The shape that tiles must be a multiple of, for the bits not to depend on the tiling."""

    def stages(self, problem: Problem) -> Stages:
        """Raises BackendError if the engine needs whole rows."""
