"""Other machines than this one: many cores, a container's quota, forks, and Windows' way of reading."""

import subprocess
import sys

import pytest

from softmaxkit import system


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, sys.maxsize),
        ("0::/", {}, sys.maxsize),
    ],
)
def test_a_containers_quota(tmp_path, groups, files, cores):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.cpu_quota(tmp_path) == cores


def test_the_quota_limits_the_cores(monkeypatch):
    monkeypatch.setattr(system, "_own_quota", lambda: 1)
    assert system.usable_cores() == 1


def test_reading_by_seeking_leaves_the_position(tmp_path):
    (tmp_path / "file").write_bytes(b"abcdef")
    with (tmp_path / "file").open("r+b", buffering=0) as file:
        buffer = memoryview(bytearray(2))
        assert system.read_by_seeking(file.fileno(), buffer, 3) == 2 and buffer == b"de"
        system.write_by_seeking(file.fileno(), memoryview(b"X"), 1)
        assert file.read() == b"aXcdef"


FORK_AT_EACH_IMPORT = """
import os, signal, sys, threading
import numpy as np
import softmaxkit as sk

x = np.random.default_rng(0).normal(size=(300, 100)).astype("f4")
wanted, forked, unguarded = threading.Event(), threading.Event(), []

class Watch:
    def find_spec(self, name, *_):
        if threading.current_thread() is first and not sk.system.no_fork._is_owned():
            unguarded.append(name)
        if name == "softmaxkit.verify.bound.judging":
            wanted.set()
            forked.wait(0.3)

sk.softmax, signal.alarm, os.fork  # With lazy imports, this is where the program's own ones happen.
sys.meta_path.insert(0, Watch())
first = threading.Thread(target=lambda: (sk.check(x, sk.softmax(x * 2)), sk.check(x, x), sk.diff(x, x + 1)))
first.start()
wanted.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(sk.check(x, sk.softmax(x * 2)).causes[0].id != "wrong-scale")
forked.set()
first.join()
assert os.waitpid(child, 0)[1] == 0 and not unguarded, unguarded
"""


@pytest.mark.parametrize("mode", [[], ["-X", "lazy_imports=all"]][: 1 + (sys.version_info >= (3, 15))])
def test_a_fork_during_another_threads_first_check(mode):
    words = [sys.executable, *mode, "-c", FORK_AT_EACH_IMPORT]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
