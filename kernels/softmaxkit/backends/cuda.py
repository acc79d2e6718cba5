"""Triton kernels as a backend. Arrays are copied to the GPU and back; tensors that lie there stay."""

from typing import Any

from softmaxkit.arrays import pytorch
from softmaxkit.backends import reference
from softmaxkit.backends.protocol import Kernel
from softmaxkit.cuda import device, transfer
from softmaxkit.cuda.launch import Launcher
from softmaxkit.cuda.stages import Stages
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape

WORKING_BYTES = 8  # an input that PyTorch can't read as it lies is first copied on the host

version = device.describe
stages = Stages
holds = device.holds


def prepare(problem: Problem, threads: int | None) -> Kernel:
    where, launcher = device.current(), Launcher(transfer.on_device(problem))
    for job in launcher.plan.jobs:
        launcher.compile(job)

    def kernel(arrays: Arrays, origin: Shape | None = None) -> None:
        tensors = transfer.send(problem, arrays, where)
        launcher(tensors, origin)
        transfer.fetch(problem, tensors["out"], arrays["out"])

    return kernel


def prepare_on_device(problem: Problem) -> Kernel:
    """A kernel that takes device tensors in place of arrays."""
    device.current()
    if problem.size:
        return Launcher(problem)
    definition = reference.prepare(problem, None)

    def through_host(tensors: Any, origin: Shape | None = None) -> None:
        arrays = {name: pytorch.to_numpy(name, tensor) for name, tensor in tensors.items()}
        definition(arrays)
        tensors["out"].copy_(pytorch.from_numpy(arrays["out"]))

    return through_host


def grain(problem: Problem) -> Shape:
    """Any tile will do, though the last bit of a sum may depend on it."""
    return (1,) * len(problem.shape)
