"""oneDNN may run in a process of its own, which must serve every thread and outlive those that end."""

import subprocess
import sys

from support import backends

PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import softmaxkit as sk

def is_right(length):
    return np.allclose(sk.softmax(np.zeros((64, length), "f4"), backend="onednn"), 1 / length)
for _ in range(3):
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(is_right, range(100, 120)))
"""


def test_threads_that_come_and_go():
    backends.require("onednn")
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=120).returncode == 0
