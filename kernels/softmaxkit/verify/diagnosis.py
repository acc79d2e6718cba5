"""Why a check failed: the known faults whose replay reproduces the observed values."""

from typing import Any, NamedTuple

from softmaxkit.verify.evidence import Evidence


class Cause(NamedTuple):
    id: str
    summary: str
    fix: str
    parameters: dict[str, Any]  # what was fitted, as plain JSON data
    accept_with: dict[str, Any]  # keyword arguments of `check` that make it pass; empty if there are none


def diagnose(evidence: Evidence) -> list[Cause]:
    """The causes that fit, best first."""
    return []
