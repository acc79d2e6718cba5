"""Triton kernels as a backend. Arrays are copied to the GPU and back; `softmaxkit.cuda.tensors` copies nothing."""

from softmaxkit.backends.protocol import Kernel
from softmaxkit.cuda import device, transfer
from softmaxkit.cuda.launch import Launcher
from softmaxkit.cuda.stages import Stages
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape

WORKING_BYTES = 8  # an input that PyTorch can't read as it lies is first copied on the host

version = device.describe
stages = Stages


def prepare(problem: Problem, threads: int | None) -> Kernel:
    where, launcher = device.current(), Launcher(transfer.on_device(problem))
    for job in launcher.plan.jobs:
        launcher.compile(job)

    def kernel(arrays: Arrays, origin: Shape | None = None) -> None:
        tensors = transfer.send(problem, arrays, where)
        launcher(tensors, origin)
        transfer.fetch(problem, tensors["out"], arrays["out"])

    return kernel


def grain(problem: Problem) -> Shape:
    """Any tile will do, though the last bit of a sum may depend on it."""
    return (1,) * len(problem.shape)
