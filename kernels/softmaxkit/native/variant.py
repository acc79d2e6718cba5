"""Everything that is fixed when a kernel is compiled, and the names of the numbers that are not."""

from typing import NamedTuple

from softmaxkit.jit.axes import Pattern
from softmaxkit.jit.formula import Formula
from softmaxkit.jit.target import LINE_BYTES

STEPS = 4  # vectors in a whole patch: independent work that hides each instruction's latency
MOST_ROWS = 1024  # in a unit
FIELD_BYTES = 8 * MOST_ROWS + 5 * LINE_BYTES  # one value per row; the padding keeps fields in different sets
STATE_BYTES = 32 * FIELD_BYTES
RECORD_BYTES = 64  # a row's totals between stages: four reductions, each with its carry


class Walker(NamedTuple):
    """Something that advances with the index: an array's address in bytes, or a ramp.

    `step` is its stride along a row and `lane` its stride from one row to the next, or None if the frame says.
    """

    name: str
    dtype: str  # empty for a ramp
    size: int
    swapped: bool
    step: int | None
    lane: int | None


class Variant(NamedTuple):
    formula: Formula
    walkers: tuple[Walker, ...]
    pattern: Pattern
    interleaved: int  # rows: how many lie side by side in memory
    last_steps: int  # short: the steps left over after whole patches
    unit_axes: int  # axes that count units; the one at `lane_axis` counts groups of rows
    lane_axis: int
    segment_axes: int  # reduced axes beyond the run
    blocked: bool
    stashed: tuple[str, ...]
    grouped: bool  # rows: the sums of a vector's worth of them are finished together
    pipelined: bool
    staged: bool
    prefetches: bool
    streams: bool  # the result bypasses the cache
    wide_ramps: bool

    @property
    def guesses(self) -> bool:
        """Whether the shift is guessed. Stages can't go back, so they find the maximum first."""
        return self.formula.takes_logits and not self.staged

    def constant_fields(self) -> list[str]:
        axes = [f"unit{axis}" for axis in range(self.unit_axes)]
        axes += [f"segment{axis}" for axis in range(self.segment_axes)]
        fields = ["claim", "rows", "capacity", "run", "block", "blocks_per_run", "blocks", *axes]
        fields += ["stash_row", "stash_block", "stash_layer", "stash_unit", "partials_block"]
        return fields + [
            f"{walker.name}.{axis}" for walker in self.walkers for axis in ("step", "lane", "ahead", *axes)
        ]
