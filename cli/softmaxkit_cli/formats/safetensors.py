"""safetensors files, whole or sharded. Its library validates them; it tells no offsets, so we read those."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors

from softmaxkit import dtypes
from softmaxkit.dtypes import DType
from softmaxkit.sources import Shape
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.stored import (
    Catalogue,
    Member,
    Stored,
    file_size,
    read_bytes,
    require_few_json_values,
    truncated,
)
from softmaxkit_cli.formats.workspace import Workspace

LONGEST_HEADER = 100_000_000  # the format's own limit
MOST_VALUES = 2_500_000  # in its JSON, about 300,000 tensors: parsing takes up to 70 bytes for each
METADATA = "__metadata__"
CODES = {name: name.upper().replace("F8", "F8_") for name in dtypes.BY_NAME}  # The format's name for each dtype.
DTYPES = {code: name for name, code in CODES.items()}


class Slot(NamedTuple):
    """A tensor's line in a header. `start` counts from the start of the file."""

    code: str
    shape: Shape
    start: int
    size: int

    @classmethod
    def new(cls, dtype: DType, shape: Shape) -> Slot:
        return cls(CODES[dtypes.name_of(dtype)], shape, 0, math.prod(shape) * dtype.itemsize)


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    slots, metadata = read_header(label, file)
    entries = {name: _entry(f"{label}:{name}", file, slot) for name, slot in slots.items()}
    return Catalogue("safetensors", entries, metadata)


def read_header(label: str, file: IO[bytes]) -> tuple[dict[str, Slot], dict[str, str]]:
    length = int.from_bytes(read_bytes(file, 0, 8), "little")
    if length <= LONGEST_HEADER:
        require_few_json_values(label, file, 8, length, MOST_VALUES)
    try:
        with safetensors.safe_open(file.name, framework="numpy"):
            header = json.loads(read_bytes(file, 8, length))
    except (safetensors.SafetensorError, ValueError) as error:
        raise _diagnose(label, file, length) or CommandError(f"{label} is not valid safetensors: {error}") from error
    metadata = header.pop(METADATA, None) or {}
    return {name: _slot(line, 8 + length) for name, line in header.items()}, metadata


def _slot(line: Mapping[str, Any], data_start: int) -> Slot:
    start, stop = line["data_offsets"]
    return Slot(line["dtype"], tuple(line["shape"]), data_start + start, stop - start)


def _diagnose(label: str, file: IO[bytes], length: int) -> CommandError | None:
    """The library doesn't say when a file is merely cut short."""
    needed = 8 + length
    if read_bytes(file, 8, 1) != b"{" or length > LONGEST_HEADER:
        return None
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        header = json.loads(read_bytes(file, 8, length))
        needed += max(int(line["data_offsets"][1]) for name, line in header.items() if name != METADATA)
    return truncated(label, needed - file_size(file)) if needed > file_size(file) else None


def _entry(label: str, file: IO[bytes], slot: Slot) -> Member:
    def open_tensor() -> Stored:
        if slot.code not in DTYPES:
            raise CommandError(f"{label} holds {slot.code}, which can't be read; save it as f32")
        return Stored(label, file, slot.start, dtypes.BY_NAME[DTYPES[slot.code]], slot.shape).checked()

    name = DTYPES.get(slot.code, slot.code.lower())
    return Member(lambda: (name, slot.shape), open_tensor)


def _parse_index(label: str, file: IO[bytes]) -> tuple[dict[str, Path], dict[str, str]]:
    """Each tensor's shard, and the metadata."""
    require_few_json_values(label, file, 0, min(file_size(file), LONGEST_HEADER), MOST_VALUES)
    try:
        index = json.loads(read_bytes(file, 0, LONGEST_HEADER))
        shards = {name: Path(file.name).parent / shard for name, shard in index["weight_map"].items()}
        return shards, {key: str(value) for key, value in (index.get("metadata") or {}).items()}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CommandError(f"{label} is not a safetensors index: it needs a weight_map from names to files") from error


def shards_of(path: Path) -> list[Path]:
    """None, if the index can't be read."""
    with suppress(OSError, CommandError), path.open("rb") as file:
        return sorted(set(_parse_index(str(path), file)[0].values()))
    return []


def read_index(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    shards, metadata = _parse_index(label, file)

    def entry(name: str, shard: Path) -> Member:
        def inner() -> Member:
            catalogue = files.catalogue(shard)
            if catalogue.format != "safetensors" or name not in catalogue.entries:
                raise CommandError(f"{label} lists {name} in {shard}, which has no such tensor")
            return catalogue.entries[name]

        return Member(lambda: inner().describe(), lambda: inner().open())

    return Catalogue("sharded safetensors", {name: entry(name, shard) for name, shard in shards.items()}, metadata)


def lay_out(slots: Mapping[str, Slot], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, Slot]]:
    """A file's header, and its tensors at their places. Wider types come first, which keeps each aligned."""
    header: dict[str, object] = {METADATA: metadata} if metadata else {}
    starts, end = {}, 0
    for name, slot in sorted(slots.items(), key=lambda item: -(item[1].size // max(1, math.prod(item[1].shape)))):
        starts[name], end = end, end + slot.size
        header[name] = {"dtype": slot.code, "shape": slot.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    placed = {name: slot._replace(start=8 + len(text) + starts[name]) for name, slot in slots.items()}
    return len(text).to_bytes(8, "little") + text, placed
