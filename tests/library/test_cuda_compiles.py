"""Every kind of kernel compiles for sm_90 and is launched as its machine code expects. Needs no GPU."""

import json
import subprocess
import sys
from functools import cache
from typing import get_args

import pytest

from softmaxkit.cuda.configuration import Job
from support import gpu, hopper

# Their strides, or operands of different widths, rule out the widest vector.
NARROW = ("odd/", "fused/", "realigned")


@cache
def compiled(*names):
    """From a process of its own, since Triton chooses once between interpreting and compiling."""
    printed = subprocess.check_output([sys.executable, "-P", hopper.__file__, *names], env=gpu.COMPILING, text=True)
    return [json.loads(line) for line in printed.splitlines()]


@pytest.fixture
def launches():
    return compiled()


def test_a_few_kernels_compile():
    """Triton's interpreter accepts much that its compiler refuses, so the quick run compiles some kernels too."""
    names = {"rows/logsumexp", "rows/back-log-logits", "odd/short"}
    assert {one["case"] for one in compiled(*names) if one["registers"]} == names


@pytest.mark.long
def test_every_pattern_and_job_compiles(launches):
    assert {one["case"] for one in launches} == dict(hopper.cases()).keys()
    assert {one["job"] for one in launches} == set(get_args(Job))
    looping = {(pattern, job) for pattern in ("rows", "columns") for job in ("resident", "online", "reduce", "apply")}
    assert {(one["pattern"], one["job"]) for one in launches} > looping | {("short", "resident")}


@pytest.mark.long
def test_arguments_match_the_machine_codes_parameters(launches):
    for one in launches:
        assert one["parameters"] == [*one["passed"], 8, 8], one  # Triton adds two scratch pointers
        assert one["stream"] == hopper.STREAM
        assert one["grid"][0] < 1 << 31 and one["grid"][1] < 1 << 16


@pytest.mark.long
def test_aligned_tensors_move_in_128_bit_vectors(launches):
    for one in launches:
        if not one["case"].startswith(NARROW) and one["job"] != "merge" and "logsumexp" not in one["case"]:
            assert 128 in one["loads"] and (one["job"] == "reduce" or one["stores"] == [128]), one


@pytest.mark.long
def test_an_unaligned_tensor_gets_a_kernel_of_its_own(launches):
    assert [one["loads"] for one in launches if one["case"] == "realigned"] == [[128], [32], [128]]


@pytest.mark.long
def test_registers_hold_the_patch(launches):
    """With Triton 3.9, four kernels spill 8 or 16 bytes. Which ones do depends on its version."""
    for one in launches:
        assert one["spilled"] <= 16, one


@pytest.mark.long
def test_no_thread_adds_many_values_one_by_one(launches):
    """A tree over 32,768 entries is 15 deep, and each merge of totals adds a few."""
    assert max(one["longest_sum"] for one in launches) <= 16


@pytest.mark.long
def test_decoding_compiles_few_kernels_and_threads_share_one():
    printed = subprocess.check_output([sys.executable, "-P", hopper.__file__, "count"], env=gpu.COMPILING)
    counts = json.loads(printed)
    assert counts["threads"] == 1 and 4 <= counts["decoding"] <= 12
