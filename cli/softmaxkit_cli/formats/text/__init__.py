"""Numbers as NumPy, PyTorch, C, pandas and spreadsheets print them: as a table, or in nested brackets.

A text is read only if all of it fits one of the two grammars. Where it fits in two ways, a shape must decide.
"""

import json
import math
from dataclasses import replace
from functools import cache, partial
from typing import IO

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import Array, DType
from softmaxkit.sources import Shape, everything
from softmaxkit_cli.errors import AmbiguousTextError, CommandError
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored, file_size, read_bytes
from softmaxkit_cli.formats.text import brackets, digits, tables
from softmaxkit_cli.formats.text.numerals import Reading, TextError, normalised
from softmaxkit_cli.formats.workspace import Workspace

FORMAT = "text"
LARGEST = 256 << 20


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    return Catalogue(FORMAT, {"": member(files, label, decoded(label, file))})


def decoded(label: str, file: IO[bytes]) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32. Other encodings differ only in titles."""
    if file_size(file) > LARGEST:
        raise CommandError(f"{label} is over the limit of {LARGEST >> 20} MiB for text; save it as .npy or raw bytes")
    content = read_bytes(file, 0, LARGEST)
    text = content.decode(json.detect_encoding(content), "replace")
    if "\0" in text:
        raise CommandError(f"{label} is binary, not text; give a raw dump the extension .bin")
    return text


def member(files: Workspace, label: str, text: str, is_json: bool = False) -> Member:
    """Return the tensor in `text`, which is parsed when it is first needed. JSON has brackets or a lone number."""

    @cache
    def readings() -> list[Reading]:
        nonlocal text
        text = normalised(text)
        try:
            if brackets.holds_lists(text) or (is_json and text.lstrip().startswith("[")):
                found = [brackets.read(text, is_json)]
            else:
                found = tables.read(text)
        except TextError as error:
            raise CommandError(f"{label}: {error}") from None
        text = ""  # It may be large.
        return found

    @cache
    def stored(number: int) -> Stored:
        reading = readings()[number]
        for note in reading.notes:
            files.note(f"{label}: {note}")
        values, printed = digits.typed(reading, is_json, files.reads_text_exactly)
        return replace(files.store(label, values), printed=printed)

    def shaped(wanted: Shape | None) -> Stored:
        found = readings()
        fitting = [number for number, one in enumerate(found) if wanted is None or _fits(one.values.shape, wanted)]
        if len(found) == 1 and not found[0].doubt:
            return stored(0)
        if wanted is None or len(fitting) != 1:
            raise _ambiguity(label, found, wanted)
        return stored(fitting[0])

    return Member.opened_by(partial(shaped, None))._replace(shaped=shaped)


def converted(files: Workspace, stored: Stored, dtype: DType) -> Stored:
    """Text has no bytes to read as another type, so its values are rounded to it."""
    values: Array = stored.read(everything(stored.shape))
    with np.errstate(all="ignore"):
        rounded = values.astype(dtype)
    if not dtypes.is_float(dtype) and (rounded != values).any():
        raise CommandError(f"{stored.label} holds {values[rounded != values][0]}, which is no {dtypes.name_of(dtype)}")
    return replace(files.store(stored.label, rounded), printed=stored.printed)


def _fits(shape: Shape, wanted: Shape) -> bool:
    """Whether a reading has the right count. Readings of one count, such as [2,3] and [3,2], must match its rows."""
    size, known = math.prod(shape), math.prod(length for length in wanted if length != -1)
    if -1 in wanted:
        return known > 0 and size % known == 0 and (len(shape) < 2 or wanted[-1] in (-1, shape[-1]))
    return size == known and (len(shape) < 2 or len(wanted) < 2 or shape[-1] == wanted[-1])


def _ambiguity(label: str, readings: list[Reading], wanted: Shape | None) -> CommandError:
    doubts = "; ".join(dict.fromkeys(doubt for reading in readings for doubt in reading.doubt))
    ways = " or ".join(
        f"{label}@{'f32,' * (one.values.ndim < 2)}{','.join(map(str, one.values.shape))} {one.meaning}"
        for one in readings
    )
    unsettled = f", and the shape {list(wanted)} doesn't settle that" if wanted else ""
    return AmbiguousTextError(f"{label}: {doubts}{unsettled}. State its shape: {ways}")
