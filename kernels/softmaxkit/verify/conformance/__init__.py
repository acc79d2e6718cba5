"""Inputs that expose the faults of a kernel."""
