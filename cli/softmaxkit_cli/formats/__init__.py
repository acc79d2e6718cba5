"""Tensor files. Each format reduces to one description, `Stored`, that is read in tiles."""
