"""A replayed call gives the bits, and the errors, of one that is planned in Python."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softmaxkit as sk
from softmaxkit import calls, system
from softmaxkit.jit import replay
from softmaxkit.tracing import Code, Tape, least
from support.cases import random_case, random_logsumexp
from support.schedules import SHAPES
from support.tensors import logits


def planned(run):
    with mock.patch.multiple(calls, _prepared={}, _shortcuts={}):
        return run()


def assert_replays_alike(runs, most_planned=1):
    expected = [planned(run) for run in runs]
    with mock.patch.object(calls, "_planned", wraps=calls._planned) as slow:
        results = planned(lambda: [run() for run in runs])
    assert [(one.shape, one.tobytes()) for one in results] == [(one.shape, one.tobytes()) for one in expected]
    assert slow.call_count <= most_planned


@settings(max_examples=25)
@given(st.integers(0, 1 << 30), st.sampled_from([random_case, random_logsumexp]))
def test_any_call_cut_to_other_lengths(seed, make):
    case, rng = make(seed, relay=False), np.random.default_rng(seed)
    keywords = {name: value for name, value in case.keywords.items() if name not in ("lengths", "sinks")}
    case = case._replace(keywords=keywords | ({"keepdims": True} if case.op == "logsumexp" else {}))
    if case.op == "logsumexp" and case.dy is not None:
        case = case._replace(dy=case.dy.reshape(case.x.sum(case.axes, keepdims=True).shape))
    cuts = [tuple(slice(rng.integers(1, length + 1)) for length in case.x.shape) for _ in range(3)]
    assert_replays_alike([case.with_arrays(lambda array, cut=cut: array[cut].copy()).run for cut in cuts * 2])


@pytest.mark.parametrize("name", SHAPES)
def test_every_pattern(name):
    case = random_case(list(SHAPES).index(name), *SHAPES[name], relay=False)
    assert_replays_alike([case.run] * 3)


def test_a_growing_cache_with_a_tokenizers_mask_and_new_numbers():
    def run(keys):
        mask = (np.arange(keys) >= np.c_[[0, keys // 3]]).astype(np.int64)
        return lambda: sk.softmax(logits(2, 8, 1, keys), mask=mask, scale=1 / keys, temperature=0.5 + keys / 900)

    assert_replays_alike([run(keys) for keys in range(1, 2000, 37)])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"temperature": -1.0}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"mask": np.ones((3, 7), bool)}, "does not broadcast"),
        ({"x": logits(3, 3, 6)}, "more than one way"),
        ({"out": np.empty((3, 2, 5), "f4")}, "must have the shape"),
    ],
)
def test_a_replay_refuses_what_validation_would(changed, message):
    good = {"x": logits(3, 2, 6), "mask": np.ones((3, 6), bool), "temperature": 0.7, "out": np.empty((3, 2, 6), "f4")}
    for _ in range(3):
        sk.softmax(**good)
    with pytest.raises(sk.InputError, match=message):
        sk.softmax(**good | changed)


def test_an_out_that_overlaps_on_a_later_call():
    for shift in (400, 400, 0, 3, -3):
        memory = logits(1000)
        x, out = memory[100:400].reshape(3, 100), memory[100 + shift :][:300].reshape(3, 100)
        expected = sk.softmax(x.copy())
        assert sk.softmax(x, out=out).tobytes() == expected.tobytes()


def test_a_failed_guard_leads_to_the_tape_that_went_the_other_way():
    def record(value):
        tape = Tape()
        number = tape.number(value, Code.INPUT, 0)
        if least(number, 50) // 7 > 2:
            bool(number % 2)
        tape.add(Code.GIVE_UP)
        return tape

    program = replay.Program(1)
    for value in range(-5, 100):
        if (outcome := program.run([value])) != replay.GAVE_UP:
            program.extend(outcome, record(value))
            assert program.run([value]) == replay.GAVE_UP
    assert len(program.tapes) == 3


@pytest.mark.levels
@pytest.mark.parametrize("function", [sk.softmax, sk.log_softmax, sk.logsumexp])
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
@pytest.mark.parametrize("length", [9, 300])
def test_a_rows_bits_do_not_depend_on_the_guess_that_earlier_rows_leave(function, dtype, length):
    rng = np.random.default_rng(0)
    offsets = np.repeat(rng.choice([0, 20, -30, 45, -100, 700, -8190, 9000, -np.inf], 40), 60)
    x = (rng.normal(0, 1, (len(offsets), length)) * rng.choice([1, 12], (len(offsets), 1)) + offsets[:, None]).astype(
        dtype
    )
    order = rng.permutation(len(x))
    assert function(x, threads=1)[order].tobytes() == function(x[order], threads=2).tobytes()
    in_place = x.copy()
    assert function is sk.logsumexp or function(in_place, out=in_place).tobytes() == function(x).tobytes()


def test_cache_sizes_are_read_from_the_system(tmp_path):
    for number, facts in enumerate(["Data 1 48K", "Instruction 1 32K", "Unified 2 2048K", "Unified 3 307200K"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{number}").mkdir(parents=True)
        for name, text in zip(("type", "level", "size"), facts.split(), strict=True):
            (folder / name).write_text(text + "\n")
    assert system.cache_sizes(tmp_path) == (48 << 10, 2 << 20, 300 << 20)
    assert system.cache_sizes(tmp_path / "none") == system.Caches()
