"""The steps of the definition, in another order."""

import itertools
from collections.abc import Callable

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.verify.diagnosis.causes.replay import Replay, Replays
from softmaxkit.verify.diagnosis.causes.sample import Sample, log_sum

NORMALISING = "the normalisation"
# These have causes of their own.
NAMED_ELSEWHERE = (("the mask", NORMALISING), ("the cap", NORMALISING), ("the scale", "the bias"))


def step_order(sample: Sample) -> Replays:
    steps = _steps(sample)
    right, tried = list(steps), [sample.right]
    for early, late in sorted(
        itertools.combinations(right, 2), key=lambda pair: right.index(pair[1]) - right.index(pair[0])
    ):
        rest = [name for name in right if name != early]
        delayed = [*rest[: rest.index(late) + 1], early, *rest[rest.index(late) + 1 :]]
        rest = [name for name in right if name != late]
        advanced = [*rest[: rest.index(early)], late, *rest[rest.index(early) :]]
        for order in (delayed, advanced) if (early, late) not in NAMED_ELSEWHERE else ():
            replay = _in_order(sample, steps, order)._replace(summary=f"applied {early} after {late}, not before it")
            result = replay.sample.right if replay.expected is None else replay.expected
            if not any(np.allclose(result, other, 1e-12, 0, equal_nan=True) for other in tried):
                tried.append(result)
                yield replay._replace(parameters={"order": [name.removeprefix("the ") for name in order]})


def _steps(sample: Sample) -> dict[str, Callable[[Array], Array]]:
    options = sample.options
    cap = options.softcap or 1.0

    def normalise(z: Array) -> Array:
        log_y = np.where(z == -np.inf, -np.inf, z - np.logaddexp(log_sum(z), sample.sinks))
        return log_y if sample.logarithmic else np.exp(log_y)

    steps: dict[str, tuple[object, Callable[[Array], Array]]] = {
        "the scale": (options.scale != 1, lambda z: z * options.scale),
        "the cap": (options.softcap, lambda z: np.tanh(z / cap) * cap),
        "the bias": ("bias" in sample.inputs, lambda z: z + sample.wide("bias")),
        "the temperature": (options.temperature != 1, lambda z: z / options.temperature),
        "the mask": (sample.keeps, lambda z: np.where(sample.kept, z, -np.inf)),
        NORMALISING: (True, normalise),
    }
    return {name: step for name, (applies, step) in steps.items() if applies}


def _in_order(sample: Sample, steps: dict[str, Callable[[Array], Array]], order: list[str]) -> Replay:
    values, ends_usually = sample.wide("x"), order[-1] == NORMALISING
    for name in order[: -1 if ends_usually else None]:
        values = steps[name](values)
    if ends_usually:
        return Replay(sample.with_logits(values), "")
    drift = 1 + np.abs(np.nan_to_num(sample.log_y, neginf=0.0)) + np.abs(sample.peak)
    size = np.abs(np.nan_to_num(values, neginf=0.0))
    allowed = sample.rounding_of(size + sample.logarithmic) + 4 * sample.eps_compute * drift * (
        size + sample.logarithmic
    )
    return Replay(sample, "", expected=values, allowed=allowed)
