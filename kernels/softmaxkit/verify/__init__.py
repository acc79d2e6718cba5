"""Verdicts: whether a result is right, how far off it is, and why."""
