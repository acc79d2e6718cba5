"""Every pattern and schedule of the generated kernels, on whichever CPU level is selected."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import softmaxkit as sk
from softmaxkit.dtypes import BF16, F16, F32, FLOATS, OUTPUTS
from support import oracles
from support.cases import FUNCTIONS, Case, random_case
from support.sampling import mostly_long, seeds
from support.schedules import SHAPES, tiny_thresholds

pytestmark = pytest.mark.levels


@seeds(120)
def test_random_calls(seed):
    case = random_case(seed)
    oracles.assert_matches(case, case.run())


@mostly_long("dtype", ["f32", "bf16", "f16", "f64"], quick=2)
@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
def test_every_length_around_the_vector_width(op, dtype):
    rng = np.random.default_rng(0)
    for length in [*range(1, 70), *range(110, 195)]:
        for shape, axis in (((19, length), 1), ((6, length), 0)):
            x, dy = (
                rng.normal(100, 4, shape).astype(OUTPUTS[dtype]),
                rng.normal(size=shape).astype(OUTPUTS[dtype]),
            )
            if axis == 0 and dtype != "f32" and length < 16:
                continue  # the same code as f32's, and a kernel each
            forward = Case(op, x, None, (axis,), {})
            oracles.assert_matches(forward, y := forward.run())
            backward = forward._replace(x=y, dy=dy)
            oracles.assert_matches(backward, backward.run())


@seeds(3)
@pytest.mark.parametrize("name", SHAPES)
def test_bits_do_not_depend_on_schedule_threads_or_alignment(name, seed):
    shape, axes = SHAPES[name]
    case = random_case(seed + 100 * list(SHAPES).index(name), shape, axes, relay=False)
    plain = case.run(threads=1)
    oracles.assert_matches(case, plain)
    with tiny_thresholds():
        for threads, offset in ((1, 0), (2, 16), (3, plain.itemsize), (7, 1)):
            memory = np.full(plain.nbytes + 192, 0xAB, np.uint8)
            start = 64 + -memory.ctypes.data % 64 + offset
            out = memory[start : start + plain.nbytes].view(plain.dtype).reshape(shape)
            assert case.run(threads=threads, out=out).tobytes() == plain.tobytes(), (case, threads)
            assert (memory[:start] == 0xAB).all() and (memory[start + plain.nbytes :] == 0xAB).all()


def test_no_access_outside_the_arrays():
    """The child puts every array against a page that faults, first after it and then before it."""
    tests = Path(__file__).parents[1]
    child = subprocess.run([sys.executable, "-m", "support.guarded"], cwd=tests, capture_output=True, text=True)
    assert child.stdout.split()[-1:] == ["survived"], child.stdout[-600:] + child.stderr
    assert child.returncode < 0, "the deliberate overrun at the end must hit the guard"


@pytest.mark.parametrize("name", [name for name, dtype in FLOATS.items() if dtype.itemsize < 4])
def test_every_small_float_is_read_exactly(name):
    dtype = FLOATS[name]
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    # With y = [2, 0], the gradient's first entry is exactly -2 dy.
    with np.errstate(invalid="ignore"):
        exact = codes.astype(np.float64)
    pairs = np.stack([codes, np.zeros_like(codes)], 1)
    ones = np.tile(np.float32([0, 1]), (len(codes), 1))
    result = sk.softmax_backward(ones[:, ::-1].copy() * 2, pairs, out_dtype="f64")[:, 0]
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(result[finite], -2 * exact[finite])
    assert np.isnan(result[~finite]).all()


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_results_round_to_the_nearest_16_bit_value(dtype):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=20_000) * 2.0 ** rng.integers(-28, 18, 20_000)).astype(F32)
    values[:3] = 65519.0, 65521.0, 2.0**-25 * 1.01
    y, dy = np.tile(np.float32([2, 0]), (len(values), 1)), np.stack([values / -2, values * 0], 1)
    result = sk.softmax_backward(y, dy, out_dtype=dtype)[:, 0]
    ties = values.view("u4") % 65536 == 32768
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result[~ties], values.astype(dtype)[~ties])


@pytest.mark.parametrize("dtype", OUTPUTS)
def test_lone_entries_and_ties_are_exact(dtype):
    x = np.random.default_rng(0).normal(0, 30, (500, 1)).astype(OUTPUTS[dtype])
    for count in (1, 2, 64):
        rows = np.repeat(x, count, 1)
        assert (sk.softmax(rows) == 1 / count).all()
    assert (sk.log_softmax(x) == 0).all()


def test_the_log_winner_keeps_its_digits():
    result = sk.log_softmax(np.float32([0, -18, -18]))
    assert result[0] == pytest.approx(-2 * math.exp(-18), rel=5e-7, abs=0)


def test_the_callers_floating_point_mode_is_restored():
    FUNCTIONS["softmax", False](np.zeros((4, 100), "f4"))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.parametrize("length", [3, 64, 1000])
def test_bf16_ties_round_to_even(length):
    ties = ((np.arange(length, dtype=np.uint32) + 0x3F80 << 16) + 0x8000).view(np.float32) * np.float32([[1], [-1]])
    y = np.full(ties.shape, -np.inf, np.float32)
    y[:, 0] = 0  # every other probability is 0, so there the gradient is dy
    dx = sk.log_softmax_backward(y, ties, out_dtype="bf16")
    assert dx[:, 1:].tobytes() == ties[:, 1:].astype(dx.dtype).tobytes()
