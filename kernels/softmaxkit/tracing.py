"""Numbers that record what is done with them, so that planning done once in Python can be repeated for other numbers.

Arithmetic becomes an instruction on a tape. A comparison gives an ordinary bool, and leaves a *guard*: the tape holds
only for numbers that compare alike. `jit.replay` runs tapes. Every number is exact as an f64.
"""

import math
import operator
from collections.abc import Callable
from enum import IntEnum
from numbers import Integral
from typing import Any, NamedTuple, cast


class Code(IntEnum):
    """a and b are the results of earlier instructions."""

    CONSTANT = 0
    ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, LEAST, MOST, LOG = range(1, 9)
    LOAD = 9  # the 64-bit integer at address a + b
    INPUT = 10  # number a of the call
    BELOW, NOT_BELOW, EQUAL, NOT_EQUAL = range(11, 15)  # guards
    PUT_INTEGER, PUT_FLOAT = 15, 16  # a becomes field b of the frame
    RUN = 17  # ends the tape: call address a on the frame. Three fields before that are its other arguments
    GIVE_UP = 18  # ends the tape: such calls must be planned in Python


class Instruction(NamedTuple):
    code: Code
    a: int = 0
    b: int = 0
    constant: float = 0.0


class UntraceableError(Exception):
    """The work needs more than arithmetic and comparisons."""


class Tape:
    def __init__(self) -> None:
        self.places: dict[Instruction, int] = {}  # in order. An instruction that is there already is not repeated

    def add(self, code: Code, *operands: Any) -> int:
        return self.places.setdefault(Instruction(code, *map(self._place_of, operands)), len(self.places))

    def number[Real: (int, float)](self, value: Real, code: Code, *operands: Any) -> Real:
        """Typed as the number that it stands for, so that the code that is traced needn't know."""
        return cast(Real, Traced(self, self.add(code, *operands), value))

    def pruned(self) -> list[Instruction]:
        """Without the arithmetic that nothing uses."""
        listed = list(self.places)
        used = [one.code >= Code.BELOW for one in listed]
        for place, one in reversed(list(enumerate(listed))):
            if used[place] and one.code != Code.CONSTANT:
                used[one.a] = used[one.b] = True
        kept = {place: new for new, place in enumerate(place for place in range(len(listed)) if used[place])}
        return [
            Instruction(one.code, kept.get(one.a, 0), kept.get(one.b, 0), one.constant)
            for one in map(listed.__getitem__, kept)
        ]

    def _place_of(self, operand: Any) -> int:
        if type(operand) is Traced:
            return operand.place
        return self.places.setdefault(Instruction(Code.CONSTANT, constant=operand), len(self.places))


def value_of(number: Any) -> Any:
    return number.value if type(number) is Traced else number


def _arithmetic(code: Code, compute: Callable[[Any, Any], Any], neutral: int | None = None, swap: bool = False) -> Any:
    def apply(self: Traced, other: Any) -> Any:
        if type(other) is not Traced and other == neutral:
            return self
        if type(other) is not Traced and code == Code.MULTIPLY and other == 0 and type(self.value) is int:
            return 0
        first, second = (other, self) if swap else (self, other)
        return self.tape.number(compute(value_of(first), value_of(second)), code, first, second)

    return apply


def _comparison(code: Code, compare: Callable[[Any, Any], bool], swap: bool = False, negate: bool = False) -> Any:
    def apply(self: Traced, other: Any) -> Any:
        if not isinstance(other, Traced | int | float):
            return NotImplemented
        first, second = (other, self) if swap else (self, other)
        holds = compare(value_of(first), value_of(second))
        self.tape.add(code if holds else Code(code + 1), first, second)
        return holds != negate

    return apply


class Traced:
    """A number that isn't NaN, and the place on a tape of the instruction that gives it."""

    __slots__ = ("place", "tape", "value")

    def __init__(self, tape: Tape, place: int, value: Any) -> None:
        self.tape, self.place, self.value = tape, place, value

    __add__ = __radd__ = _arithmetic(Code.ADD, operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(Code.MULTIPLY, operator.mul, 1)
    __sub__, __rsub__ = _arithmetic(Code.SUBTRACT, operator.sub, 0), _arithmetic(Code.SUBTRACT, operator.sub, swap=True)
    __truediv__ = _arithmetic(Code.DIVIDE, operator.truediv)
    __rtruediv__ = _arithmetic(Code.DIVIDE, operator.truediv, swap=True)
    __floordiv__ = _arithmetic(Code.FLOOR_DIVIDE, operator.floordiv, 1)
    __rfloordiv__ = _arithmetic(Code.FLOOR_DIVIDE, operator.floordiv, swap=True)
    __lt__, __ge__ = _comparison(Code.BELOW, operator.lt), _comparison(Code.BELOW, operator.lt, negate=True)
    __gt__, __le__ = _comparison(Code.BELOW, operator.lt, True), _comparison(Code.BELOW, operator.lt, True, True)
    __eq__, __ne__ = _comparison(Code.EQUAL, operator.eq), _comparison(Code.EQUAL, operator.eq, negate=True)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return most(cast(float, self), -self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        """The tape then holds for this one value."""
        self.tape.add(Code.EQUAL, self, self.value)
        return operator.index(self.value)

    def __float__(self) -> float:
        raise UntraceableError

    def __repr__(self) -> str:
        return repr(self.value)


Integral.register(Traced)  # a call's own numbers have had their types checked before it is traced


def log(number: Any) -> float:
    value = math.log(value_of(number))
    return number.tape.number(value, Code.LOG, number) if type(number) is Traced else value


def least[Real: (int, float)](*numbers: Real) -> Real:
    """`min` that leaves no guard, so that one tape serves more calls."""
    return _extreme(Code.LEAST, min, *numbers)


def most[Real: (int, float)](*numbers: Real) -> Real:
    """Likewise `max`."""
    return _extreme(Code.MOST, max, *numbers)


def _extreme[Real: (int, float)](code: Code, pick: Callable[[Any, Any], Any], best: Real, *others: Real) -> Real:
    for other in others:
        traced: Any = best if value_of(best) is not best else other
        value = pick(value_of(best), value_of(other))
        best = traced.tape.number(value, code, best, other) if type(traced) is Traced else value
    return best
