"""oneDNN may run on a C library of its own, which must survive what the process does to ours."""

import subprocess
import sys

from support import backends

PROGRAM = """
import os
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import softmaxkit as sk

os.environ["FIRST"] = "1"
sk.backends.load("onednn").version()
for number in range(2000):
    os.environ[f"VARIABLE_{number}"] = "x" * 50
def is_right(length):
    return np.allclose(sk.softmax(np.zeros((64, length), "f4"), backend="onednn"), 1 / length)
for _ in range(3):
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(is_right, range(100, 120)))
"""


def test_a_growing_environment_and_other_threads():
    backends.require("onednn")
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=120).returncode == 0
