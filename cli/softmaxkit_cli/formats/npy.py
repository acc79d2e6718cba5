"""NumPy's .npy. Nothing is ever unpickled."""

import io
import re
import warnings
from typing import IO

import numpy as np
from numpy.lib import format as numpy_format

from softmaxkit.dtypes import FLOATS, DType
from softmaxkit.sources import Shape, size_in_bytes
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored, file_size, read_bytes
from softmaxkit_cli.formats.workspace import Workspace

MAGIC = numpy_format.MAGIC_PREFIX
LONGEST_HEADER = 10_000
START_BYTES = LONGEST_HEADER + 12
_FOREIGN = re.compile(rb"""descr['"]: *['"](<f1|>V2)['"]""")


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    stored = describe(label, file, read_bytes(file, 0, START_BYTES)).checked()
    if extra := file_size(file) - stored.offset - size_in_bytes(stored):
        files.note(f"{label}: {extra:,} bytes after its first array were ignored")
    return Catalogue("npy", {"": Member.opened_by(lambda: stored)})


def describe(label: str, file: IO[bytes], start: bytes) -> Stored:
    """The array whose header is in `start`, as if that were the start of `file`."""
    if not start.startswith(MAGIC):
        advice = f"if it is a raw dump, add its type and shape: {label}@f32,-1,N. Text needs the extension .txt"
        raise CommandError(f"{label} is not a .npy file; {advice}")
    # NumPy writes ml_dtypes' types under names that it reads wrongly, or not at all.
    foreign = _FOREIGN.search(start, 0, start.find(b"}", 12))
    header = io.BytesIO(start[: foreign.start(1)] + b"|V" + start[foreign.end(1) - 1 :] if foreign else start)
    try:
        major, _ = numpy_format.read_magic(header)
        if major not in (1, 2, 3):
            raise ValueError(f"format version {major} is unknown")
        # Version 3 differs from 2 only in how it encodes the names of fields.
        reader = numpy_format.read_array_header_1_0 if major == 1 else numpy_format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = reader(header, max_header_size=LONGEST_HEADER)
    except Exception as error:  # the header is Python source, and parsing that can raise nearly anything
        reason = str(error).partition("\n")[0][:120]
        raise CommandError(f"{label} has a damaged or truncated .npy header: {reason}") from error
    if dtype.hasobject:
        raise CommandError(f"{label} holds pickled Python objects, which are never loaded; save a numeric array")
    if dtype.names or dtype.subdtype or not dtype.itemsize:
        raise CommandError(f"{label} holds records of type {dtype}, not numbers")
    if foreign and foreign[1] == b"<f1":
        dtype = FLOATS["f8e5m2"]
    elif dtype == np.dtype("V2"):
        dtype = FLOATS["bf16"].newbyteorder(">" if foreign else "=")
    return Stored(label, file, header.tell(), dtype, tuple(map(int, shape)), fortran and len(shape) > 1)


def header_for(dtype: DType, shape: Shape) -> bytes:
    header = io.BytesIO()
    fields = {"descr": numpy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    numpy_format.write_array_header_1_0(header, fields)
    return header.getvalue()
