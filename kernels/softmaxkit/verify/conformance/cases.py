"""Seeded inputs that expose kernel faults, with their expected results."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from softmaxkit import dtypes
from softmaxkit.backends import reference
from softmaxkit.binding import bind
from softmaxkit.dtypes import Array
from softmaxkit.layouts import blocking_of
from softmaxkit.operations import OPERATIONS
from softmaxkit.options import Options
from softmaxkit.sources import InMemory, everything
from softmaxkit.values import require_choice
from softmaxkit.verify.attention.checking import KEYWORDS, scaled
from softmaxkit.verify.attention.heads import Heads
from softmaxkit.verify.attention.walk import AttentionWalk
from softmaxkit.verify.conformance import attention, templates
from softmaxkit.verify.conformance.templates import Template
from softmaxkit.verify.tolerance import Tolerance

ATTENTION = "attention"
SOFTMAXES = tuple(operation.name for operation in OPERATIONS.values() if not operation.per_row)
TEMPLATES: dict[str, Sequence[Template]] = {
    **{str(op): templates.TEMPLATES for op in SOFTMAXES},
    ATTENTION: attention.TEMPLATES,
}
FEATURES = tuple(dict.fromkeys(template.feature for table in TEMPLATES.values() for template in table))


class Case:
    """One template for one operation and dtype. Its values depend only on those and the seed."""

    def __init__(self, template: Template, op: str, dtype: str, seed: int) -> None:
        self.template, self.op, self.dtype, self.seed = template, op, dtype, seed
        self.name = f"{op}-{dtype}-{template.name}"
        self.keywords: dict[str, Any] = {**({} if op == ATTENTION else {"op": op}), **template.options}
        self.options = Options(**self.keywords)

    @property
    def makers(self) -> dict[str, templates.Maker]:
        return {**({"x": self.template.x} if self.template.x else {}), **self.template.operands}

    @cached_property
    def inputs(self) -> dict[str, Array]:
        rng, shape = np.random.default_rng([self.seed, *self.template.name.encode()]), self.template.shape
        inputs = {name: self._stored(make(rng, shape)) for name, make in self.makers.items()}
        if blocking := blocking_of(self.options, shape):  # a blocked tensor's padding lanes hold zeros
            inputs["x"] = blocking.stored(blocking.logical(InMemory(inputs["x"]))).read(everything(shape))
        if "dy" in inputs and not self.options.from_logits:
            inputs["x"] = _result(self.options, {name: inputs[name] for name in inputs if name != "dy"})
        return inputs

    def expected(self) -> Array:
        """The float64 definition, rounded once to the case's dtype."""
        if self.op != ATTENTION:
            return _result(self.options, self.inputs)
        sources = {name: InMemory(array) for name, array in self.inputs.items()}
        heads = Heads(sources["q"], sources["k"], sources["v"])
        inputs = {"x": heads} | {name: source for name, source in sources.items() if name in KEYWORDS}
        zeros = np.zeros(heads.output_shape, heads.q.dtype)
        walk = AttentionWalk(
            scaled(self.options, heads, self.keywords.get("scale")), inputs, InMemory(zeros), Tolerance()
        )
        return walk.right(everything(zeros.shape), zeros).output.astype(zeros.dtype)

    def _stored(self, values: Array) -> Array:
        return np.ascontiguousarray(values, dtypes.OUTPUTS[self.dtype] if values.dtype.kind == "f" else None)


def cases(
    ops: Sequence[str] = SOFTMAXES,
    dtype_names: Sequence[str] = tuple(dtypes.OUTPUTS),
    features: Sequence[str] = FEATURES,
    seed: int = 0,
) -> Iterator[Case]:
    """The chosen cases, in the table's order."""
    choices = (
        ("op", ops, tuple(TEMPLATES)),
        ("dtype", dtype_names, tuple(dtypes.OUTPUTS)),
        ("feature", features, FEATURES),
    )
    for name, chosen, known in choices:
        for value in chosen:
            require_choice(name, value, known)
    pairs = itertools.product(dict.fromkeys(ops), dict.fromkeys(dtype_names))
    return (Case(one, op, dtype, seed) for op, dtype in pairs for one in TEMPLATES[op] if one.feature in features)


def _result(options: Options, inputs: Mapping[str, Array]) -> Array:
    problem, _ = bind(options, {name: InMemory(array) for name, array in inputs.items()})
    out = problem.allocate()
    reference.prepare(problem, None)({**inputs, "out": out})
    return out
