"""Gathers the statistics of a comparison from its slabs. They don't depend on which thread comes first."""

import math
import threading
from collections import Counter
from collections.abc import Mapping

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError
from softmaxkit.jit import interpreter
from softmaxkit.sources import origin_of
from softmaxkit.verify.comparing import shares
from softmaxkit.verify.comparing.locations import Canvas, Marks
from softmaxkit.verify.comparing.slabs import Grid, Rows, Slab, Tile
from softmaxkit.verify.records import Bin, Errors, Percentiles, Spot

MOST_SPOTS = 5
MOST_SAMPLED = 1 << 16
BIN_EDGES = (0.5, 1.0, 2.0, 4.0, 16.0, 256.0, 65536.0, math.inf)
GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples fall in step with no row length
UNEXPECTED = ("nan", "infinity", "finite", "zero")
LARGEST = ("largest_error", "largest_ulps", "largest_relative")


class Tally:
    """`counted` is true for each row of a slab that takes part, or None if all do."""

    def __init__(self, grid: Grid, numbers: Mapping[str, float], with_maps: bool) -> None:
        self.grid, self.numbers, self.size = grid, numbers, math.prod(grid.shape)
        self.canvas = Canvas(grid) if with_maps else None
        self.marks = Marks(grid)
        self.counts: Counter[str] = Counter()
        self.largest: dict[str, float] = {}
        self.spots: list[Spot] = []
        self._samples: list[Array] = []
        self._lock = threading.Lock()

    def add_tile(self, slab: Slab, counted: Array | None, tile: Tile, terms: Rows) -> None:
        share, worst = terms["share"], terms["worst"]
        if counted is not None:
            np.copyto(share, 0.0, where=~counted.reshape(tile.shape[0], 1, tile.shape[2]))
            worst = np.where(counted, worst, 0.0)
        tile["share"] = share
        if "substitute" in terms:
            tile["expected"] = terms["substitute"]
        top = float(np.float32(min(worst.max(), np.finfo(np.float32).max)))
        self._find_spots(tile, worst, math.inf if top >= np.finfo(np.float32).max else top)
        if self.canvas:
            self.canvas.paint(slab, tile)
        if "shifted" in terms:  # entries are shown as they are stored, but their errors are those after the shift
            tile["expected"] = terms["shifted"]
        self._sample(tile, counted)
        if top > 1:
            self.marks.add_entries(tile, share > 1)
            self.count({name: rows.sum() for name, rows in slab.evaluate(shares.counts, None, tile).items()})

    def add_rows(self, slab: Slab, counted: Array | None, share: Array) -> None:
        """`share` is each row's, which may fail although none of its entries does."""
        failing = share > 1 if counted is None else (share > 1) & counted
        rows = slab.row_count if counted is None else np.count_nonzero(counted)
        self.count({"rows": rows, "failing_rows": np.count_nonzero(failing)})
        chosen = slice(None) if counted is None else counted
        self.count({name: slab.rows[name][chosen].sum() for name in ("both_nan", "finite", "telling")})
        if self.numbers["resolution"]:
            unresolved = (slab.rows["telling"] == 0) & (slab.rows["largest_error"] > 0)
            self.count({"unresolved_rows": np.count_nonzero(unresolved[chosen])})
        self.raise_to(counted, {"share": share} | {name: slab.rows[name] for name in LARGEST})
        if failing.any():
            self.marks.add_rows(slab, failing)

    def count(self, amounts: Mapping[str, float | np.number]) -> None:
        with self._lock:
            self.counts.update({name: int(amount) for name, amount in amounts.items()})

    def raise_to(self, counted: Array | None, values: Mapping[str, Array]) -> None:
        """Keep the largest of each, over the counted rows."""
        for name, rows in values.items():
            chosen = rows if counted is None else rows[counted]
            top = float(np.fmax.reduce(chosen, initial=-np.inf))
            with self._lock:
                self.largest[name] = max(top, self.largest.get(name, top))

    def errors(self) -> Errors:
        counts, largest, all_rows = self.counts, self.largest, math.prod(self.grid.row_shape)
        if not counts["rows"]:
            raise InputError(f"all {all_rows:,} rows are left out, so nothing was compared", operand="rows")
        sample = dict(zip(("expected", "observed", "share"), np.concatenate(self._samples, 1), strict=True))
        shape = (1, len(sample["share"]), 1)
        operands = {name: values.reshape(shape) for name, values in sample.items()}
        terms = interpreter.evaluate(shares.sampled, None, shape, operands, {}, self.numbers)
        ulps, relative = np.sort(terms["ulps"], None), np.sort(terms["relative"], None)
        below = [0, *np.searchsorted(ulps, BIN_EDGES, "right").tolist()]
        # Beside NaN, the zeros and fills that a mask leaves prove nothing. Nor do zeros that a short format printed.
        is_blank = not counts["telling"] and (
            counts["both_nan"] or (counts["unresolved_rows"] and self.numbers["printed"])
        )
        return Errors(
            worst_share=largest["share"],
            rows=counts["rows"],
            failing_rows=counts["failing_rows"],
            skipped_rows=all_rows - counts["rows"],
            entries=counts["rows"] * (self.size // all_rows),
            failing_entries=counts["failing"],
            finite_entries=0 if is_blank else counts["finite"],
            both_nan=counts["both_nan"],
            unresolved_rows=counts["unresolved_rows"],
            coarse_rows=counts["coarse_rows"],
            largest_error=max(largest["largest_error"], 0.0),
            worst=tuple(self.spots),
            ulps=percentiles(ulps, largest["largest_ulps"]),
            relative=percentiles(relative, largest["largest_relative"]),
            sampled=len(ulps),
            histogram=tuple(Bin(edge, below[at + 1] - below[at]) for at, edge in enumerate(BIN_EDGES)),
            unexpected={kind: counts[f"unexpected_{kind}"] for kind in UNEXPECTED},
            clusters=self.marks.clusters(),
        )

    def _find_spots(self, tile: Tile, worst: Array, top: float) -> None:
        known = self.spots
        if not top or (len(known) == MOST_SPOTS and (-top, origin_of(tile.region)) > _rank(known[-1])):
            return
        _, along, inner = tile.shape
        planes, columns = np.divmod(largest_places(worst, MOST_SPOTS), inner)
        lines, found = tile["share"][planes, :, columns], []
        for _ in range(MOST_SPOTS):
            line, position = divmod(int(lines.argmax()), along)
            if lines[line, position] > 0:
                place = (int(planes[line]) * along + position) * inner + int(columns[line])
                values = (float(tile[name].flat[place]) for name in ("expected", "observed", "share"))
                found.append(Spot(tile.index_of(place), *values))
                lines[line, position] = 0
        with self._lock:
            self.spots = sorted([*self.spots, *found], key=_rank)[:MOST_SPOTS]

    def _sample(self, tile: Tile, counted: Array | None) -> None:
        _, along, inner = tile.shape
        places = spread(math.prod(tile.shape), MOST_SAMPLED / self.size)
        if counted is not None:
            places = places[counted[places // (along * inner) * inner + places % inner]]
        with np.errstate(invalid="ignore"):
            sample = np.array([tile[name].take(places) for name in ("expected", "observed", "share")], np.float64)
        # Dropped entries that are right would make any masked result look exact.
        telling = (sample[2] > 0) | (np.isfinite(sample[0]) & (sample[0] != 0))
        self._samples.append(sample.compress(telling, 1))


def spread(count: int, fraction: float) -> Array:
    """About that fraction of the places below `count`, evenly."""
    if fraction >= 1:
        return np.arange(count)
    return (np.arange(math.ceil(count * fraction)) * GOLDEN % 1 * count).astype(np.int64)


def largest_places(values: Array, count: int) -> Array:
    """Where the largest values are, in rising order of place."""
    if len(values) <= count:
        return np.arange(len(values))
    least = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > least)
    return np.sort(np.concatenate([above, np.flatnonzero(values == least)[: count - len(above)]]))


def percentiles(rising: Array, largest: float) -> Percentiles:
    if not len(rising):
        return Percentiles(0.0, 0.0, 0.0, max(largest, 0.0))
    p50, p90, p99, top = (float(rising[math.ceil(part * len(rising)) - 1]) for part in (0.5, 0.9, 0.99, 1))
    return Percentiles(p50, p90, p99, max(top, largest))


def _rank(spot: Spot) -> tuple[float, tuple[int, ...]]:
    return -spot.share, spot.at
