"""A tensor at an offset in an open file: a source and a sink of regions."""

import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, NamedTuple, cast

import numpy as np

from softmaxkit import dtypes, system, tiles
from softmaxkit.binding import MOST_AXES
from softmaxkit.dtypes import Array, DType
from softmaxkit.quantised import Coding
from softmaxkit.sources import Region, Shape, allocate, compact_strides, shape_of, size_in_bytes
from softmaxkit_cli.errors import CommandError

if TYPE_CHECKING:
    from zipfile import ZipInfo

    from softmaxkit.verify.precision import Precision

LONGEST_AXIS = 1 << 48


@dataclass(frozen=True)
class Stored:
    """Reads and writes go through the system, not a mapping, which would kill us if the file shrank."""

    label: str
    file: IO[bytes]
    offset: int
    dtype: DType
    shape: Shape
    fortran: bool = False
    coding: Coding | None = None  # if it holds quantised codes
    printed: Precision | None = None  # of the text that it was read from

    @classmethod
    def of_bytes(cls, label: str, file: IO[bytes], offset: int, count: int) -> Stored:
        return cls(label, file, offset, np.dtype(np.uint8), (count,))

    @property
    def order(self) -> Shape:
        return tuple(range(len(self.shape)))[:: -1 if self.fortran else 1]

    @property
    def strides(self) -> Shape:
        return compact_strides(self.shape, self.dtype.itemsize, self.order)

    def checked(self) -> Stored:
        """Itself, if its shape is within the limits and the file holds all of it."""
        check_shape(self.label, self.shape)
        missing = self.offset + size_in_bytes(self) - file_size(self.file)
        if missing > 0:
            raise truncated(self.label, missing)
        return self

    def read(self, region: Region) -> Array:
        values = allocate(shape_of(region), self.dtype, self.order)
        self._transfer(system.read_at, region, values)
        return values

    def write(self, region: Region, values: Array) -> None:
        if not values.transpose(self.order).flags.c_contiguous:
            from softmaxkit.jit import copying  # LLVM is slow to import, and reading needs none of it

            values, given = allocate(values.shape, values.dtype, self.order), values
            copying.copy(given, values)
        self._transfer(system.write_at, region, values)

    def reinterpreted(self, dtype: DType | None, shape: Shape | None) -> Stored:
        """The same bytes as another type, and shape. One length may be -1."""
        dtype = dtypes.in_native_order(self.dtype if dtype is None else dtype)
        size, same_size = size_in_bytes(self), dtype.itemsize == self.dtype.itemsize
        moving = [[length for length in lengths if length != 1] for lengths in (shape or self.shape, self.shape)]
        if self.fortran and (moving[0] != moving[1] or not same_size):
            raise CommandError(
                f"{self.label} is in Fortran order, so @ can only name a type of the same size, or add axes of length 1"
            )
        shape = shape or (self.shape if same_size else (*self.shape[:-1], -1))
        known = math.prod(length for length in shape if length != -1) * dtype.itemsize
        fitted = tuple(size // max(known, 1) if length == -1 else length for length in shape)
        if shape.count(-1) > 1 or min(fitted, default=0) < 0 or math.prod(fitted) * dtype.itemsize != size:
            taken = f"{'a multiple of ' * (-1 in shape)}{abs(known):,}"
            wanted = f"{dtypes.name_of(dtype)} {list(shape)}, which takes {taken}"
            raise CommandError(f"{self.label}: its {size:,} bytes don't fit {wanted}")
        swapped = same_size and not self.dtype.isnative
        return replace(self, dtype=dtype.newbyteorder() if swapped else dtype, shape=fitted).checked()

    def _transfer(self, move: Callable[[int, memoryview, int], int], region: Region, values: Array) -> None:
        if not values.size:
            return
        memory, descriptor = values.ravel("K").view(np.uint8).data, self.file.fileno()
        length = tiles.run_length(values.shape, self.shape, self.order) * self.dtype.itemsize
        try:
            for start, offset in zip(range(0, len(memory), length), self._offsets(region, length), strict=True):
                done = move(descriptor, memory[start : start + length], offset)
                while done < length:
                    moved = move(descriptor, memory[start + done : start + length], offset + done)
                    if not moved:
                        raise CommandError(f"{self.label} was truncated while it was being read")
                    done += moved
        except OSError as error:
            raise CommandError(f"{self.label}: {error.strerror}") from error

    def _offsets(self, region: Region, length: int) -> list[int]:
        """Where in the file each run of `length` bytes starts."""
        strides, offsets = self.strides, np.array(self.offset)
        for axis in self.order:
            part = region[axis]
            stop = part.stop if strides[axis] >= length else part.start + 1
            offsets = np.add.outer(offsets, np.arange(part.start, stop) * strides[axis])
        return cast(list[int], offsets.ravel().tolist())


class Member(NamedTuple):
    """What a header says of a tensor. `open` may have to inflate it, or open its shard."""

    describe: Callable[[], tuple[str, Shape]]  # its dtype's name, and its shape
    open: Callable[[], Stored]
    shaped: Callable[[Shape | None], Stored] | None = None  # For text, which a shape may decide how to read.

    @classmethod
    def opened_by(cls, open: Callable[[], Stored]) -> Member:
        def describe() -> tuple[str, Shape]:
            stored = open()
            return dtypes.name_of(stored.dtype), stored.shape

        return cls(describe, open)


@dataclass(frozen=True)
class Catalogue:
    format: str
    entries: dict[str, Member]  # a file that names no tensor has one entry, under ""
    metadata: dict[str, str] = field(default_factory=dict)
    # Plain numbers beside the tensors, such as a loss. They can be named, and `diff` compares them.
    scalars: dict[str, Member] = field(default_factory=dict)


def check_shape(label: str, shape: Shape) -> None:
    if len(shape) > MOST_AXES:
        raise CommandError(f"{label} has {len(shape)} axes, more than the limit of {MOST_AXES}")
    if min(shape, default=0) < 0 or math.prod(length for length in shape if length) > LONGEST_AXIS:
        raise CommandError(f"{label} claims the impossible shape {list(shape)}")


def file_size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def read_bytes(file: IO[bytes], offset: int, count: int) -> bytes:
    """Up to `count` bytes, wherever the file's own position is."""
    buffer = memoryview(bytearray(max(0, min(count, file_size(file) - offset))))
    return bytes(buffer[: system.read_at(file.fileno(), buffer, offset)]) if buffer else b""


def require_few_json_values(label: str, file: IO[bytes], start: int, length: int, most: int) -> None:
    """Refuse JSON that would take too much memory to parse. Each value follows a comma or an opening bracket."""
    pieces = (read_bytes(file, start + done, min(1 << 20, length - done)) for done in range(0, length, 1 << 20))
    if length > most and sum(piece.count(mark) for piece in pieces for mark in b",[{") > most:
        raise CommandError(f"{label} is damaged, or too large: its JSON holds more than {most:,} values")


def data_offset(file: IO[bytes], member: ZipInfo) -> int:
    """Where the bytes of an archive's member start."""
    header = struct.Struct("<26xHH")  # ends with the lengths of the two fields that precede the data
    lengths = header.unpack(read_bytes(file, member.header_offset, header.size))
    return int(member.header_offset + header.size + sum(lengths))


def truncated(label: str, missing: int) -> CommandError:
    return CommandError(f"{label} is truncated: {missing:,} bytes that its header promises are missing")
