"""Which of x's axes a tensor of lower rank lies on: the only placement that fits, and never a guess."""

from softmaxkit.errors import InputError
from softmaxkit.sources import Shape


class PlacementError(InputError):
    """A tensor fits in two ways. `placements` holds the axes that it would lie on: 0, or from the end."""

    def __init__(self, name: str, given: Shape, target: Shape, placements: list[Shape], what: str) -> None:
        self.shapes = [spread(given, axes, len(target)) for axes in placements]
        self.placements = [tuple(axis and axis - len(target) for axis in axes) for axes in placements]
        self.finding = f"{name} has shape {list(given)}, which fits {what}{list(target)} in more than one way"
        choices = " or ".join(str(list(shape)) for shape in self.shapes)
        super().__init__(f"{self.finding}; reshape it to {choices}, whichever is meant", operand=name)


def per_entry(name: str, given: Shape, shape: Shape, reduced: Shape) -> Shape:
    """`given` on x's axes. It lies on the last ones, or on the batch axis and then the last or the reduced ones."""
    last = tuple(range(len(shape) - len(given), len(shape)))
    batched = [(0, *last[1:]), (0, *reduced)] if len(given) > 1 else []
    return _only_fit(name, given, shape, [*batched, last], "")


def per_row(name: str, given: Shape, shape: Shape, reduced: Shape) -> Shape:
    """`given` on x's axes. Of the axes that count rows it lies on the first, the last, or the batch and the last."""
    if len(given) == len(shape) and _broadcasts(given, shape) and all(given[axis] == 1 for axis in reduced):
        return given
    across = tuple(axis for axis in range(len(shape)) if axis not in reduced)
    last = tuple(range(len(across) - len(given), len(across)))
    placements = [tuple(range(len(given))), (0, *last[1:]), last]
    laid = _only_fit(name, given, tuple(shape[axis] for axis in across), placements, "one per row, ")
    return spread(laid, across, len(shape))


def spread(given: Shape, axes: Shape, rank: int) -> Shape:
    """A shape of `rank` axes, with the lengths `given` on `axes` and 1 on the others."""
    lengths = dict(zip(axes, given, strict=True))
    return tuple(lengths.get(axis, 1) for axis in range(rank))


def _only_fit(name: str, given: Shape, target: Shape, placements: list[Shape], what: str) -> Shape:
    shapes: list[Shape] = []
    fitting: list[Shape] = []
    for axes in placements if len(given) <= len(target) else ():
        laid = spread(given, axes, len(target)) if len(set(axes)) == len(axes) == len(given) else None
        if laid is not None and _broadcasts(laid, target) and laid not in shapes:
            shapes.append(laid)
            fitting.append(axes)
    if not fitting:
        reason = f"{name} has shape {list(given)}, which does not broadcast to {what}{list(target)}"
        raise InputError(reason, operand=name)
    if len(fitting) > 1:
        raise PlacementError(name, given, target, fitting, what)
    return shapes[0]


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return all(length in (1, wanted) for length, wanted in zip(shape, target, strict=True))
