"""A program that runs kernels on arrays that lie against unreadable pages. It ends by overrunning one."""

import ctypes
import mmap
from contextlib import nullcontext

import numpy as np

import softmaxkit as sk
from softmaxkit.dtypes import BF16, F32
from softmaxkit.jit import pool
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
for length in range(pool.SCRATCH_BYTES // 4 - 300_000, pool.SCRATCH_BYTES // 4 + 1, 20_011):
    # Around the longest row whose terms fit the scratch memory. An f32 result would hold them itself.
    sk.softmax(np.ones(length, F32), out_dtype=BF16, threads=1)
assert scratch[-PAGE * 30 :].any(), "the fenced scratch memory was never used near its end"
print("survived", flush=True)
sk.softmax(np.lib.stride_tricks.as_strided(guarded(np.ones(100, F32), True), (101,)))
