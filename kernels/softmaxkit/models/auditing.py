"""Runs a model with a few sites tapped at a time, so that memory doesn't grow with its layers."""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from softmaxkit.dtypes import F16, F64, Array
from softmaxkit.errors import BackendError
from softmaxkit.models import engines, hazards, sites
from softmaxkit.models.calls import ATTENTION, Call, UnsupportedError
from softmaxkit.models.engines import Engine, Feeds, Ran
from softmaxkit.models.graph import IN_F32, Graph, Node, bodies, nested
from softmaxkit.models.sites import Site
from softmaxkit.streaming import Limits

FIRST_SITES = 8  # that are tapped before their size is known


class Unchecked(NamedTuple):
    site: str
    kind: str
    reason: str


class Audit:
    """`calls` fills in `unchecked`, `hazards`, `moved` and `precision` as it goes."""

    def __init__(self, graph: Graph, feeds: Feeds, engine: Engine, limits: Limits) -> None:
        self.graph, self.feeds, self.engine, self.limits = graph, feeds, engine, limits
        self.unchecked: list[Unchecked] = []
        self.outputs, self.precision = self._run([])
        self.moved = 0.0  # the most that tapping has changed a final output, beside that output's largest value
        self._take_branches()
        self.sites = list(sites.sites_of(graph))
        self.hazards = list(hazards.of_graph(graph, self.sites))
        for node in graph.nodes:
            self._leave_out(list(nested([node]))[1:], f"it lies in the body of a {node.op_type}")

    def calls(self) -> Iterator[tuple[Site, Call]]:
        """In the graph's order."""
        self._leave_out([site.node for site in self.sites if not site.read], "its operator isn't supported")
        pending, count = [site for site in self.sites if site.read], FIRST_SITES
        while pending:
            chosen, pending = pending[:count], pending[count:]
            size = yield from self._calls_at(chosen)
            count = max(1, self.limits.budget * len(chosen) // size)

    def _calls_at(self, chosen: list[Site]) -> Generator[tuple[Site, Call], None, int]:
        """Returns the bytes that their taps took."""
        try:
            tensors = self._tapped(chosen)
            found = [self._read(site, tensors) for site in chosen]
            if plain := [site.plain for site, call in zip(chosen, found, strict=True) if site.plain and not call]:
                tensors |= self._tapped(plain)
        except BackendError as error:  # the untapped model ran, so one of these is to blame
            if len(chosen) == 1:
                self._leave_out([chosen[0].node], f"it can't be tapped: {error}")
            for half in (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]) if len(chosen) > 1 else ():
                yield from self._calls_at(half)
            return self.limits.budget
        calls = [
            call or (site.plain and self._read(site.plain, tensors)) for site, call in zip(chosen, found, strict=True)
        ]
        for site, call in self._with_wide_logits(
            [(site, call) for site, call in zip(chosen, calls, strict=True) if call]
        ):
            self.hazards += hazards.of_axes(site, call)
            yield site, call
        return 1 + sum(getattr(one, "nbytes", 0) for name, one in tensors.items() if name not in self.outputs)

    def _with_wide_logits(self, calls: list[tuple[Site, Call]]) -> list[tuple[Site, Call]]:
        """Replace f16 logits by those that the softmax really got.

        ONNX Runtime's CPU engine keeps an f16 graph's intermediates in f32, and rounds only a copy that is exposed.
        A cast to f32 exposes the intermediate itself, unless the f16 copy is exposed in the same run.
        """
        ends = {
            place: {"x": site.node.input[0] + IN_F32, "observed": site.node.output[0]}
            for place, (site, call) in enumerate(calls)
            if site.node.op_type in sites.KINDS and site.node.input[0] in self.graph.producers
            if self.engine == "onnxruntime" and getattr(call.tensors.get("x"), "dtype", None) == F16
        }
        tensors = self._run([name for own in ends.values() for name in own.values()]).tensors if ends else {}
        return [
            (
                site,
                call._replace(tensors=call.tensors | {key: tensors[name] for key, name in ends.get(place, {}).items()}),
            )
            for place, (site, call) in enumerate(calls)
        ]

    def _run(self, taps: list[str]) -> Ran:
        return engines.run(self.engine, self.graph, self.feeds, taps, self.limits.threads)

    def _tapped(self, chosen: list[Site]) -> dict[str, Any]:
        names = (name for site in chosen for name in site.taps)
        tensors = self._run(
            [name for name in names if name not in self.feeds and not self.graph.is_constant(name)]
        ).tensors
        self.moved = max([self.moved, *(_change(output, tensors[name]) for name, output in self.outputs.items())])
        return tensors

    def _value(self, name: str, tensors: dict[str, Any]) -> Array:
        if name in tensors or name in self.feeds:
            return np.asarray(tensors[name] if name in tensors else self.feeds[name])
        return self.graph.constant(name)

    def _read(self, site: Site, tensors: dict[str, Any]) -> Call | None:
        assert site.read is not None
        try:
            call = site.read(lambda name: self._value(name, tensors))
        except UnsupportedError as error:
            self.unchecked += [] if site.plain else [Unchecked(site.name, site.kind, str(error))]
            return None
        if self.precision:
            return call._replace(compute=self.precision, options={**call.options, "out_dtype": self.precision})
        # An f16 graph may round every step of a block, or none: not even q, k and v as they were tapped.
        return call._replace(compute="f16") if call.kind == ATTENTION and call.tensors["q"].dtype == F16 else call

    def _take_branches(self) -> None:
        def has_sites(node: Node) -> bool:
            return node.op_type == "If" and any(map(sites.holds_softmax, nested([node])))

        while choice := next(filter(has_sites, self.graph.nodes), None):
            (name,) = choice.input
            is_known = name in self.feeds or self.graph.is_constant(name)
            holds = bool(self._value(name, {} if is_known else self._run([name]).tensors).item())
            taken, other = ("then_branch", "else_branch")[:: 1 if holds else -1]
            self._leave_out(
                list(nested(bodies(choice)[other].node)), f"its branch isn't taken, since {name} is {holds}"
            )
            self.graph.take_branch(choice, taken)

    def _leave_out(self, nodes: list[Node], reason: str) -> None:
        self.unchecked += [
            Unchecked(sites.name_of(one), sites.kind_of(one), reason) for one in filter(sites.holds_softmax, nodes)
        ]


def _change(before: Any, after: Any) -> float:
    if not isinstance(before, np.ndarray) or before.dtype.kind not in "fiub" or before.shape != np.shape(after):
        return 0.0
    if np.array_equal(before, after, equal_nan=before.dtype.kind == "f"):
        return 0.0
    with np.errstate(all="ignore"):
        wide = before.astype(F64)
        gaps = np.where((before == after) | (np.isnan(wide) & np.isnan(after)), 0.0, np.abs(after - wide))
        return float(np.nan_to_num(gaps, nan=np.inf).max() / np.abs(wide).max(initial=1e-300, where=np.isfinite(wide)))
