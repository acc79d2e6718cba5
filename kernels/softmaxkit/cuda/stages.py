"""Rows that don't fit one tile. Their totals stay on the host, and visit the device with each tile."""

from collections.abc import Callable

import numpy as np

from softmaxkit.arrays import pytorch
from softmaxkit.cuda import device, transfer
from softmaxkit.cuda.configuration import Totals
from softmaxkit.cuda.device import Tensor
from softmaxkit.cuda.launch import Launcher
from softmaxkit.cuda.plan import plan
from softmaxkit.dtypes import Array
from softmaxkit.problem import Arrays, Problem
from softmaxkit.sources import Shape


class Stages:
    count = 1  # the peak and every sum come from one online pass

    def __init__(self, problem: Problem) -> None:
        self.problem, self.where = problem, device.current()
        self.record = np.dtype([(name, problem.compute_dtype) for name in Totals._fields])
        self._launchers: dict[object, Launcher] = {}

    def start(self) -> Array:
        totals = np.zeros(self.problem.row_shape, self.record)
        totals["peak"] = -np.inf
        return totals

    def reduce(self, stage: int, tile: Problem, arrays: Arrays, origin: Shape, totals: Array) -> Callable[[], None]:
        launcher, tensors = self._launcher(tile), transfer.send(tile, arrays, self.where)
        parts = launcher.records(launcher.plan.parts, self.where)
        launcher.start("reduce", tensors, (parts,), origin)

        def merge() -> None:
            merged = self._send(launcher, totals)
            launcher.start("merge", tensors, (parts, merged), origin)
            fields, places = pytorch.to_numpy("totals", merged)[0], _places(launcher)
            for name, values in zip(Totals._fields, fields, strict=True):
                totals[name] = values[places]

        return merge

    def apply(self, tile: Problem, arrays: Arrays, origin: Shape, totals: Array) -> None:
        launcher, tensors = self._launcher(tile), transfer.send(tile, arrays, self.where)
        launcher.start("apply", tensors, (self._send(launcher, totals),), origin, parts=1)
        transfer.fetch(tile, tensors["out"], arrays["out"])

    def _launcher(self, tile: Problem) -> Launcher:
        key = tuple(tile.operands.values())
        if key not in self._launchers:
            copied = transfer.on_device(tile)
            self._launchers[key] = Launcher(copied, plan(copied, staged=True))
        return self._launchers[key]

    def _send(self, launcher: Launcher, totals: Array) -> Tensor:
        """`totals` as the records of a single part."""
        shape = tuple(launcher.records(1, "meta").shape)
        fields, places = np.zeros(shape, self.problem.compute_dtype), _places(launcher)
        for name, values in zip(Totals._fields, fields[0], strict=True):
            values[places] = totals[name]
        return pytorch.copied_to(self.where, fields)


def _places(launcher: Launcher) -> Array:
    """Each row's flat index in the kernel, in the tile's `row_shape`."""
    problem = launcher.problem
    ordered = [problem.row_shape[axis] for axis in problem.order]
    extent, padded = launcher.plan.row_extents
    outer, inner = np.divmod(np.arange(np.prod(ordered)), extent)
    places: Array = outer * padded + inner
    return places.reshape(ordered).transpose(np.argsort(problem.order))
