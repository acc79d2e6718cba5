"""A result's memory is used again only when nothing refers to it any more."""

import copy
import pickle

import numpy as np
import pytest
import torch

import softmaxkit as sk
from softmaxkit import recycling

X = np.random.default_rng(0).normal(size=(300, 1000)).astype("f4")
HOLDERS = {
    "the result": lambda y: y,
    "a view of a view": lambda y: y.T[::2][1:],
    "a memoryview": memoryview,
    "a tensor": torch.from_numpy,
    "a DLPack export": torch.from_dlpack,
    "a copy": copy.deepcopy,
    "a pickle": lambda y: pickle.loads(pickle.dumps(y, 5)),
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("holder", HOLDERS)
def test_later_calls_leave_a_held_result_alone(holder, order):
    x = np.asarray(X, order=order)
    held = [HOLDERS[holder](sk.softmax(x)) for _ in range(3)]
    for _ in range(4):
        sk.log_softmax(x)
    for one in held:
        np.testing.assert_array_equal(np.asarray(one), np.asarray(HOLDERS[holder](sk.softmax(x))))


def test_a_freed_result_serves_the_next_call_of_about_its_size():
    address = sk.softmax(X).ctypes.data
    in_between = np.ones_like(X)
    assert sk.softmax(X[:290]).ctypes.data == address != in_between.ctypes.data
    assert address % 64 == 0


def test_what_is_kept_is_limited():
    sizes = [int(1.5**power) for power in range(20, 47)]
    results = [recycling.allocate((size,), np.dtype("u1")) for size in sizes * 3]
    del results
    assert 0 < sum(map(len, recycling._spare)) <= 64 << 20


def test_small_results_that_are_kept_do_not_each_hold_a_large_block():
    kept = []
    for _ in range(20):
        recycling.allocate((16 << 20,), np.dtype("u1"))
        kept.append(recycling.allocate((200_000,), np.dtype("u1")))
    assert sum(len(one.base.block) for one in kept) < 72 << 20
