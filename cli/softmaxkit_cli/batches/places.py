"""The tensors that a job touches: whether two overlap, and whether one has changed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import softmaxkit
from softmaxkit_cli.formats import names, onnx, safetensors
from softmaxkit_cli.formats.folders import files_under
from softmaxkit_cli.formats.names import TensorName

MOST_LINKS = 40


class Place(NamedTuple):
    path: str  # of a file or folder, with the links in its parents resolved
    name: str | None  # None: all that it holds

    def __str__(self) -> str:
        return str(TensorName(Path(self.path), self.name))

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)  # noqa: PTH112 (never raises)

    def holds(self, other: Place) -> bool:
        return other.path.startswith(self.path + os.sep)

    def overlaps(self, other: Place) -> bool:
        if self.path == other.path:
            return names.may_coincide(self.name, other.name)
        return self.holds(other) or other.holds(self)


def places_read(tensors: Iterable[TensorName]) -> list[Place]:
    """A file stands for those that hold its data too, and a link for all that it leads through."""
    return [
        Place(hop, tensor.name)
        for tensor in tensors
        if tensor.path
        for path in (tensor.path, *_companions(tensor.path))
        for hop in _hops(path)
    ]


def places_written(tensors: Iterable[TensorName]) -> list[Place]:
    """Writing replaces a link, not what it leads to."""
    return [Place(_hops(tensor.path)[0], tensor.name) for tensor in tensors if tensor.path]


def _companions(path: Path) -> list[Path]:
    finder = {".json": safetensors.shards_of, ".pb": onnx.external_data_of}.get(path.suffix.lower())
    return finder(path) if finder else []


def _hops(path: Path) -> list[str]:
    hops = [os.path.normpath(Path(os.path.realpath(path.parent), path.name))]
    while os.path.islink(hops[-1]) and len(hops) < MOST_LINKS:  # noqa: PTH114 (never raises)
        target = Path(hops[-1]).parent / Path(hops[-1]).readlink()
        hops.append(os.path.normpath(Path(os.path.realpath(target.parent), target.name)))
    return hops


def share_a_file(first: Iterable[Place], second: list[Place]) -> bool:
    return any(one.path == other.path or one.holds(other) or other.holds(one) for one in first for other in second)


def stamp(place: Place) -> str:
    """Changes whenever the file, or any in the folder, is written or replaced, and with softmaxkit's version."""
    path = Path(place.path)
    try:
        facts = (
            [(str(file.relative_to(path)), _facts(file)) for file in files_under(path)]
            if place.is_folder
            else _facts(path)
        )
    except OSError:
        return os.urandom(8).hex()  # a folder that can't be listed may hold anything
    return hashlib.blake2b(repr((softmaxkit.__version__, facts)).encode(), digest_size=8).hexdigest()


def _facts(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
