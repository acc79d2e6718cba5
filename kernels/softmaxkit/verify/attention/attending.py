"""The right attention for some queries, in f64: a block of keys at a time, so that memory doesn't grow with them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import F32, F64, Array, DType
from softmaxkit.jit.expressions import Expression, Numbers, Term
from softmaxkit.operands import DROPPING
from softmaxkit.sources import Region, Shape, read_under, shape_of
from softmaxkit.verify.attention.allowance import LEAST_TERM, Sums, Values
from softmaxkit.verify.attention.heads import Heads, pieces, rows_of
from softmaxkit.verify.bound import allowance, roundings
from softmaxkit.verify.bound.allowance import HUGE, At
from softmaxkit.verify.bound.judging import Judge
from softmaxkit.verify.bound.roundings import Factors
from softmaxkit.verify.comparing import slabs
from softmaxkit.verify.precision import Precision, precision_of

TILE_ENTRIES = 1 << 17  # scores at once: they stay near the core
KEYS, MOST_KEYS = 512, 4096  # in a block; more if there are few queries
UNIT_ROWS = 1024  # that share the work of preparing a block
PRODUCT = "the product"  # a rounding: of the scores, and of nothing after them
F32_EPS = precision_of(F32).eps


class Held(NamedTuple):
    """How scores are kept in a narrow type."""

    precision: Precision
    rounding: str


def unit_of(heads: Heads) -> Shape:
    """The batches, heads and queries to take together. Heads are one, or whole groups."""
    batches, count, queries, keys = heads.shape
    if queries * heads.group > UNIT_ROWS:
        return 1, 1, min(queries, UNIT_ROWS)
    widest = max(heads.q.shape[3], heads.v.shape[3], queries * heads.group)
    groups = max(1, min(2 * TILE_ENTRIES // (min(keys, KEYS) * widest), 4 * UNIT_ROWS // (queries * heads.group)))
    return min(batches, max(1, groups * heads.group // count)), min(count, groups * heads.group), queries


class Attending:
    """Of one region, as `unit_of` cuts them. Arrays are [batches, key heads, their query heads, queries, ...]."""

    def __init__(self, heads: Heads, judge: Judge, region: Region, held: Held | None, compiled: bool) -> None:
        self.heads, self.judge, self.region, self.held, self.compiled = heads, judge, region[:3], held, compiled
        self.key_heads, (batches, count, queries) = heads.key_heads(region[1]), shape_of(self.region)
        groups, width = self.key_heads.stop - self.key_heads.start, heads.v.shape[3]
        self.leading = (batches, groups, count // groups)
        self.q = rows_of(heads.q, *self.region).reshape(*self.leading, queries, -1)
        self.query_lengths = _lengths(self.q)
        self.numbers = judge.numbers | (_rounding_numbers(judge, held) if held else {})
        self.peak = np.full((*self.leading, queries, 1), -np.inf)
        widths = {"total": 1, "output": width, "sizes": width + 1, "squares": 2 * width + 1}
        widths |= {"doubts": width + 1, "doubt": 1} if held else {}
        self.running = {name: np.zeros((*self.leading, queries, columns)) for name, columns in widths.items()}
        self.totals = np.zeros((batches, groups, 1, 1, 2 * width + 2))
        self._memory: dict[str, Array] = {}

    def sums(self) -> tuple[Sums, Array]:
        """On the region's own axes, and each row's peak: -inf if it is empty, +inf if it holds NaN."""
        stacked = math.prod(self.leading)
        keys = min(MOST_KEYS, max(KEYS, TILE_ENTRIES // (stacked * max(self.q.shape[3:]))))
        queries = pieces(self.region[2], max(1, TILE_ENTRIES // (stacked * min(keys, self.heads.shape[3]))))
        with np.errstate(all="ignore"):
            for block in pieces(slice(0, self.heads.shape[3]), keys):
                tiles = [(*self.region[:2], part, block) for part in queries]
                if live := [(tile, kept) for tile in tiles if (kept := self._kept(tile)) is not False]:
                    self._add_block(block, live)
            return self._finished()

    def _room(self, name: str, shape: Shape, dtype: DType) -> Array:
        """The same memory for every tile: fresh pages would cost as much as the arithmetic."""
        if name not in self._memory or self._memory[name].size < math.prod(shape):
            self._memory[name] = np.empty(math.prod(shape), dtype)
        return self._memory[name][: math.prod(shape)].reshape(shape)

    def _kept(self, tile: Region) -> Array | bool:
        """True or False, if that holds for the whole tile."""
        problem, whole = self.judge.problem, not self.judge.sources.keys() & DROPPING
        for ramp in (ramp for name, ramp in problem.ramps.items() if name != "lengths"):
            ends = [
                sorted((step * part.start, step * (part.stop - 1))) for step, part in zip(ramp.steps, tile, strict=True)
            ]
            lowest, highest = (ramp.start + sum(end) for end in zip(*ends, strict=True))
            if lowest >= 0:
                return False
            whole = whole and highest < 0
        if whole or (kept := self.judge.kept(self.judge.sources, tile)).all():
            return True
        return self._laid(kept, tile) if kept.any() else False

    def _laid(self, values: Array, tile: Region) -> Array:
        return np.ascontiguousarray(np.broadcast_to(values, shape_of(tile))).reshape(*self.leading, *shape_of(tile)[2:])

    def _add_block(self, block: slice, live: Sequence[tuple[Region, Array | bool]]) -> None:
        k, v = (rows_of(source, self.region[0], self.key_heads, block)[:, :, None] for source in self.heads[1:])
        partly = [np.asarray(kept.any((2, 3)))[:, :, None, :, None] for _, kept in live if isinstance(kept, np.ndarray)]
        values = Values.of(v, _lengths(k), np.logical_or.reduce(partly) if len(partly) == len(live) else True)
        self.totals += values.totals
        for tile, kept in live:
            start = self.region[2].start
            rows = (..., slice(tile[2].start - start, tile[2].stop - start), slice(None))
            scores = self._room("x", (*self.leading, *shape_of(tile)[2:]), F64)
            operands = {"x": np.matmul(self.q[rows], k.swapaxes(3, 4), out=scores)} | (
                {"kept": kept} if isinstance(kept, np.ndarray) else {}
            )
            if "bias" in self.judge.sources:
                bias = read_under(self.judge.sources["bias"], tile)
                operands["bias"] = self._laid(bias if bias.dtype.isnative else bias.astype(F64), tile)
            self._add_tile(rows, operands, values)

    def _add_tile(self, rows: tuple[object, ...], operands: dict[str, Array], values: Values) -> None:
        peak, running = self.peak[rows], {name: sums[rows] for name, sums in self.running.items()}  # type: ignore[index]
        risen = np.maximum(peak, self._sweep(find_peak, operands, {})["peak"])
        known = {"peak": risen}
        if self.held:
            longest = values.sizes[..., -1:].max(-2, keepdims=True)
            known["slack"] = 2 * F32_EPS * self.query_lengths[rows] * longest  # type: ignore[index]
        terms = self._sweep(weigh, operands, known)
        added = {"total": terms["total"], "output": terms["term"] @ values.plain}
        added |= {"sizes": terms["narrow"] @ values.sizes, "squares": terms["square"] @ values.squares}
        if self.held:
            added |= {"doubts": terms["doubts"] @ values.sizes, "doubt": terms["doubt"]}
        if values.spoilt is not None:
            kept = operands.get("kept", True) & (operands.get("bias", 0.0) > np.float32(-np.inf))
            reached = np.broadcast_to(kept, operands["x"].shape).astype(F32) @ values.spoilt.astype(F32)
            added["output"][reached > 0] = np.nan
        factor = np.where(risen > peak, np.exp(peak - risen), 1.0)
        for name, sums in running.items():
            sums *= factor * factor if name == "squares" else factor
            sums += added[name]
        peak[...] = risen

    def _sweep(self, expression: Expression, operands: Mapping[str, Array], rows: Mapping[str, Array]) -> slabs.Rows:
        *leading, keys = operands["x"].shape
        shape, compiled = (math.prod(leading), keys, 1), self.compiled and keys >= slabs.SHORTEST_RUN
        form = self.judge.form._replace(drops="kept" in operands, rounds_logits=True)
        form = form._replace(rounding=self.held and self.held.rounding)
        flat = {name: values.reshape(shape) for name, values in operands.items()}
        known = {name: values.ravel() for name, values in rows.items()}
        terms = slabs.evaluate(expression, form, shape, flat, known, self.numbers, compiled, room=self._room)
        return {name: values.reshape(*leading, -1) for name, values in terms.items()}

    def _finished(self) -> tuple[Sums, Array]:
        shape, sources = shape_of(self.region), self.judge.sources
        running = {name: sums.reshape(*shape, -1) for name, sums in self.running.items()}
        peak = self.peak.reshape(*shape, 1)
        lse = np.where(peak == np.inf, np.nan, peak + np.log(running["total"]))
        if "sinks" in sources:
            lse = np.logaddexp(lse, read_under(sources["sinks"], (*self.region, slice(0, 1))).astype(F64))
        share = np.exp(peak - lse) if "sinks" in sources else 1 / running["total"]
        share = np.where(np.isnan(lse), np.nan, np.where(peak == -np.inf, 0.0, share))
        output, sizes = running["output"] * share, running["sizes"] * share
        doubt = (running["doubts"][..., :-1] + running["doubt"] * np.abs(output)) * share if self.held else 0.0
        totals = np.broadcast_to(self.totals, (*self.leading, 1, self.totals.shape[-1])).reshape(*shape[:2], 1, -1)
        lengths = self.query_lengths.reshape(*shape, 1)
        return Sums(output, sizes, running["squares"] * share**2, totals, lse, lengths, doubt), peak


def _lengths(vectors: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.sqrt(np.einsum("...d,...d->...", vectors, vectors))[..., None])


def find_peak(at: At) -> dict[str, Term]:
    return {"peak": Term("most", at.smaller(_logit(at), math.inf))}


def weigh(at: At) -> dict[str, Term]:
    """Each key's exponential, and the f32 copies that the allowance is summed with."""
    term = at.exp(-at.smaller(at.row("peak") - _logit(at), HUGE))
    narrow = at.where(term > LEAST_TERM, term, 0.0)
    terms = {"term": Term("wide", term), "total": Term("sum", term)}
    terms |= {"narrow": Term("each", narrow), "square": Term("each", narrow * narrow)}
    if at.form.rounding:
        # A score near the middle between two narrow numbers rounds either way, as its products happen to be summed.
        jump = abs(_logit(at, at.row("slack")) - _logit(at, -at.row("slack")))
        doubt = narrow * (at.exp(at.smaller(jump, 8.0)) - 1.0)
        terms |= {"doubts": Term("each", doubt), "doubt": Term("sum", doubt)}
    return terms


