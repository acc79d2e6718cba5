"""What sets the inputs of the failing rows apart from those of the passing ones."""

from collections.abc import Iterator

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.causes.sample import Sample

EXP_RANGES = (709.78, 88.72, 11.09)  # of f64, f32 and f16
FEWEST_APART = 5  # rows on either side, whose peaks could be in order by luck
LEAST_LEAD = 8  # dropped entries at a row's start, that say something without a passing row to compare


def shared_by_failing(sample: Sample) -> str:
    """In words, or nothing."""
    holding = (
        words for words, rows in _traits(sample) if rows[sample.failing].all() and not rows[~sample.failing].any()
    )
    return next((f"those rows {words}" for words in holding), "")


def leading_dropped(sample: Sample) -> Array:
    """For each row, the entries before the first that takes part."""
    live = sample.log_y != -np.inf
    return np.where(live.any(1), sample.columns[live.argmax(1)], sample.length)


def _traits(sample: Sample) -> Iterator[tuple[str, Array]]:
    failing, x = sample.failing, np.where(sample.kept, sample.wide("x"), 0.0)
    yield "have nothing kept", sample.empty[:, 0]
    yield "have NaN in their input", np.asarray(np.isnan(x).any(1))
    yield "have +inf in their input", np.asarray((x == np.inf).any(1))
    peak, contrasts = sample.peak[:, 0], not failing.all()
    for limit in EXP_RANGES[: 2 + (contrasts or sample.floor > 1e-9)] if sample.takes_logits else ():
        yield f"peak above {limit:.0f}, near where exp overflows", sample.log_total[:, 0] > limit
        yield f"peak below -{limit - 2:.0f}, where exp underflows", peak < 2 - limit
    lead = int(leading_dropped(sample)[failing].min())
    if lead >= (1 if contrasts else LEAST_LEAD):
        yield f"start with {lead:,} or more dropped entries", leading_dropped(sample) >= lead
    if contrasts:
        yield "have dropped entries", (sample.log_y == -np.inf).any(1)
    if sample.takes_logits and min(failing.sum(), (~failing).sum()) >= FEWEST_APART:
        yield f"have the highest peaks, from {peak[failing].min():.3g}", peak >= peak[failing].min()
        yield f"have the lowest peaks, up to {peak[failing].max():.3g}", peak <= peak[failing].max()
