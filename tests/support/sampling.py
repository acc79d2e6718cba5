"""Splits a statistical test between the README's quick command and the long run of CI (`pytest -m long`)."""

import pytest


def mostly_long(name, values, quick):
    """Parametrize a test over `values`, and mark all but the first `quick` of them as long."""
    marked = [pytest.param(one, marks=[pytest.mark.long] * (place >= quick)) for place, one in enumerate(values)]
    return pytest.mark.parametrize(name, marked)


def seeds(count):
    """Run a test with `count` values of `seed`, of which the quick command takes a quarter."""
    return mostly_long("seed", range(count), -(-count // 4))
