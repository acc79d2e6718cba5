"""Puts slabs of rows through the allowance. `judge` does the same for a small sample in memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from softmaxkit import dtypes, reference
from softmaxkit.backends import reference as reference_backend
from softmaxkit.binding import bind
from softmaxkit.dtypes import F32, F64, Array, DType
from softmaxkit.jit.expressions import Term
from softmaxkit.operands import DROPPING
from softmaxkit.options import Options
from softmaxkit.problem import Strided
from softmaxkit.sources import InMemory, Region, Source, everything, origin_of, read_under, shape_of
from softmaxkit.verify.bound import allowance
from softmaxkit.verify.bound.allowance import At, BoundForm
from softmaxkit.verify.comparing import shares
from softmaxkit.verify.comparing.slabs import Grid, Readers, Rows, Slab, Tile
from softmaxkit.verify.precision import precision_of
from softmaxkit.verify.tolerance import Tolerance

LEAST_MASS = 1e-20  # a row of entries that are each within f32's floor of 0 sums to less


class Ruling(NamedTuple):
    """For each row of a slab."""

    form: BoundForm
    share: Array  # the worst of its entries' and its sum's
    mass_share: Array | None


class Judge:
    """The bound for one problem. `problem` gives the expected values, in f64."""

    def __init__(self, options: Options, inputs: Mapping[str, Source], observed: DType, tolerance: Tolerance) -> None:
        stated = observed if options.out_dtype is None else dtypes.output_dtype(options.out_dtype)
        fill = options.empty_rows if tolerance.empty_rows in (None, "ignore") else tolerance.empty_rows
        self.problem, self.sources = bind(replace(options, out_dtype=F64, empty_rows=fill), inputs)
        self.tolerance, self.out = tolerance, precision_of(stated).coarser(precision_of(observed))
        self.out = self.out.coarser(tolerance.found or self.out)
        x = precision_of(inputs["x"].dtype)
        usual = F64 if max(x.eps, self.out.eps, self.out.floor) < precision_of(F32).eps else F32
        self.compute_dtype = dtypes.OUTPUTS[tolerance.compute] if tolerance.compute else usual
        self.has_mass = not (self.problem.backward or self.problem.per_row)
        self.bounds_mass = self.has_mass and tolerance.is_derived and not self.out.coding
        self.takes_uniform = tolerance.empty_rows is None and fill == "zero" and not options.operation.per_row
        self.form = self._form(narrows=x.eps < precision_of(self.compute_dtype).eps or bool(tolerance.printed))
        self.numbers = self._numbers(usual)
        # f32 can measure f32's errors, unless the floor lies below its range.
        narrow_inputs = all(source.dtype.itemsize <= 4 or name in DROPPING for name, source in inputs.items())
        self.screens = narrow_inputs and usual == F32 and self.numbers["atol"] >= precision_of(F32).floor

    def readers(self, expected: Callable[[Region], Array], observed: Source, sources: Mapping[str, Source]) -> Readers:
        readers = {name: partial(read_under, source) for name, source in sources.items()}
        return readers | {"expected": expected, "observed": observed.read, "kept": partial(self.kept, sources)}

    def results_of(self, slab: Slab) -> Slab:
        """The slab that holds a surveyed slab's results: itself, or one with a single entry in each row."""
        return slab.collapsed() if self.problem.per_row else slab

    def rule[Outcome](
        self, slab: Slab, form: BoundForm, look: Callable[[Tile, Rows], Outcome]
    ) -> tuple[Ruling, list[Outcome]]:
        """Sweep a slab that has been surveyed. `look` sees each tile with its entries' shares."""
        seen = slab.visit(measure, form, look, shares.clearly_pass if self.screens and not form.takes_uniform else None)
        rows = slab.rows
        if not self.bounds_mass:
            return Ruling(form, rows["worst"], None), seen
        with np.errstate(all="ignore"):
            allowed = rows["right_mass"] * self.numbers["eps_mass"] + rows["mass_slack"] + LEAST_MASS
            if form.has_sinks:
                # The entries' errors cancel in the sum, except against the sink's share.
                allowed += rows["mass_drift"] * np.fmax(1 - rows["right_mass"], 0.0)
            # A row with NaN has no sum to speak of, and its entries have been judged.
            mass_share = np.fmax(np.abs(rows["excess"]) / allowed, 0.0)
        return Ruling(form, np.maximum(rows["worst"], mass_share), mass_share), seen

    def survey(self, slab: Slab) -> BoundForm:
        """Find the row values that the allowance depends on."""
        form, rows = self.form, slab.rows
        slab.sweep(allowance.find_peak, form, narrow=self.screens and not form.rounds_logits)
        sinks = slab.per_row(self.sources["sinks"]).astype(F64) if "sinks" in self.sources else None
        if sinks is not None and form.takes_logits:
            rows["peak"] = np.maximum(rows["peak"], np.fmin(sinks, np.inf))
        if not np.isfinite(rows["peak"]).all():
            form = form._replace(unusual=True)
            if self.takes_uniform and (rows["peak"] == -np.inf).any():
                slab.sweep(allowance.find_uniform, form)
                form = form._replace(takes_uniform=True)
        if form.takes_logits and (form.rounds_logits or form.backward):
            slab.sweep(allowance.weigh, form)
            if sinks is not None:
                with np.errstate(all="ignore"):
                    rows["total"] += np.fmax(np.exp(sinks - rows["peak"]), 0.0)
        if form.backward and not form.operation.per_row:
            slab.sweep(allowance.sum_gradient, form)
        return form

    def coarse_rows(self, rows: Rows) -> Array | None:
        """Return which surveyed rows have logits so large that their rounding excuses almost any result.

        A row that a bias of -1e9 covers is the usual case. A lone winner is exempt in the forward pass, where it is 1.
        """
        if "weighted_size" not in rows or self.problem.per_row:
            return None
        with np.errstate(all="ignore"):
            steps = 2 * rows["weighted_size"] / rows["total"] * self.numbers["logit_steps"]
        is_coarse = (steps * self.numbers["eps_compute"] > allowance.COARSE_DRIFT) & np.isfinite(rows["peak"])
        coarse: Array = is_coarse & ((rows["total"] > 1) | self.problem.backward)
        return coarse if coarse.any() else None

    def kept(self, sources: Mapping[str, Source], region: Region) -> Array:
        arrays = {name: read_under(sources[name], region) for name in DROPPING if name in sources}
        tile = self.problem.with_operands(x=Strided(shape_of(region), F64, ()))
        return reference.kept_entries(tile, arrays, origin_of(region))

    def _form(self, narrows: bool) -> BoundForm:
        problem, options = self.problem, self.problem.options
        biased, capped = "bias" in self.sources, options.softcap is not None
        return BoundForm(
            operation=options.operation,
            backward=problem.backward,
            takes_logits=problem.takes_logits,
            drops=problem.drops,
            biased=biased,
            capped=capped,
            accumulates="add_to" in self.sources,
            rounds_logits=narrows or biased or capped or options.scale != 1 or options.temperature != 1,
            has_sinks="sinks" in self.sources,
            equates_fills=0 not in (self.tolerance.rtol, self.tolerance.atol),
            saturates=self.out.coding is not None,
            printed=self.tolerance.printed is not None,
            has_rtol=self.tolerance.rtol is not None,
        )

    def _logit_steps(self) -> float:
        """Half an eps for each rounding on the way to z. A rounded scale counts too, if a bias can cancel it."""
        options, biased = self.problem.options, self.form.biased
        roundings = (options.scale != 1) * (1 + biased) + biased + (options.temperature != 1)
        return max(1.0, roundings / 2 + allowance.CAP_STEPS * self.form.capped)

    def _numbers(self, usual: DType) -> dict[str, float]:
        options, length, tolerance = self.problem.options, max(self.problem.row_length, 1), self.tolerance
        compute, out = precision_of(self.compute_dtype), self.out
        # Sums are never taken to be narrower than f32: with bf16's eps here, a long row of zeros would pass.
        eps_wide = min(precision_of(F32).eps, max(precision_of(usual).eps, compute.eps))
        eps_sum, eps_log = (
            2 * math.sqrt(length) * eps_wide,
            allowance.LOG_STEPS * eps_wide * options.operation.logarithmic,
        )
        floor = max(out.floor, compute.floor)
        lowest, highest = out.coding.ends if out.coding else (-math.inf, math.inf)
        printed = tolerance.printed or precision_of(F64)
        return out.resolution(tolerance.atol is None) | {
            "lowest": lowest,
            "highest": highest,
            "printed_eps": printed.eps / 2,
            "printed_unit": printed.floor,
            "root_length": math.sqrt(length),
            "printed_step": printed.floor * abs(options.scale) / options.temperature,
            "eps_out": out.eps,
            "eps_compute": compute.eps,
            "logit_steps": self._logit_steps(),
            "eps_sum": eps_sum,
            "eps_log": eps_log,
            "eps_mass": out.eps + allowance.MASS_STEPS * compute.eps + eps_sum + eps_log,
            "floor": floor,
            "compute_floor": compute.floor,
            "atol": floor if tolerance.atol is None else tolerance.atol,
            "rtol": tolerance.rtol or 0.0,
            "half_step": out.eps / 2 * (tolerance.rtol == 0),
            "overflow": min(out.largest, compute.largest) * (1 - 2 * max(out.eps, compute.eps)),
            "smallest_normal": out.smallest_normal,
            "inverse_eps": 1 / out.eps,
            "scale": options.scale,
            "softcap": options.softcap or 1.0,
            "inverse_temperature": 1 / options.temperature,
            "slope": options.scale / options.temperature,
            "uniform": 1 / length,
            "log_uniform": -math.log(length),
        }


