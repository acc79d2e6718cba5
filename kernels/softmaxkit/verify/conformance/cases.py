"""Seeded inputs that expose kernel faults, with their expected results."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from softmaxkit import dtypes
from softmaxkit.backends import reference
from softmaxkit.binding import bind
from softmaxkit.dtypes import Array
from softmaxkit.layouts import blocking_of
from softmaxkit.operations import OPERATIONS, Op
from softmaxkit.options import Options
from softmaxkit.sources import InMemory, everything
from softmaxkit.system import cached_property
from softmaxkit.values import require_choice
from softmaxkit.verify.conformance.templates import FEATURES, TEMPLATES, Template

OPS = tuple(operation.name for operation in OPERATIONS.values() if not operation.per_row)


class Case:
    """One template for one operation and dtype. Its values depend only on those and the seed."""

    def __init__(self, template: Template, op: Op, dtype: str, seed: int) -> None:
        self.template, self.dtype, self.seed = template, dtype, seed
        self.name = f"{op}-{dtype}-{template.name}"
        self.keywords: dict[str, Any] = {"op": op, **template.options}
        self.options = Options(**self.keywords)

    @cached_property
    def inputs(self) -> dict[str, Array]:
        rng, shape = np.random.default_rng([self.seed, *self.template.name.encode()]), self.template.shape
        makers = {"x": self.template.x, **self.template.operands}
        inputs = {name: self._stored(make(rng, shape)) for name, make in makers.items()}
        if blocking := blocking_of(self.options, shape):  # a blocked tensor's padding lanes hold zeros
            inputs["x"] = blocking.stored(blocking.logical(InMemory(inputs["x"]))).read(everything(shape))
        if "dy" in inputs and not self.options.from_logits:
            inputs["x"] = _result(self.options, {name: inputs[name] for name in inputs if name != "dy"})
        return inputs

    def expected(self) -> Array:
        """The float64 definition, rounded once to the case's dtype."""
        return _result(self.options, self.inputs)

    def _stored(self, values: Array) -> Array:
        return np.ascontiguousarray(values, dtypes.OUTPUTS[self.dtype] if values.dtype.kind == "f" else None)


def cases(
    ops: Sequence[Op] = OPS,
    dtype_names: Sequence[str] = tuple(dtypes.OUTPUTS),
    features: Sequence[str] = FEATURES,
    seed: int = 0,
) -> Iterator[Case]:
    """The chosen cases, in the table's order."""
    choices = (("op", ops, OPS), ("dtype", dtype_names, tuple(dtypes.OUTPUTS)), ("feature", features, FEATURES))
    for name, chosen, known in choices:
        for value in chosen:
            require_choice(name, value, known)
    templates = [template for template in TEMPLATES if template.feature in features]
    combinations = itertools.product(dict.fromkeys(ops), dict.fromkeys(dtype_names), templates)
    return (Case(template, op, dtype, seed) for op, dtype, template in combinations)


def _result(options: Options, inputs: Mapping[str, Array]) -> Array:
    problem, _ = bind(options, {name: InMemory(array) for name, array in inputs.items()})
    out = problem.allocate()
    reference.prepare(problem, None)({**inputs, "out": out})
    return out
