"""What `check` and `diff` return. docs/verifying.md describes each field."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from softmaxkit.dtypes import Array
from softmaxkit.sources import Shape


class MismatchError(AssertionError):
    """A failed verdict, raised on request."""


class Cause(NamedTuple):
    id: str
    summary: str
    fix: str
    parameters: dict[str, Any]  # what was fitted, as plain JSON data
    accept_with: dict[str, Any]  # keyword arguments of `check` that make it pass; empty if there are none
    also: bool = False  # it holds together with the first cause, and is no alternative to it
    partial: bool = False  # it holds in the rows that fail, and not in all


class Positions(NamedTuple):
    """Those on one axis at which something fails."""

    axis: int
    name: str  # such as "heads", or "axis 2"
    length: int
    failing: int  # how many
    ranges: tuple[tuple[int, int], ...]  # first and last, both included
    period: int | None  # the ranges lie in the first period, and repeat to the end of the axis


PatternKind = Literal[
    "non-finite", "support", "misplaced", "row-factor", "block-factor", "by-logit", "by-position", "scattered"
]


class Pattern(NamedTuple):
    """What a failure looks like, whether or not its cause is known."""

    kind: PatternKind
    summary: str
    look_at: str  # the stage that such a pattern points to
    where: tuple[Positions, ...]


class Plot(NamedTuple):
    """Such as the errors of some failing rows, against what shows their pattern."""

    title: str
    across: str
    up: str
    x: Array
    y: Array  # not finite where one side is 0, infinite or NaN and the other isn't
    fails: Array
    limit: float | None = None  # of y


class Spot(NamedTuple):
    at: Shape
    expected: float
    observed: float
    share: float  # of the allowance


class Percentiles(NamedTuple):
    p50: float
    p90: float
    p99: float
    max: float


class Bin(NamedTuple):
    up_to_ulps: float
    entries: int


class Cluster(NamedTuple):
    """Where the failures lie along one axis."""

    axis: int
    length: int
    first: int
    last: int
    fraction: float  # of the axis's positions that hold a failure


class Maps(NamedTuple):
    """Rows by entries, shrunk so that each cell holds the largest value under it."""

    expected: Array
    observed: Array
    share: Array
    extent: tuple[int, int]  # the rows and entries under them
    heads: Array | None  # of [B,H,Q,K]: the shares of each head's queries by keys, over the whole batch


class Errors(NamedTuple):
    worst_share: float  # above 1 fails
    rows: int
    failing_rows: int
    skipped_rows: int
    entries: int
    failing_entries: int
    finite_entries: int  # without any, nothing was compared
    both_nan: int  # entries that are NaN on both sides
    unresolved_rows: int  # Their right values all lie below one printed digit or quantised step, so zeros would pass.
    coarse_rows: int  # Their logits are so large that rounding them may give almost any distribution.
    largest_error: float
    worst: tuple[Spot, ...]
    ulps: Percentiles
    relative: Percentiles
    sampled: int  # entries behind the percentiles and the histogram; the maxima are of all
    histogram: tuple[Bin, ...]
    unexpected: dict[str, int]  # failing entries that are nan, infinity, finite or zero
    clusters: tuple[Cluster, ...]


class RowSums(NamedTuple):
    least: float | None  # of rows that are neither empty nor NaN
    most: float | None
    failing_rows: int
    dropped_mass: float | None  # the most that a row puts on dropped entries


class EmptyRows(NamedTuple):
    rows: int
    uniform: int  # those that were accepted as uniform


class Flip(NamedTuple):
    """A row whose top choice differs."""

    row: Shape  # without the axes along it
    a: int
    b: int
    kl: float


class Distributions(NamedTuple):
    """Over rows."""

    kl: Percentiles
    total_variation: Percentiles
    top_1: float
    top_k: float
    k: int
    mean_kl: float
    flipped_rows: int
    flips: tuple[Flip, ...]  # those with the largest KL
    tied_rows: int  # that agree on the top choice only by counting a tie
    shifted_rows: int  # of logits, that are nearer after a shift
    largest_shift: float
    perplexities: tuple[float, float] | None  # of a and b


@dataclass(frozen=True)
class Comparison:
    passed: bool
    summary: str
    _: KW_ONLY
    pattern: Pattern | None = None  # of every failure
    notes: tuple[str, ...] = ()  # what was found out and allowed for
    plots: tuple[Plot, ...] = field(default=(), repr=False, compare=False)
    maps: Maps | None = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join([f"{'PASS' if self.passed else 'FAIL'}: {self.summary}", *self._lines()])

    def raise_if_failed(self, name: str | None = None) -> None:
        """`name` says which case it was."""
        if not self.passed:
            raise MismatchError(f"{name}: {self}" if name else str(self))

    def _lines(self) -> list[str]:
        notes = [f"note: {note}" for note in self.notes]
        if not self.pattern:
            return notes
        where = [f"where: {spelt(self.pattern.where)}"] * bool(self.pattern.where)
        return [f"pattern: {self.pattern.kind}: {self.pattern.summary}", *where, *notes]


@dataclass(frozen=True)
class Verdict(Comparison):
    causes: list[Cause]  # best first
    errors: Errors
    row_sums: RowSums | None  # forward only
    empty_rows: EmptyRows
    nan_rows: int  # whose kept inputs hold NaN or +inf
    unexercised: tuple[str, ...]  # faults that this input could not have shown
    compute: str
    precision: str  # that the result was judged at
    case: str = field(repr=False)  # what was checked, in a phrase
    failing_rows: tuple[Shape, ...] = field(repr=False)  # the first entry of some, worst first
    lse: Errors | None = None  # of attention's log-sum-exp

    def raise_if_failed(self, name: str | None = None) -> None:
        super().raise_if_failed(name or self.case)

    def _lines(self) -> list[str]:
        causes = [line for cause in self.causes for line in (f"{cause.id}: {cause.summary}", f"fix: {cause.fix}")]
        hint = [f"look at: {self.pattern.look_at}"] if self.pattern and not self.causes else []
        return [*causes, *super()._lines(), *hint, *_worst_lines(self.errors)]


@dataclass(frozen=True)
class Difference(Comparison):
    errors: Errors | None = None  # None if the shapes differ
    rule: str | None = None
    precision: str | None = None  # the coarser side's
    magnitude: float | None = None
    slope: float | None = None  # of b on a, over the entries that pass
    distributions: Distributions | None = None
    transpose: Shape | None = None  # the order of b's axes that gives it a's shape
    accept_with: dict[str, float] = field(default_factory=dict)  # a limit on KL that would suit
    # Of two dicts:
    tensors: dict[str, Difference] = field(default_factory=dict, repr=False)
    first_divergence: str | None = None
    only_in_a: tuple[str, ...] = ()
    only_in_b: tuple[str, ...] = ()

    def _lines(self) -> list[str]:
        lines = [] if self.tensors else [*super()._lines(), *(_worst_lines(self.errors) if self.errors else [])]
        if self.first_divergence is not None:
            lines.append(f"{self.first_divergence}: {self.tensors[self.first_divergence]}")
        sides = {"a": self.only_in_a, "b": self.only_in_b}
        return lines + [f"only in {side}: {', '.join(names[:10])}" for side, names in sides.items() if names]


def _worst_lines(errors: Errors) -> list[str]:
    failing = (spot for spot in errors.worst if spot.share > 1)
    return [f"at {list(spot.at)}: expected {spot.expected:.9g}, observed {spot.observed:.9g}" for spot in failing]


def spelt(where: Sequence[Positions], most_ranges: int = 8) -> str:
    """Such as "heads 1-3, 5-7 (0, 4, 8 pass); keys 28-31 of every 32"."""
    partial = [one for one in where if one.failing < one.length]
    return "; ".join(_spelt(one, most_ranges) for one in partial) or "everywhere"


def _spelt(positions: Positions, most: int) -> str:
    _, name, length, failing, ranges, period = positions
    text = f"{name} {_listed(ranges[:most])}"
    if len(ranges) > most:
        return f"{text}, ... ({failing:,} of {length:,})"
    if period:
        return f"{text} of every {period}"
    edges = [-1, *(end for both in ranges for end in both), length]
    gaps = [(last + 1, first - 1) for last, first in zip(edges[::2], edges[1::2], strict=True) if first - last > 1]
    return f"{text} ({_listed(gaps)} pass)" if len(ranges) > 1 and 2 * failing > length else f"{text} (of {length:,})"


def _listed(ranges: Sequence[tuple[int, int]]) -> str:
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
