"""Triton kernels for NVIDIA GPUs. Importing any module here imports PyTorch and Triton."""
