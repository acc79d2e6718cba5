"""What a failed comparison hands to the diagnosis, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from softmaxkit.options import Options
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape, Source
from softmaxkit.verify.comparing.tally import Tally
from softmaxkit.verify.comparing.witnesses import Witnesses
from softmaxkit.verify.precision import Precision
from softmaxkit.verify.records import Cause, Pattern, Plot, Positions
from softmaxkit.verify.tolerance import Tolerance


class AsStored(NamedTuple):
    """The tensors as they were given, in a channel-blocked layout."""

    options: Options
    inputs: Mapping[str, Source]
    observed: Source


class Failure(NamedTuple):
    """A row is named by the index of its first entry. Rows that were left out are in no list and no count."""

    failing_rows: tuple[Shape, ...]  # the worst ones, worst first, then the first and a spread
    passing_rows: tuple[Shape, ...]  # a spread, in C order
    first_failing_row: Shape  # in C order
    last_passing_row: Shape | None
    row_count: int
    failing_row_count: int
    worst_entry: Shape | None
    where: tuple[Positions, ...]

    @classmethod
    def of(cls, tally: Tally, witnesses: Witnesses) -> Failure:
        assert witnesses.first_failing is not None
        return cls(
            witnesses.failing,
            witnesses.passing,
            witnesses.first_failing,
            witnesses.last_passing,
            tally.counts["rows"],
            tally.counts["failing_rows"],
            tally.spots[0].at if tally.spots else None,
            tally.marks.where(),
        )


@dataclass(frozen=True)
class Evidence:
    """Everything is on logical axes."""

    options: Options  # without a layout
    inputs: Mapping[str, Source]  # as `bind` takes them, the mask as bool
    problem: Problem
    observed: Source
    tolerance: Tolerance
    failure: Failure
    highest_logit: float
    blocked: AsStored | None = None
    coarse_grid: Precision | None = None  # that the result lies on, and the input doesn't
    narrow_input: Precision | None = None  # the 16-bit type whose values the input holds


class Diagnosis(NamedTuple):
    causes: list[Cause]  # best first
    pattern: Pattern | None
    plot: Plot | None = None