def measure(at: At) -> dict[str, Term]:
    expected, observed = allowance.expected_value(at), at.entry("observed")
    excess = observed - expected if at.form.takes_uniform else at.difference("observed", "expected")
    allowed, excused = (
        allowance.allowed_error(at, expected, observed),
        allowance.excused(at, expected, observed, abs(excess)),
    )
    terms = shares.measures(at, shares.Pair(expected, observed, abs(excess), allowed, excused))
    if at.form.takes_uniform:
        terms["substitute"] = Term("wide", expected)
    has_mass = not (at.form.backward or at.form.operation.per_row)
    return terms | allowance.mass_terms(at, expected, observed, excess) if has_mass else terms


def judge(
    options: Options,
    inputs: Mapping[str, Array],
    observed: Array,
    tolerance: Tolerance,
    expected: Array | None = None,
) -> Array:
    """Each entry's error as a share of its allowance, never NaN. Above 1 fails. Compiles nothing.

    `inputs` are [rows, entries], without a layout. A result for each row may be repeated along it.
    In a row that fails by its sum alone, every entry gets
    the sum's share. `expected` stands in for the right result, with the allowance that `inputs` give.
    """
    bound = Judge(options, {name: InMemory(array) for name, array in inputs.items()}, observed.dtype, tolerance)
    problem, region = bound.problem, everything(bound.problem.shape)
    if expected is None:
        expected = problem.allocate()
        arrays = {name: read_under(source, region) for name, source in bound.sources.items()}
        reference_backend.prepare(problem, 1)(arrays | {"out": expected})
    else:
        bound.takes_uniform = False
    grid = Grid(problem.shape, problem.axes, tuple(range(len(region))), problem.shape)
    results = [InMemory(array[:, :1] if problem.per_row else array) for array in (expected, observed)]
    readers = bound.readers(results[0].read, results[1], bound.sources)
    slab = Slab(grid, region, readers, bound.numbers, 1)
    form = bound.survey(slab)
    ruling, (share,) = bound.rule(bound.results_of(slab), form, lambda tile, terms: tile.restored(terms["share"]))
    by_sum = np.where(slab.rows["worst"] > 1, 0.0, ruling.share).reshape(grid.row_shape)
    share = np.where(by_sum > 1, by_sum, share)
    if tolerance.empty_rows == "ignore":
        share = np.where(slab.rows["peak"].reshape(grid.row_shape) == -np.inf, 0.0, share)
    return np.broadcast_to(share, observed.shape)
