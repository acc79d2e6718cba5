"""Generated copies: one that transposes, and a straight one that shows what memory can do."""

import ctypes
import struct
from collections.abc import Callable

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.jit import compiler, pool
from softmaxkit.jit.builder import INDEX, POINTER, VOID, Function, Type, Value, minimum
from softmaxkit.jit.pool import CALL_FIELDS
from softmaxkit.jit.shuffles import transpose_squares
from softmaxkit.jit.target import LINE_BYTES, Target
from softmaxkit.sources import memory_order

CHUNK_BYTES = 256
LEAST_TRANSPOSED = 1 << 16  # entries; NumPy copies fewer before a kernel has loaded
BAND = 256  # rows of the source that are crossed together, which bounds the pages in use
_STRAIGHT_FIELDS = (*CALL_FIELDS, "claim", "source", "target")
_Transposer = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


def copy(source: Array, target: Array) -> None:
    """`target[...] = source`, without NumPy's cache miss per entry where their fastest axes differ."""
    order = memory_order(source)
    along, across, size = order[-1], memory_order(target)[-1], source.itemsize
    dense = source.dtype == target.dtype and source.strides[along] == size == target.strides[across]
    if (
        along == across
        or not dense
        or source.size < LEAST_TRANSPOSED
        or min(source.shape[along], source.shape[across]) < 4
    ):
        target[...] = source
        return
    starts = np.array([source.ctypes.data, target.ctypes.data])
    for axis in (axis for axis in order if axis not in (along, across)):
        steps = np.outer(np.arange(source.shape[axis]), [source.strides[axis], target.strides[axis]])
        starts = starts[..., None, :] + steps
    rows, columns = source.shape[across], source.shape[along]
    block = (size, *(min(max(4, LINE_BYTES // size), 16, 1 << length.bit_length() - 1) for length in (rows, columns)))
    kernel = _Transposer(compiler.load(generate_transposer, block))
    kernel(starts.ctypes.data, starts.size // 2, rows, columns, source.strides[across], target.strides[along])


def generate_transposer(block: tuple[int, int, int], target: Target) -> Function:
    """Blocks at the edges overlap their neighbours, rather than being partial."""
    size, height, width = block
    code = Function("transpose", POINTER, *[INDEX] * 5)
    starts, planes, rows, columns, row_stride, column_stride = code.arguments
    with code.loop(0, planes) as plane, code.loop(0, rows, BAND) as band, code.loop(0, columns, width) as column:
        source, result = ((starts + (plane * 16 + offset)).load(POINTER) for offset in (0, 8))
        left = minimum(column, columns - width)
        with code.loop(band, minimum(band + BAND, rows), height) as row:
            top = minimum(row, rows - height)
            corner = source + (top * row_stride + left * size)
            lines = [(corner + row_stride * line).load(Type(f"i{8 * size}", width)) for line in range(height)]
            squares = [transpose_squares(lines[first : first + 4]) for first in range(0, height, 4)]
            for line in range(width):
                for number, square in enumerate(squares):
                    address = result + ((left + line) * column_stride + (top + 4 * number) * size)
                    address.store(square[line % 4].part(line // 4 * 4, 4))
    return code


def straight(source: Array, target: Array, threads: int, streams: bool) -> Callable[[], Array]:
    """A prepared copy of whole chunks between arrays that start on cache lines."""
    address, chunks = compiler.load(generate_straight, streams), source.nbytes // CHUNK_BYTES
    threads = max(1, min(threads, source.nbytes >> 16))
    claim = max(1, min(1024, chunks // (8 * threads)))
    frame = struct.pack("10q", 0, chunks, threads, 0, 1, 0, 0, claim, source.ctypes.data, target.ctypes.data)

    def run(source: Array = source) -> Array:
        pool.launch(address, frame, threads)
        return target

    return run


def generate_straight(streams: bool, target: Target) -> Function:
    code = Function("copy", POINTER, POINTER, POINTER, INDEX)

    def field(name: str) -> Value:
        with code.at(code.entry):
            return (code.arguments[0] + 8 * _STRAIGHT_FIELDS.index(name)).load(
                POINTER if name in ("source", "target") else INDEX
            )

    claims = pool.Claims(code, field)
    with code.repeat() as require:
        found, chunk = claims.take()
        require(found)
        for offset in range(0, CHUNK_BYTES, LINE_BYTES):
            line = (field("source") + (chunk * CHUNK_BYTES + offset)).load(Type("i64", LINE_BYTES // 8))
            address = field("target") + (chunk * CHUNK_BYTES + offset)
            address.stream(line) if streams else address.store(line)
    if target.is_x86:
        code.call(VOID, "llvm.x86.sse.sfence")
    return code
