"""The parts of `batch`: its lines, the files that they share, their order, and their results."""
