"""A program that runs kernels on arrays that lie against unreadable pages. It ends by overrunning one."""

import ctypes
import mmap
from contextlib import nullcontext

import numpy as np

import softmaxkit as sk
from softmaxkit.dtypes import BF16, F32
from softmaxkit.jit import pool
from softmaxkit.native import plan
from support.cases import random_case
from support.schedules import SHAPES, tiny_thresholds

PAGE = mmap.PAGESIZE


def fenced(size, at_end):
    pages = -(-size // PAGE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * PAGE), np.uint8)
    for page in (0, pages - 1):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page * PAGE), PAGE, 0) == 0
    return memory[-PAGE - size : -PAGE] if at_end else memory[PAGE : PAGE + size]


def guarded(array, at_end):
    low, high = np.lib.array_utils.byte_bounds(array)
    copy = np.ndarray(array.shape, array.dtype, fenced(high - low, at_end), array.ctypes.data - low, array.strides)
    copy[...] = array
    return copy


def exercise(case):
    print(case, flush=True)
    expected = case.run()
    for at_end in (True, False):
        out = guarded(expected, at_end)
        out[...] = 7
        case.with_arrays(lambda array, at_end=at_end: guarded(array, at_end)).run(out=out)
        assert out.tobytes() == expected.tobytes()


scratch = fenced(pool.SCRATCH_BYTES, at_end=True)
pool.scratch.memory = scratch, scratch.ctypes.data
for seed in range(50):
    exercise(random_case(seed))
for seed, (shape, axes) in enumerate(SHAPES.values()):
    for thresholds in (nullcontext, tiny_thresholds):
        with thresholds():
            exercise(random_case(seed, shape, axes, relay=False))
for length in range(1, 70):
    for dtype, axis in ((F32, 0), (F32, 1), (BF16, 1)):
        for at_end in (True, False):
            x = guarded(np.ones((11, length), dtype), at_end)
            sk.softmax(x, axis, out=x)
stashes, records = scratch[: -plan.RECORDS_BYTES], scratch[-plan.RECORDS_BYTES :]
records[...] = 0
for length in range(stashes.size // 8 - 150_000, stashes.size // 8 + 50_000, 5003):
    # Around the longest row whose terms fit the scratch memory.
    sk.softmax(np.ones(length), threads=1)
assert stashes[-PAGE * 64 :].any(), "no stash came near the end of its room"
assert not records.any(), "a stash ran into the records"
print("survived", flush=True)
sk.softmax(np.lib.stride_tricks.as_strided(guarded(np.ones(100, F32), True), (101,)))
