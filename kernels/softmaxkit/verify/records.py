"""What `check` and `diff` return. docs/verifying.md describes each field."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


class Errors(NamedTuple):
    worst_share: float  # above 1 fails
    rows: int
    failing_rows: int
    skipped_rows: int
    entries: int
    failing_entries: int
    finite_entries: int  # without any, nothing was compared
    both_nan: int  # entries that are NaN on both sides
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


class Distributions(NamedTuple):
    """Over rows."""

    kl: Percentiles
    total_variation: Percentiles
    top_1: float
    top_k: float
    k: int


@dataclass(frozen=True)
class Comparison:
    passed: bool
    summary: str

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return f"{'PASS' if self.passed else 'FAIL'}: {self.summary}"

    def raise_if_failed(self) -> None:
        if not self.passed:
            raise MismatchError(str(self))


@dataclass(frozen=True)
class Verdict(Comparison):
    causes: list[Cause]  # best first
    errors: Errors
    row_sums: RowSums | None  # forward only
    empty_rows: EmptyRows
    nan_rows: int  # whose kept inputs hold NaN or +inf
    unexercised: tuple[str, ...]  # faults that this input could not have shown
    compute: str
    failing_rows: tuple[Shape, ...] = field(repr=False)  # the first entry of some, worst first
    maps: Maps | None = field(repr=False)

    def __str__(self) -> str:
        causes = [f"{cause.id}: {cause.summary}" for cause in self.causes]
        return "\n".join([super().__str__(), *causes, *_worst_lines(self.errors)])


@dataclass(frozen=True)
class Difference(Comparison):
    errors: Errors | None = None  # None if the shapes differ
    rule: str | None = None
    magnitude: float | None = None
    slope: float | None = None  # of b on a, over the entries that pass
    distributions: Distributions | None = None
    transpose: Shape | None = None  # the order of b's axes that gives it a's shape
    maps: Maps | None = field(default=None, repr=False)
    # Of two dicts:
    tensors: dict[str, "Difference"] = field(default_factory=dict, repr=False)
    first_divergence: str | None = None
    only_in_a: tuple[str, ...] = ()
    only_in_b: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [super().__str__(), *(_worst_lines(self.errors) if self.errors else [])]
        if self.first_divergence is not None:
            lines.append(f"{self.first_divergence}: {self.tensors[self.first_divergence]}")
        sides = {"a": self.only_in_a, "b": self.only_in_b}
        return "\n".join(lines + [f"only in {side}: {', '.join(names[:10])}" for side, names in sides.items() if names])


def _worst_lines(errors: Errors) -> list[str]:
    failing = (spot for spot in errors.worst if spot.share > 1)
    return [f"at {list(spot.at)}: expected {spot.expected:.9g}, observed {spot.observed:.9g}" for spot in failing]
