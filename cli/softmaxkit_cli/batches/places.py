"""The tensors that a job touches: whether two overlap, and whether one has changed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from softmaxkit_cli.formats import names, safetensors
from softmaxkit_cli.formats.names import TensorName

ABSENT = "absent"


class Place(NamedTuple):
    path: str  # of a file or folder, with links resolved
    name: str | None  # None: all that it holds

    def __str__(self) -> str:
        return str(TensorName(Path(self.path), self.name))

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)  # noqa: PTH112 (never raises)

    def holds(self, other: "Place") -> bool:
        return other.path.startswith(self.path + os.sep)

    def overlaps(self, other: "Place") -> bool:
        if self.path == other.path:
            return names.may_coincide(self.name, other.name)
        return self.holds(other) or other.holds(self)


def places_of(tensors: Iterable[TensorName]) -> list[Place]:
    """An index stands for its shards too."""
    places = []
    for tensor in tensors:
        if tensor.path:
            shards = safetensors.shards_of(tensor.path) if tensor.path.suffix.lower() == ".json" else []
            places += [Place(os.path.realpath(path), tensor.name) for path in (tensor.path, *shards)]
    return places


def share_a_file(first: Iterable[Place], second: list[Place]) -> bool:
    return any(one.path == other.path or one.holds(other) or other.holds(one) for one in first for other in second)


def stamp(place: Place) -> str:
    """Changes whenever the file, or any in the folder, is written or replaced."""
    path = Path(place.path)
    try:
        statuses = [file.stat() for file in (sorted(path.rglob("*")) if place.is_folder else [path])]
    except OSError:
        return ABSENT
    facts = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()
