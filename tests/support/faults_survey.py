"""Measures the diagnosis on planted faults: `python -m support.faults_survey FIRST_SEED COUNT`, from tests/."""

import sys
from collections import Counter

from support.faults import FAULTS
from support.faults_corpus import Corruption, check, failing_example


def outcome_of(fault, seed):
    """One of right, listed (but not first), none and wrong, with what else is amiss and a description."""
    kernel, case, observed, verdict = failing_example(fault, seed)
    ids = [cause.id for cause in verdict.causes]
    first = ids[0] if ids else None
    outcome = "right" if first == fault.id else "listed" if fault.id in ids else "wrong" if ids else "none"
    flaws = []
    for cause in verdict.causes:
        if cause.accept_with:
            flaws.append("accepted" if check(case, observed, **cause.accept_with).passed else "not accepted")
    if outcome == "right" and not kernel.planted.items() <= (verdict.causes[0].parameters if ids else {}).items():
        flaws.append("other parameters")
    told = [(cause.id, cause.summary, cause.accept_with) for cause in verdict.causes]
    return outcome, flaws, f"{fault.__name__} {seed} {getattr(kernel, 'way', kernel.planted)} {case}: {told}"


def survey(faults, seeds, report=lambda line: None):
    counts = Counter()
    for fault in faults:
        for seed in seeds:
            outcome, flaws, description = outcome_of(fault, seed)
            counts.update(["all", outcome, *flaws])
            if outcome != "right" or set(flaws) - {"accepted"}:
                report(f"{outcome} {flaws} {description}")
    return counts


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    names = sys.argv[3:]
    chosen = [fault for fault in FAULTS if not names or fault.__name__ in names]
    print("planted faults:", dict(survey(chosen, range(first, first + count), print)))
    if not names or "Corruption" in names:
        print("random corruption:", dict(survey([Corruption], range(10 * first, 10 * (first + count)), print)))
