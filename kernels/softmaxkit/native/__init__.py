"""Generates, caches and runs fused vector kernels. `formulas` holds the mathematics."""
