"""`diff`: whether any two tensors are the same."""
