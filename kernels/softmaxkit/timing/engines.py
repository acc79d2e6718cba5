"""The engines that are timed, and where."""

import ctypes

CPU_PEERS = ("onednn", "torch", "onnxruntime", "jax", "xnnpack", "openvino")
CUDA, EAGER, COMPILED = "cuda", "torch-eager", "torch-compile"
GPU_PEERS = (EAGER, COMPILED)


def has_gpu_driver() -> bool:
    """Whether NVIDIA's driver is installed. Asking PyTorch would take seconds."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