def _logit(at: At, nudge: Numbers = 0.0) -> Numbers:
    if not at.form.rounding:
        return allowance.logit(at)

    def rounded(value: Numbers) -> Numbers:
        """Adding a large number drops the bits that f32, and then the narrow type, has no room for."""
        for name in ("wide", "narrow"):
            large = at.larger(at.binade(value), at.number(f"least {name}")) * at.number(f"{name} shift")
            value = at.where(abs(value) < HUGE / 1e20, (value + large) - large, value)
        return value

    def unchanged(value: Numbers) -> Numbers:
        return value

    times, over, cap, temperature = map(at.number, Factors._fields)
    factors = Factors(times, over, cap if at.form.capped else None, temperature)
    score, bias = at.entry("x") + nudge, at.entry("bias") if at.form.biased else None
    held = unchanged if at.form.rounding in (PRODUCT, "once") else rounded
    z = roundings.stepwise(score if at.form.rounding == "once" else rounded(score), bias, factors, held, at.tanh)
    z = z if at.form.rounding == PRODUCT else rounded(z)
    return at.where(at.flag("kept"), z, -math.inf) if at.form.drops else z


def _rounding_numbers(judge: Judge, held: Held) -> dict[str, float]:
    assert held.precision.dtype is not None
    factors = Factors.of(judge.problem.options, held.precision.dtype, held.rounding)
    numbers = {name: float(1.0 if value is None else value) for name, value in factors._asdict().items()}
    for name, precision in (("wide", precision_of(F32)), ("narrow", held.precision)):
        numbers |= {f"least {name}": precision.smallest_normal, f"{name} shift": 1.5 * precision.eps * 2.0**52}
    return numbers
