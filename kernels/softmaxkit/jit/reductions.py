"""How a row's entries are combined: within a block, and then block by block."""

import math
from collections.abc import Callable
from typing import NamedTuple

from softmaxkit.jit.builder import Value, maximum

State = list[Value]  # the running value, and for a compensated sum what rounding has taken from it


class Reduction(NamedTuple):
    identity: float
    combine: Callable[[Value, Value], Value]
    is_sum: bool = False
    compensated: bool = False  # within a block; between blocks every sum is

    @property
    def parts(self) -> int:
        return 1 + self.compensated

    def fold(self, terms: Value, lanes: int) -> Value:
        """Combine each run of `lanes` lanes with the others, as a tree."""
        groups = terms.lanes // lanes
        if groups == 1:
            return terms
        half = groups // 2 * lanes
        folded = self.fold(self.combine(terms.part(0, half), terms.part(half, half)), lanes)
        return self.combine(folded, terms.part(2 * half, lanes)) if groups % 2 else folded

    def add(self, state: State, terms: Value) -> State:
        """Take in a patch's terms. Each part of the state waits on one addition only."""
        term = self.fold(terms, state[0].lanes).cast(state[0].type.element)
        total = self.combine(term, state[0])
        return [total, state[1] + (term - (total - state[0]))] if self.compensated else [total]

    def value(self, state: State) -> Value:
        return state[0] + state[1] if self.compensated else state[0]

    def merge(self, total: Value, carry: Value, partial: Value) -> tuple[Value, Value]:
        """Take in a block's result. Kahan's sum stays accurate over any number of blocks."""
        if not self.is_sum:
            return self.combine(partial, total), carry
        term = partial + carry
        merged = total + term
        return merged, term - (merged - total)


def _any_bit(first: Value, second: Value) -> Value:
    return (first.bits() | second.bits()).view(first.type.element)


MAXIMUM = Reduction(-math.inf, maximum)
SUM = Reduction(0.0, Value.__add__, is_sum=True)
COMPENSATED_SUM = SUM._replace(compensated=True)
ANY_BIT = Reduction(0.0, _any_bit)
