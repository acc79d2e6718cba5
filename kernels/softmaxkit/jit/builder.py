"""A small typed builder of LLVM IR, with operators, so that a kernel reads like its formula.

It writes text: `llvmlite.ir` would double the time of a first call, and knows no vector intrinsics.
"""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
type Term = Value | int | float
type Place = list[str | Place]  # lines of code, to which more can be added later


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in FLOAT_BITS

    @property
    def bits(self) -> int:
        return FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.is_float else "i") + str(self.bits)


INDEX, POINTER, VOID = Type("i64"), Type("ptr"), Type("void")


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Value, Term], Value]:
    def apply(value: Value, other: Term) -> Value:
        if value.type == POINTER:
            offset = value.code.value(other, INDEX)
            return value.code.emit(POINTER, f"getelementptr i8, {value}, {offset}")
        left, right = unify(other, value) if reflected else unify(value, other)
        instruction = on_floats if left.type.is_float else on_integers
        result = Type("i1", left.lanes) if "cmp" in instruction else left.type
        return value.code.emit(result, f"{instruction} {left}, {right.name}")

    return apply


class Value:
    """A scalar or vector in generated code. Integers are signed, and adding to a pointer counts bytes."""

    def __init__(self, code: Function, type: Type, name: str) -> None:
        self.code, self.type, self.name, self.lanes = code, type, name, type.lanes

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", reflected=True)
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", "")
    __rtruediv__ = _operator("fdiv", "", reflected=True)
    __floordiv__ = _operator("", "udiv")
    __mod__ = _operator("", "urem")
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt")
    __le__ = _operator("fcmp ole", "icmp sle")
    __gt__ = _operator("fcmp ogt", "icmp sgt")
    __ge__ = _operator("fcmp oge", "icmp sge")
    equals = _operator("fcmp oeq", "icmp eq")
    differs = _operator("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return self.code.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def like(self, number: float) -> Value:
        return self.code.value(number, self.type)

    def view(self, element: str) -> Value:
        """The same bits as another element type. A vector's lanes change in number to fit."""
        if self.type == POINTER:
            return self._convert("ptrtoint", element)
        target = Type(element, self.lanes * self.type.bits // Type(element).bits)
        return self if target == self.type else self.code.emit(target, f"bitcast {self} to {target}")

    def bits(self) -> Value:
        return self.view(f"i{self.type.bits}")

    def cast(self, element: str, signed: bool = True) -> Value:
        """The same number as another element type. For a float's whole part, use `truncated`."""
        target = Type(element)
        narrows = target.bits < self.type.bits
        if self.type.is_float:
            return self._convert("fptrunc" if narrows else "fpext", element)
        if target.is_float:
            return self._convert("sitofp" if signed else "uitofp", element)
        return self._convert("trunc" if narrows else "sext" if signed else "zext", element)

    def truncated(self) -> Value:
        """A float's whole part, as an index."""
        return self._convert("fptosi", "i64")

    def as_address(self) -> Value:
        return self._convert("inttoptr", "ptr")

    def _convert(self, instruction: str, element: str) -> Value:
        target = Type(element, self.lanes)
        return self if target == self.type else self.code.emit(target, f"{instruction} {self} to {target}")

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Lanes picked from this vector and then `other`. A lane with index -1 is undefined."""
        if list(indices) == list(range(self.lanes)):
            return self
        picks = ", ".join(f"i32 {index}" if index >= 0 else "i32 poison" for index in indices)
        text = f"shufflevector {self}, {other or f'{self.type} poison'}, <{len(indices)} x i32> <{picks}>"
        return self.code.emit(Type(self.type.element, len(indices)), text)

    def part(self, start: int, count: int) -> Value:
        """`count` lanes from `start` on. Those past the end are undefined."""
        return self.shuffle([index if index < self.lanes else -1 for index in range(start, start + count)])

    def any(self) -> Value:
        return self.code.call(Type("i1"), f"llvm.vector.reduce.or.{self.type.suffix}", self)

    def lane(self, index: int) -> Value:
        return self.code.emit(Type(self.type.element), f"extractelement {self}, i32 {index}")

    def splat(self, lanes: int) -> Value:
        return self if self.lanes == lanes else concatenate([self]).shuffle([0] * lanes)

    def load(self, type: Type) -> Value:
        return self.code.emit(type, f"load {type}, {self}, align 1")

    def store(self, value: Value) -> None:
        self.code.statement(f"store {value}, {self}, align 1")

    def stream(self, value: Value) -> None:
        """Store past the cache. The address must be aligned to the vector's size, or to 64 bytes."""
        alignment = min(64, value.lanes * value.type.bits // 8)
        self.code.statement(f"store {value}, {self}, align {alignment}, !nontemporal !0")


def unify(*terms: Term) -> list[Value]:
    """Numbers and scalars brought to the type of the widest value among them."""
    widest = max((term for term in terms if isinstance(term, Value)), key=lambda value: value.lanes)
    return [widest.code.value(term, widest.type).splat(widest.lanes) for term in terms]


def intrinsic(name: str, *terms: Term) -> Value:
    """An LLVM intrinsic whose arguments and result all have one type."""
    values = unify(*terms)
    return values[0].code.call(values[0].type, f"llvm.{name}.{values[0].type.suffix}", *values)


def select(condition: Value, if_true: Term, if_false: Term) -> Value:
    if not isinstance(if_true, Value) and not isinstance(if_false, Value):
        if_true = condition.code.value(if_true, INDEX)
    first, second = (value.splat(value.lanes or condition.lanes) for value in unify(if_true, if_false))
    return condition.code.emit(first.type, f"select {condition}, {first}, {second}")


def maximum(first: Term, second: Term) -> Value:
    """The larger, or `second` if either is NaN."""
    left, right = unify(first, second)
    return select(left > right, left, right)


def minimum(first: Term, second: Term) -> Value:
    """The smaller, or `second` if either is NaN."""
    left, right = unify(first, second)
    return select(left < right, left, right)


def clamp(value: Value, low: Term, high: Term) -> Value:
    """NaN stays NaN."""
    return minimum(high, maximum(low, value))


def concatenate(values: Sequence[Value]) -> Value:
    """One vector from scalars, or from vectors."""
    first = values[0]
    if not first.lanes:
        vector = Value(first.code, Type(first.type.element, len(values)), "poison")
        for index, value in enumerate(values):
            vector = first.code.emit(vector.type, f"insertelement {vector}, {value}, i32 {index}")
        return vector
    if len(values) == 1:
        return first
    middle = 1 << (len(values) - 1).bit_length() - 1
    left, right = concatenate(values[:middle]), concatenate(values[middle:])
    return left.shuffle(range(left.lanes + right.lanes), right.part(0, left.lanes))


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, initial: Value) -> None:
        self.type, self.code = initial.type, initial.code
        self.slots = [(self.code.allocate(piece.type), piece.type) for piece in self._pieces(initial)]
        self.set(initial)

    def get(self) -> Value:
        pieces = [address.load(type) for address, type in self.slots]
        return concatenate(pieces) if self.type.lanes else pieces[0]

    def set(self, value: Term) -> None:
        for (address, _), piece in zip(self.slots, self._pieces(self.code.value(value, self.type)), strict=True):
            address.store(piece)

    @staticmethod
    def _pieces(value: Value) -> list[Value]:
        """LLVM takes a vector across a branch lane by lane, unless its length is a power of two."""
        lanes = value.lanes & -value.lanes
        return [value] if lanes == value.lanes else [value.part(first, lanes) for first in range(0, value.lanes, lanes)]


class Function:
    """One function under construction."""

    def __init__(self, name: str, *parameters: Type, returns: Type = VOID) -> None:
        self.name, self.returns = name, returns
        self.arguments = [Value(self, type, f"%argument{index}") for index, type in enumerate(parameters)]
        self.declarations: set[str] = set()
        self._body: Place = []
        self._lines, self._count = self._body, 0
        self.entry = self.here()

    def __str__(self) -> str:
        head = f"define {self.returns} @{self.name}({', '.join(map(str, self.arguments))}) #0 {{"
        return "\n".join([head, *_flatten(self._body), "ret void" if self.returns == VOID else "unreachable", "}"])

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, type: Type, text: str) -> Value:
        name = "%" + self._label()
        self.statement(f"{name} = {text}")
        return Value(self, type, name)

    def value(self, term: Term, type: Type = INDEX) -> Value:
        """A value as it is, or a number as a constant of `type`."""
        if isinstance(term, Value):
            return term
        literal = _literal(term, type)
        return Value(self, type, f"splat ({type.element} {literal})" if type.lanes else literal)

    def vector(self, numbers: Sequence[int], element: str) -> Value:
        listed = ", ".join(f"{element} {number}" for number in numbers)
        return Value(self, Type(element, len(numbers)), f"<{listed}>")

    def allocate(self, type: Type) -> Value:
        with self.at(self.entry):
            return self.emit(POINTER, f"alloca {type}, align 16")

    def call(self, result: Type, callee: Value | str, *arguments: Value) -> Value:
        """Call through a pointer, or an intrinsic by name."""
        if isinstance(callee, str):
            types = ", ".join(str(argument.type) for argument in arguments)
            self.declarations.add(f"declare {result} @{callee}({types})")
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {result} {name}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, text)
        self.statement(text)
        return Value(self, VOID, "")

    def here(self) -> Place:
        place: Place = []
        self._lines.append(place)
        return place

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Emit straight-line code at an earlier place, such as ahead of a loop."""
        lines, self._lines = self._lines, place
        yield
        self._lines = lines

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        after = self._label()
        self._continue_if(condition, after)
        yield
        self._jump(after, after)

    def either(self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        otherwise, after = self._label(), self._label()
        self._continue_if(condition, otherwise)
        if_true()
        self._jump(after, otherwise)
        if_false()
        self._jump(after, after)

    def switch(self, index: Value, cases: Mapping[Any, Callable[[], None]]) -> None:
        labels, after = {number: self._label() for number in cases}, self._label()
        listed = " ".join(f"{index.type} {number:d}, label %{label}" for number, label in labels.items())
        self.statement(f"switch {index}, label %{after} [{listed}]")
        for number, emit in cases.items():
            self.statement(f"{labels[number]}:")
            emit()
            self.statement(f"br label %{after}")
        self.statement(f"{after}:")

    def give_back(self, value: Value) -> None:
        """Return from the function."""
        self.statement(f"ret {value}\n{self._label()}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Yields `require`, which leaves it unless its argument holds."""
        top, after = self._label(), self._label()
        self._jump(top, top)
        yield lambda condition: self._continue_if(condition, after)
        self._jump(top, after)

    @contextmanager
    def loop(self, start: Term, stop: Term, step: Term = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`."""
        counter = Variable(self.value(start))
        with self.when(counter.get() < stop), self.repeat() as require:
            index = counter.get()
            yield index
            counter.set(index + step)
            require(counter.get() < stop)

    def _label(self) -> str:
        self._count += 1
        return f"n{self._count}"

    def _jump(self, target: str, following: str) -> None:
        self.statement(f"br label %{target}\n{following}:")

    def _continue_if(self, condition: Value, otherwise: str) -> None:
        following = self._label()
        self.statement(f"br {condition}, label %{following}, label %{otherwise}\n{following}:")


def _flatten(place: Place) -> Iterator[str]:
    for line in place:
        yield from (line,) if isinstance(line, str) else _flatten(line)


def _literal(number: float, type: Type) -> str:
    if not type.is_float:
        return str(int(number))
    if type.element == "float":
        largest = 3.4028234663852886e38  # a finite constant stays finite
        held = math.copysign(largest, number) if largest < abs(number) < math.inf else number
        (number,) = struct.unpack("f", struct.pack("f", held))
    return "0x" + struct.pack(">d", number).hex()
