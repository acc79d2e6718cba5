"""An exp that is not exact."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.causes import fitting
from softmaxkit.verify.diagnosis.causes.replay import Proof, Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample
from softmaxkit.verify.diagnosis.patterns import runs

LN_2 = math.log(2)
MOST_DEGREE = 9  # of the polynomial that an unknown one's error is fitted with
ENTRIES_PER_TERM = 4
LARGEST_ERROR = 0.75  # in the logarithm: that of keeping the power of two alone is ln 2
MOST_LOST = 1e-3  # of a row's mass: a kernel that is rough with exp may be so with its reciprocal


def inexact_exp(sample: Sample) -> Replays:
    weight, gap = fitting.weights(sample, as_stated=True), fitting.departure(sample, sample.right)
    only_sums = sample.eps_out < 1e-4 and not sample.open_ended and runs.row_factor(fitting.residual_of(sample))
    if not weight.any() or only_sums:
        return
    for argument in (sample.z - sample.peak, sample.z):
        argument = np.where(np.isfinite(argument), argument, 0.0)
        if np.abs(gap - fitting.row_shifts(sample))[weight > 0].max(initial=0.0) < LARGEST_ERROR:
            for how, error in _known_errors(argument):
                yield _replay(sample, error, how, Proof.EXACT)
            yield from _fitted(sample, argument, gap, weight)


def _known_errors(argument: Array) -> Iterator[tuple[str, Array]]:
    """Each is the logarithm of the approximation over exp."""
    for whole in (np.rint, np.floor, np.trunc):
        rest = argument - whole(argument / LN_2) * LN_2
        yield "keeps only its power of two", -rest
        if whole is np.floor:
            yield "joins powers of two by straight lines, as Schraudolph's does", np.log1p(rest / LN_2) - rest
        series = np.ones_like(rest)
        for degree in range(1, 7):
            series = series + rest**degree / math.factorial(degree)
            yield f"is a Taylor polynomial of degree {degree}", np.log(series) - rest


def _fitted(sample: Sample, argument: Array, gap: Array, weight: Array) -> Replays:
    """An error that repeats with each power of two is the sign of a range reduction. A table's steps repeat too."""
    freedom = np.count_nonzero(weight) - np.count_nonzero(weight.any(1))
    degree = min(MOST_DEGREE, int(freedom) // ENTRIES_PER_TERM)
    if degree < 2 or np.ptp(argument[weight > 0]) < 3 * LN_2:
        return
    for phase in (0.5, 0.0):
        rest = (argument / LN_2 + phase) % 1 * 2 - 1
        terms = np.polynomial.legendre.legvander(rest, degree)[..., 1:]
        centred = np.stack([term - fitting.row_factors(term, 1.0, weight) for term in np.moveaxis(terms, -1, 0)], -1)
        wanted = (gap - fitting.row_shifts(sample)) * weight
        factors = np.linalg.lstsq((centred * weight[..., None]).reshape(-1, degree), wanted.ravel())[0]
        yield _replay(sample, terms @ factors, "has an error that repeats with each power of two", Proof.FITTED)
    for whole, step in _steps(sample, weight):
        yield _replay(
            sample, whole(argument / step) * step - argument, f"is looked up in steps of {step:.4g}", Proof.FITTED
        )


def _steps(sample: Sample, weight: Array) -> Iterator[tuple[Callable[[Array], Array], float]]:
    """The least gap between the logarithms of a row's values, where other logits gave equal values."""
    row = int(np.count_nonzero(weight, axis=1).argmax())
    rising = np.sort(sample.log_seen[row, weight[row] > weight[row].max() / 4])
    gaps = np.diff(rising)
    gaps = gaps[gaps > 4 * fitting.leeway(sample) / weight[row].max()]
    if 3 < len(gaps) < len(rising) - 1:
        step = float(gaps.sum() / np.rint(gaps / gaps.min()).sum())
        for value in list(fitting.roundings(1 / step))[1:]:
            yield from ((whole, 1 / value) for whole in (np.rint, np.floor, np.ceil))


def _replay(sample: Sample, error: Array, how: str, proof: Proof) -> Replay:
    z = sample.z + error
    log_total = sample.with_logits(z).log_total
    expected = sample.result_of(z - log_total)
    nearest = fitting.anchored(sample, expected)
    expected = np.where(
        np.abs(fitting.departure(sample, expected) - fitting.departure(sample, nearest)) < MOST_LOST, nearest, expected
    )
    size = float(np.ptp(error[np.isfinite(sample.z)])) if np.isfinite(sample.z).any() else 0.0
    return Replay(
        sample,
        f"used an exp that {how}: its error spans {size:.2g}",
        {"error": float(f"{size:.3g}")},
        expected=expected,
        proof=proof,
    )
