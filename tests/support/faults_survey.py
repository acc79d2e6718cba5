"""Measures the diagnosis on planted faults. From tests/:

python -m support.faults_survey single|rounded|pairs|damage FIRST_SEED COUNT [FAULT ...]
"""

import sys
from collections import Counter

import numpy as np

from support.faults import FAULTS
from support.faults_corpus import Corruption, check, planted_example

# Rounding to bf16 is itself one of these, and hides the others.
OF_PRECISION = ("low-precision", "quantised")


def outcome_of(faults, example, rounded):
    """One of right, listed (but not first), none, wrong, hidden and missed; for a pair also half. Then other flaws."""
    kernel, case, observed, verdict = example
    causes = [cause for cause in verdict.causes if not (rounded and cause.id == "low-precision")]
    wanted, listed = {fault.id for fault in faults} - {None}, {cause.id for cause in causes}
    leading = {cause.id for cause in causes[:1] + [cause for cause in causes if cause.also]}
    outcome = (
        "right" if leading == wanted else "listed" if wanted and wanted <= listed else "wrong" if listed else "none"
    )
    if leading and leading < wanted:
        outcome = "half"
    if verdict.passed:
        outcome = "missed"
    elif rounded and verdict.precision != "bf16" and verdict.causes and not causes:
        outcome = "hidden"  # It fails as low-precision, and would pass as bf16.
    flaws = [
        "accepted" if check(case, observed, **cause.accept_with).passed else "not accepted"
        for cause in verdict.causes
        if cause.accept_with
    ]
    if (
        outcome == "right"
        and len(faults) == 1
        and causes
        and not kernel.planted.items() <= causes[0].parameters.items()
    ):
        flaws.append("other parameters")
    return outcome, flaws


def draws(kind, seeds, faults):
    for seed in seeds:
        if kind == "pairs":
            first, second = np.random.default_rng(seed).choice(faults, 2, replace=False)
            yield from [((first, second), seed)] * (first.id != second.id)
        elif kind == "damage":
            yield (Corruption,), seed
        else:
            yield from (((one,), seed) for one in faults if kind == "single" or one.id not in OF_PRECISION)


def survey(kind, seeds, faults=FAULTS, report=lambda line: None):
    counts = Counter()
    for chosen, seed in draws(kind, seeds, faults):
        if example := planted_example(chosen, seed, kind == "rounded"):
            outcome, flaws = outcome_of(chosen, example, kind == "rounded")
            counts.update(["all", outcome, *flaws])
            if outcome != "right" or "not accepted" in flaws:
                told = [(cause.id, cause.summary) for cause in example.verdict.causes]
                names = "+".join(fault.__name__ for fault in chosen)
                report(f"{outcome} {names} {seed} {flaws} {example.kernel.planted} {example.case}: {told}")
    return counts


if __name__ == "__main__":
    kind, first, count, *names = sys.argv[1:]
    chosen = [fault for fault in FAULTS if not names or fault.__name__ in names]
    print(dict(survey(kind, range(int(first), int(first) + int(count)), chosen, print)))
