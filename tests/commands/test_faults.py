"""Whatever happens while a file is written, the old output stays whole and no stray file is left."""

import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from softmaxkit import system
from support.tensors import assert_is_softmax, assert_refused, listing, logits

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")  # JAX warns of any fork, even one that execs
X = logits(800, 1000)
RUN = ("run", "x.npy", "--max-memory", "1M", "-o")
TARGETS = ["old.npy", "old.safetensors:new"]
# Runs a command, and stops to wait for a signal after writing its first tile.
PAUSING = """
import os, sys, time
from softmaxkit import system
from softmaxkit_cli.main import main
def write_at(*arguments):
    print("writing", os.pwrite(*arguments), flush=True)
    time.sleep(0.5)
    return len(arguments[1])
system.write_at = write_at
main()
"""


@pytest.fixture(autouse=True)
def untouched(command):
    np.save("x.npy", X)
    np.save("old.npy", X[0])
    save_file({"old": X[0]}, "old.safetensors")
    before = {name: Path(name).read_bytes() for name in listing() if name.startswith("old")}

    def confirm(strays=False):
        assert {name: Path(name).read_bytes() for name in before} == before
        assert strays or listing() == [*before, "x.npy"]

    return confirm


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_in_mid_write(command, untouched, target, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background shell ignores it)
    with subprocess.Popen([sys.executable, "-c", PAUSING, *RUN, target], preexec_fn=restore, **pipes) as process:
        assert process.stdout.readline().startswith(b"writing")
        process.send_signal(number)
        _, err = process.communicate()
    if number != signal.SIGKILL:
        assert (process.returncode, err) == (130, b"error: interrupted\n")
    untouched(strays=number == signal.SIGKILL)
    assert command(*RUN, target).status == 0


@pytest.mark.parametrize("target", TARGETS)
def test_no_room_for_the_output(spawn, untouched, target):
    process = spawn(*RUN, target, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)))
    _, err = process.communicate()
    assert process.returncode == 2 and b"can't be written: File too large" in err
    untouched()


@pytest.mark.parametrize("target", TARGETS)
def test_the_disk_fills_in_mid_write(command, untouched, monkeypatch, target):
    def write_at(descriptor, buffer, offset):
        if offset > 1 << 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return os.pwrite(descriptor, buffer, offset)

    monkeypatch.setattr(system, "write_at", write_at)
    assert_refused(command(*RUN, target), "old.", "No space left")
    untouched()


def without_privileges():
    """Root ignores permissions, unless it gives that capability up."""
    if os.geteuid() == 0:
        import ctypes

        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)  # PR_CAPBSET_DROP, CAP_DAC_OVERRIDE


@pytest.mark.parametrize("target", TARGETS)
def test_a_read_only_folder(spawn, untouched, tmp_path, target):
    tmp_path.chmod(0o555)
    process = spawn(*RUN, target, preexec_fn=without_privileges)
    _, err = process.communicate()
    tmp_path.chmod(0o755)
    assert process.returncode == 2 and b"can't be written: Permission denied" in err
    untouched()


@pytest.mark.parametrize("change", ["truncated", "changed"])
def test_the_input_changes_while_it_is_read(command, untouched, monkeypatch, change):
    def write_at(*arguments):
        os.truncate("x.npy", 2 << 20) if change == "truncated" else os.utime("x.npy", ns=(1, 1))
        return os.pwrite(*arguments)

    monkeypatch.setattr(system, "write_at", write_at)
    assert_refused(command(*RUN, "old.npy"), "x.npy", f"{change} while it was being read")
    untouched()


def test_the_output_may_be_the_input(command):
    Path("x.npy").chmod(0o600)
    assert command(*RUN, "x.npy", "--axis", 0).status == 0
    assert_is_softmax("x.npy", X, 0)
    assert Path("x.npy").stat().st_mode & 0o777 == 0o600


def test_runs_that_add_to_one_file_lose_nothing(spawn):
    processes = [spawn(*RUN, f"old.safetensors:{number}", "--scale", number) for number in range(1, 5)]
    assert [process.communicate()[1] for process in processes] == [b""] * 4
    tensors = load_file("old.safetensors")
    assert sorted(tensors) == ["1", "2", "3", "4", "old"] and listing() == ["old.npy", "old.safetensors", "x.npy"]
    assert_is_softmax(tensors["4"], X * 4)


@pytest.mark.parametrize("words", [("-o", "-"), (), ("--json",)], ids=str)
def test_a_closed_pipe(spawn, words):
    reading, writing = os.pipe()
    os.close(reading)
    process = spawn("run", "x.npy", *words, stdout=writing)
    _, err = process.communicate()
    assert process.returncode == 2 and b"Broken pipe" in err and err.count(b"\n") == 1


@pytest.mark.parametrize("damage", ["cut", "flipped", "read-only", "a file"])
def test_a_bad_kernel_cache_only_costs_time(spawn, tmp_path, damage):
    cache = tmp_path / "cache"

    def run():
        environment = os.environ | {"SOFTMAXKIT_CACHE": str(cache)}
        assert spawn(*RUN, "y.npy", env=environment, preexec_fn=without_privileges).communicate()[1] == b""
        assert_is_softmax("y.npy", X)

    if damage in ("cut", "flipped"):
        run()
        assert listing(cache)
        for path in cache.iterdir():
            content = path.read_bytes()
            path.write_bytes(content[:500] + (b"" if damage == "cut" else b"\xcc" * 64 + content[564:]))
    else:
        cache.mkdir(0o555) if damage == "read-only" else cache.touch()
    run()
