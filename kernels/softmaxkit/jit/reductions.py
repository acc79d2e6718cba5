"""How a row's entries are combined: within a block, and then block by block."""

import math
from collections.abc import Callable
from typing import NamedTuple

from softmaxkit.jit.builder import Value, maximum, minimum

Named = dict[str, Value]


class Reduction(NamedTuple):
    identity: float
    combine: Callable[[Value, Value], Value]
    is_sum: bool = False
    compensated: bool = False  # within a block; between blocks every sum is
    losers_to: str | None = None  # of a maximum: the sum that takes in every other value


def carry_of(name: str) -> str:
    """The name of what rounding has taken from a sum."""
    return f"{name} carry"


class Reductions(dict[str, Reduction]):
    """Those of one pass, by name. They advance together, since one may feed another."""

    def start(self) -> dict[str, float]:
        """A block's running state before its first entry."""
        carries = {carry_of(name): 0.0 for name, reduction in self.items() if reduction.compensated}
        return {name: reduction.identity for name, reduction in self.items()} | carries

    def add(self, state: Named, terms: Named) -> Named:
        """Take in a patch's terms. Each part of the state waits on one operation only."""
        terms, after = self._with_losers(self.fold(terms, next(iter(state.values())).lanes), state), {}
        for name, reduction in self.items():
            after[name] = reduction.combine(terms[name], state[name])
            if reduction.compensated:
                after[carry_of(name)] = state[carry_of(name)] + (terms[name] - (after[name] - state[name]))
        return after

    def results(self, state: Named) -> Named:
        return {name: state[name] + state[carry_of(name)] if self[name].compensated else state[name] for name in self}

    def combine(self, first: Named, second: Named) -> Named:
        first = self._with_losers(first, second)
        return {name: reduction.combine(first[name], second[name]) for name, reduction in self.items()}

    def fold(self, terms: Named, lanes: int) -> Named:
        """Combine each run of `lanes` lanes with the others, as a tree."""

        def part(start: int, count: int) -> Named:
            return {name: value.part(start, count) for name, value in terms.items()}

        groups = next(iter(terms.values())).lanes // lanes
        if groups == 1:
            return terms
        half = groups // 2 * lanes
        folded = self.fold(self.combine(part(0, half), part(half, half)), lanes)
        return self.combine(folded, part(2 * half, lanes)) if groups % 2 else folded

    def fold_each(self, vectors: list[Named]) -> Named:
        """`fold` of as many vectors as each has lanes, to one lane each, in a fraction of the steps."""
        lanes = width = len(vectors)
        while (width := width // 2) > 0:
            halves = [[lane for lane in range(2 * lanes) if lane // width % 2 == side] for side in (0, 1)]
            vectors = [
                self.combine(*({name: first[name].shuffle(half, second[name]) for name in self} for half in halves))
                for first, second in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    def merged_start(self) -> dict[str, float]:
        """A row's totals before its first block."""
        return self.start() | {carry_of(name): 0.0 for name, reduction in self.items() if reduction.is_sum}

    def merge(self, totals: Named, partials: Named) -> Named:
        """Take in a block's results. Kahan's sum stays accurate over any number of blocks."""
        partials, after = self._with_losers(partials, totals), {}
        for name, reduction in self.items():
            term = partials[name] + totals[carry_of(name)] if reduction.is_sum else partials[name]
            after[name] = reduction.combine(term, totals[name])
            if reduction.is_sum:
                after[carry_of(name)] = term - (after[name] - totals[name])
        return after

    def _with_losers(self, first: Named, second: Named) -> Named:
        """`first`, with the value that each such maximum is about to drop added to its sum."""
        feeding = {one.losers_to: name for name, one in self.items() if one.losers_to}
        return first | {total: first[total] + minimum(second[name], first[name]) for total, name in feeding.items()}


def _any_bit(first: Value, second: Value) -> Value:
    return (first.bits() | second.bits()).view(first.type.element)


MAXIMUM = Reduction(-math.inf, maximum)
SUM = Reduction(0.0, Value.__add__, is_sum=True)
COMPENSATED_SUM = SUM._replace(compensated=True)
ANY_BIT = Reduction(0.0, _any_bit)
