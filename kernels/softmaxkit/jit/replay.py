"""Runs recorded planning in generated code: from a call's arrays and numbers to its kernel, in about a microsecond."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from softmaxkit import addresses
from softmaxkit.dtypes import Array
from softmaxkit.jit import compiler, pool
from softmaxkit.jit.builder import INDEX, POINTER, VOID, Function, Type, Value, Variable, maximum, minimum, select
from softmaxkit.jit.target import Target
from softmaxkit.tracing import Code, Instruction, Tape

MOST_INSTRUCTIONS, MOST_FIELDS = 4096, 512  # of one tape, and of its frame
DONE, GAVE_UP = 0, -1  # a replay's outcomes. Any other is 1 + the place of a guard that failed, and leads nowhere
# An instruction, where its result goes, and for a guard where to go on if it fails.
STEP = np.dtype([("code", "i4"), ("a", "i4"), ("b", "i4"), ("result", "i4"), ("constant", "f8"), ("otherwise", "i8")])
_DOUBLE, _WORD = Type("double"), Type("i32")
_Interpreter = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)


class Program:
    """The tapes of one kind of call. A guard that fails leads on to a tape that went the other way there."""

    def __init__(self, inputs: int) -> None:
        self.tapes: list[list[Instruction]] = []
        self._starts: list[int] = []
        self._steps = np.array([(Code.BELOW, 0, 0, 0, 0.0, 0)], STEP)  # a guard that always fails
        self._pack, self._interpret = struct.Struct(f"{inputs}d").pack, _interpreter()

    def run(self, inputs: Sequence[float]) -> int:
        steps = self._steps  # held, in case another thread extends the program meanwhile
        outcome: int = self._interpret(id(steps), self._pack(*inputs))
        return outcome

    def extend(self, failed: int, tape: Tape) -> None:
        """Add the tape of a call whose replay ended with the outcome `failed`."""
        new, guard, steps = tape.pruned(), failed - 1, self._steps
        if len(new) > MOST_INSTRUCTIONS:
            new = [Instruction(Code.GIVE_UP)]
        earlier = [
            tape[: guard - start] for start, tape in zip(self._starts, self.tapes, strict=True) if start <= guard
        ]
        done = earlier[-1] if earlier else []
        alike = next(
            (place for place, pair in enumerate(zip(done, new, strict=False)) if pair[0] != pair[1]), len(done)
        )
        added = [(code, a, b, place, constant, 0) for place, (code, a, b, constant) in enumerate(new)]
        extended = np.concatenate([steps, np.array(added, STEP)])
        extended["otherwise"][guard] = len(steps) + min(alike, len(new) - 1)
        self.tapes.append(new)
        self._starts.append(len(steps))
        self._steps = extended


def traced_array(tape: Tape, identity: Any, array: Array) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The address, lengths and strides of the array whose `id` is the traced number `identity`."""

    def numbers(offset: int, values: tuple[int, ...]) -> tuple[int, ...]:
        pointer = tape.number(0, Code.LOAD, identity, offset)
        return tuple(tape.number(value, Code.LOAD, pointer, 8 * axis) for axis, value in enumerate(values))

    address = tape.number(addresses.address_of(array), Code.LOAD, identity, addresses.DATA_OFFSET)
    return address, numbers(addresses.LENGTHS_OFFSET, array.shape), numbers(addresses.STRIDES_OFFSET, array.strides)


def record_launch(tape: Tape, kernel: int, layout: str, frame: Sequence[Any], threads: int, scratch: int) -> None:
    """End a tape as `pool.launch` would run the kernel. `layout` has a letter of `struct`'s for each field."""
    function, *arguments = pool.entry_for(kernel, threads)
    for field, (letter, value) in enumerate(zip("qqq" + layout, [scratch, *arguments, *frame], strict=True)):
        tape.add(Code.PUT_FLOAT if letter == "d" else Code.PUT_INTEGER, value, field)
    tape.add(Code.RUN if len(frame) + 3 <= MOST_FIELDS else Code.GIVE_UP, function)


@cache
def _interpreter() -> Any:
    return _Interpreter(compiler.load(generate, None))


def generate(settings: None, target: Target) -> Function:
    code = Function("replay", POINTER, POINTER, returns=INDEX)
    steps, inputs = (code.arguments[0] + addresses.DATA_OFFSET).load(POINTER), code.arguments[1]
    results, fields = code.allocate(Type("double", MOST_INSTRUCTIONS)), code.allocate(Type("i64", MOST_FIELDS))
    results.store(code.value(0.0, _DOUBLE))
    place = Variable(code.value(0))
    with code.repeat():
        step = steps + place.get() * STEP.itemsize
        action, a, b, result = ((step + offset).load(_WORD).cast("i64") for offset in (0, 4, 8, 12))
        first, second = ((results + index * 8).load(_DOUBLE) for index in (a, b))
        place.set(place.get() + 1)

        def give(value: Value) -> None:
            (results + result * 8).store(value)

        def guard(holds: Value) -> None:
            with code.when(~holds):
                otherwise = (step + 24).load(INDEX)
                with code.when(otherwise.equals(0)):
                    code.give_back(place.get())
                place.set(otherwise)

        def put(value: Value) -> None:
            (fields + minimum(second.truncated(), MOST_FIELDS - 1) * 8).store(value)

        def floor_divide() -> None:
            whole = (first / second).truncated().cast("double")
            give(select(whole > first / second, whole - 1.0, whole))

        def run() -> None:
            arguments = ((fields + offset).load(POINTER) for offset in (0, 8, 16))
            code.call(VOID, first.truncated().as_address(), fields + 24, *arguments)
            code.give_back(code.value(DONE))

        code.switch(
            action,
            {
                Code.CONSTANT: lambda: give((step + 16).load(_DOUBLE)),
                Code.ADD: lambda: give(first + second),
                Code.SUBTRACT: lambda: give(first - second),
                Code.MULTIPLY: lambda: give(first * second),
                Code.LOG: lambda: give(code.call(_DOUBLE, "llvm.log.f64", first)),
                Code.DIVIDE: lambda: give(first / second),
                Code.FLOOR_DIVIDE: floor_divide,
                Code.LEAST: lambda: give(minimum(first, second)),
                Code.MOST: lambda: give(maximum(first, second)),
                Code.LOAD: lambda: give((first + second).truncated().as_address().load(INDEX).cast("double")),
                Code.INPUT: lambda: give((inputs + first.truncated() * 8).load(_DOUBLE)),
                Code.BELOW: lambda: guard(first < second),
                Code.NOT_BELOW: lambda: guard(first >= second),
                Code.EQUAL: lambda: guard(first.equals(second)),
                Code.NOT_EQUAL: lambda: guard(first.differs(second)),
                Code.PUT_INTEGER: lambda: put(first.truncated()),
                Code.PUT_FLOAT: lambda: put(first),
                Code.RUN: run,
                Code.GIVE_UP: partial(code.give_back, code.value(GAVE_UP)),
            },
        )
    return code
