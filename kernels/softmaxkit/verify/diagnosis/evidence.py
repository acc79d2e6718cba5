"""What a failed check hands to the diagnosis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from softmaxkit.options import Options
from softmaxkit.problem import Problem
from softmaxkit.sources import Shape, Source
from softmaxkit.verify.tolerance import Tolerance


class AsStored(NamedTuple):
    """The tensors as they were given, in a channel-blocked layout."""

    options: Options
    inputs: Mapping[str, Source]
    observed: Source


@dataclass(frozen=True)
class Evidence:
    """Everything is on logical axes. A row is named by the index of its first entry: 0 on the reduced axes.

    Rows that the check left out are in no list and no count.
    """

    options: Options  # without a layout
    inputs: Mapping[str, Source]  # as `bind` takes them, the mask as bool
    problem: Problem
    observed: Source
    tolerance: Tolerance
    failing_rows: tuple[Shape, ...]  # the worst ones, worst first, then the first and a spread
    passing_rows: tuple[Shape, ...]  # a spread, in C order
    row_count: int
    failing_row_count: int
    first_failing_row: Shape  # in C order
    last_passing_row: Shape | None
    blocked: AsStored | None = None
