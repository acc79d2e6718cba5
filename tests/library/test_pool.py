"""The thread pool, each case in a process of its own."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets CPU affinity")
PRELUDE = """
import os, signal, threading, time
from pathlib import Path
import numpy as np
import softmaxkit as sk

def threads():
    return set(os.listdir("/proc/self/task"))

x = np.random.default_rng(0).normal(size=(600, 1000)).astype("f4")
expected = sk.softmax(x, threads=1)
before = threads()

def is_right(count=4):
    return np.array_equal(sk.softmax(x, threads=count), expected)
"""
PROGRAMS = {
    "idle workers sleep": """
assert is_right()
workers = threads() - before
def states():
    return [Path(f"/proc/self/task/{worker}/schedstat").read_text() for worker in workers]
for _ in range(100):
    first = states()
    time.sleep(0.3)
    if states() == first:
        break
assert len(workers) == 3 and states() == first and is_right()
""",
    "affinity": """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
assert is_right(None) and threads() == before
""",
    "affinity narrowed after planning": """
from softmaxkit.jit import pool
assert is_right(None)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
del pool.shared  # one core has no use for it
assert is_right(None)
""",
    "oversubscribed": """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
assert all(is_right(16) for _ in range(200))
""",
    "concurrent callers": """
from concurrent.futures import ThreadPoolExecutor
assert all(ThreadPoolExecutor(6).map(is_right, [2, 3, 4] * 100))
""",
    "fork while busy": """
def work():
    while True:
        is_right()
threading.Thread(target=work, daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        os._exit(not is_right())
    assert os.waitpid(child, 0)[1] == 0
""",
    "OMP_NUM_THREADS": """
os.environ["OMP_NUM_THREADS"] = "1,4"
assert is_right(None) and threads() == before
""",
    "PyTorch's limit": """
import torch
from softmaxkit import system
torch.set_num_threads(1)
before = threads()
assert is_right(None) and threads() == before and system.usable_cores() == 1
""",
    "PyTorch's threads do the work, though it was imported late": """
assert is_right(2)
ours = threads() - before
import torch
torch.set_num_threads(2)
def time_on_a_core():
    return [Path(f"/proc/self/task/{worker}/schedstat").read_text() for worker in ours]
first = time_on_a_core()
assert all(is_right(2) for _ in range(50))
assert len(ours) == 1 and time_on_a_core() == first
while time_on_a_core() == first:  # More threads than PyTorch has come from our own pool.
    assert is_right(3)
torch.set_num_threads(5)
assert is_right(3)
""",
    "concurrent callers beside PyTorch": """
import torch
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(3)
assert all(ThreadPoolExecutor(6).map(is_right, [2, 3, 4] * 100))
""",
    "PyTorch still works in a child that is forked after we used its threads": """
import torch
torch.set_num_threads(2)
for _ in range(3):
    assert is_right(2)
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(not (is_right(2) and np.allclose(torch.softmax(torch.from_numpy(x), -1), expected)))
    assert os.waitpid(child, 0)[1] == 0
""",
    "the first call is in a child of a process that used PyTorch's threads": """
import torch
torch.set_num_threads(2)
torch.softmax(torch.from_numpy(x), -1)
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(not is_right(2))
assert os.waitpid(child, 0)[1] == 0
""",
    "exit while busy": """
large = np.tile(x, (50, 1))
def work(out=sk.softmax(large)):
    while True:
        sk.softmax(large, out=out, threads=1)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
""",
    "ctrl-c": """
from softmaxkit.native import kernels
kernels.ENTRIES_PER_CALL = 1 << 16
huge = np.broadcast_to(x[0], (200_000, 1000))
out = np.zeros(huge.shape, "f2")
sk.softmax(huge, out=out)
out[0] = out[-1] = 0
def interrupt():
    while not out[0].any():
        pass
    os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt).start()
try:
    sk.softmax(huge, out=out)
except KeyboardInterrupt:
    assert not out[-1].any() and is_right()
else:
    raise AssertionError("it ran to the end")
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_pool(name):
    child = subprocess.run(
        [sys.executable, "-c", PRELUDE + PROGRAMS[name]], capture_output=True, text=True, timeout=120
    )
    assert child.returncode == 0, child.stderr
