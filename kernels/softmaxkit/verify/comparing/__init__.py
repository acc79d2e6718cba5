"""What `check` and `diff` share: walking two tensors in slabs of rows, and tallying their errors."""
