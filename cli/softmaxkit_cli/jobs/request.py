"""A problem as the command line states it, and how its files become the library's sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from softmaxkit import dtypes, inspection, masks, placement
from softmaxkit.binding import bind
from softmaxkit.errors import InputError
from softmaxkit.layouts import blocking_of
from softmaxkit.masks import MaskKind
from softmaxkit.operands import OPERANDS
from softmaxkit.options import Options
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape, Source, reshaped
from softmaxkit_cli.errors import CommandError, naming
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import Captures, TensorName
from softmaxkit_cli.records import Record


class Opened(NamedTuple):
    problem: Problem
    sources: dict[str, Source]  # on the problem's axes
    inputs: dict[str, Source]  # as the library's `bind` was given them
    names: dict[str, TensorName]


@dataclass(frozen=True)
class Request:
    options: Options
    operands: Mapping[str, TensorName] = field(default_factory=dict)  # all but x
    mask_kind: MaskKind | None = None
    invert_mask: bool = False
    mask_axes: Shape | None = None
    origin_stated: bool = False  # --from was given, so x is what the user says it is

    def open(self, files: Files, x: TensorName, captures: Captures = ()) -> Opened:
        """The problem for one input. Operands with a `*` are paired with it by `captures`."""
        return self.around(files, files.numbers(x), x, captures)

    def around(self, files: Files, x: Source, x_name: TensorName, captures: Captures = ()) -> Opened:
        names = {"x": x_name} | {operand: name.filled(captures) for operand, name in self.operands.items()}
        if x_name.path is None or x_name.path.exists():  # `bench` makes its own x
            names |= {key: files.shaped_like(names[key], files, x_name) for key in ("dy", "add_to") if key in names}
        with naming(names):
            inputs = {"x": x} | self.read_operands(files, names, lambda: x.shape or (1,))
            problem, sources = bind(self.options, inputs)
            self.note_placements(files, names, inputs, sources)
            if not problem.takes_logits and not self.origin_stated:
                _require_saved_output(problem, sources)
        return Opened(problem, sources, inputs, names)

    def read_operands(
        self, files: Files, names: Mapping[str, TensorName], shape: Callable[[], Shape]
    ) -> dict[str, Source]:
        """All but x, whose `shape` is asked for only if the mask's axes are given."""
        operands: dict[str, Source] = {
            operand: (files.numbers if OPERANDS[operand].holds == "numbers" else files.tensor)(names[operand])
            for operand in self.operands
        }
        if "mask" in operands:
            operands["mask"] = self._read_mask(files, names["mask"], operands["mask"], shape)
        return operands

    def note_placements(
        self, files: Files, names: Mapping[str, TensorName], given: Mapping[str, Source], laid: Mapping[str, Source]
    ) -> None:
        for operand, source in given.items():
            if OPERANDS[operand].broadcasts and 0 < len(source.shape) < len(laid[operand].shape):
                files.note(f"{names[operand]} is laid on the input as {list(laid[operand].shape)}")

    def _read_mask(self, files: Files, name: TensorName, mask: Source, x_shape: Callable[[], Shape]) -> Source:
        kind = self.mask_kind or masks.kind_of(mask, self.invert_mask)
        keeps = ("false" if self.invert_mask else "true") if mask.dtype == dtypes.BOOL else None
        if kind == "additive":
            keeps = f"additive, {f'{masks.HIGHEST_FILL:g} and below' if self.invert_mask else '0'}"
        reading = f"{dtypes.name_of(mask.dtype)} {list(mask.shape)}: {keeps or int(not self.invert_mask)} keeps"
        files.note(f"mask {name} is {reading}")
        if self.mask_axes:
            blocking = blocking_of(self.options, stored := x_shape())
            shape = blocking.logical_shape(stored) if blocking and len(mask.shape) < len(stored) else stored
            mask = reshaped(mask, _laid_on(name, mask.shape, shape, self.mask_axes))
            files.note(f"{name} is laid on the input as {list(mask.shape)}")
        return masks.as_keep(mask, kind, self.invert_mask)


def _laid_on(name: TensorName, given: Shape, shape: Shape, axes: Shape) -> Shape:
    placed = [axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)]
    if not len(given) == len(axes) == len(placed) or placed != sorted(set(placed)):
        reason = f"one axis of {list(shape)} for each of the mask's {len(given)}, in rising order"
        raise CommandError(f"{name}: --mask-axes {','.join(map(str, axes))} must name {reason}")
    return placement.spread(given, tuple(placed), len(shape))


def _require_saved_output(problem: Problem, sources: dict[str, Source]) -> None:
    if objection := inspection.objection_to_saved_output(problem, sources):
        reason = f"the backward pass starts from a saved {problem.options.op} output, but {objection}"
        raise InputError(reason, {"from_logits": True}, operand="x")


def describe(opened: Opened) -> Record:
    """What a problem computes, for a record."""
    problem, options = opened.problem, opened.problem.options
    return {
        "input": str(opened.names["x"]),
        "op": options.op,
        "direction": "backward" if problem.backward else "forward",
        "shape": list(opened.inputs["x"].shape),
        "axis": list(options.axis) if isinstance(options.axis, tuple) else [options.axis],
        "dtype": dtypes.name_of(problem.operands["x"].dtype),
        "out_dtype": dtypes.name_of(problem.out_dtype),
        "options": {name: value for name, value in options.stated().items() if name not in ("op", "axis", "out_dtype")},
        "operands": {operand: str(name) for operand, name in opened.names.items() if operand != "x"},
    }
