"""For tests of the cuda backend, which run on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest

from softmaxkit import calls

pytest.importorskip("triton")

from softmaxkit.arrays import pytorch
from softmaxkit.cuda import device, plan
from softmaxkit.cuda.launch import Launcher

needs_gpu = pytest.mark.skipif(device.INTERPRETED, reason="needs a GPU")
COMPILING = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def to_tensor(array):
    return pytorch.copied_to(device.current(), array)


@contextmanager
def watching():
    """Collects the (job, plan) of each launch. Calls are planned afresh."""
    launches, start = [], Launcher.start

    def watched(self, job, *arguments, **keywords):
        launches.append((job, self.plan))
        start(self, job, *arguments, **keywords)

    with (
        mock.patch.object(Launcher, "start", watched),
        mock.patch.multiple(calls, _prepared={}, _shortcuts={}),
    ):
        yield launches


@contextmanager
def tiny_patches(split):
    """Gives small tensors the jobs of large ones, which the interpreter would take minutes over."""
    table = {"rows": plan.Thresholds(256, 512, 256), "columns": plan.Thresholds(1024, 1024, 1024)}
    with mock.patch.dict(plan.THRESHOLDS, table), mock.patch.multiple(plan, FEW_PROGRAMS=384 * split, SMALL_ENTRIES=0):
        yield
