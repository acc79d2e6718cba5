"""NumPy's .npz. A stored member is read in place, and a compressed one is inflated to a temporary file."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import IO

from softmaxkit import dtypes
from softmaxkit.sources import size_in_bytes
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import npy, pytorch
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored, check_shape, data_offset, truncated
from softmaxkit_cli.formats.workspace import Workspace


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    with _explaining(label):
        archive = zipfile.ZipFile(file)
    if any(name.endswith("data.pkl") for name in archive.namelist()):
        return pytorch.read(files, label, file)
    members = {
        info.filename.removesuffix(".npy"): info for info in archive.infolist() if info.filename.endswith(".npy")
    }
    if len(members) < sum(name.endswith(".npy") for name in archive.namelist()):
        raise CommandError(f"{label} holds two tensors of the same name; save it again")
    return Catalogue(
        "npz", {name: _entry(files, f"{label}:{name}", file, archive, info) for name, info in members.items()}
    )


def _entry(files: Workspace, label: str, file: IO[bytes], archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Member:
    @cache
    def header() -> Stored:
        with _explaining(label), archive.open(info) as member:
            stored = npy.describe(label, file, member.read(npy.START_BYTES))
        check_shape(label, stored.shape)
        missing = stored.offset + size_in_bytes(stored) - info.file_size
        if missing > 0:
            raise truncated(label, missing)
        if missing < 0:
            raise CommandError(f"{label} is damaged: it inflates to {-missing:,} bytes more than its header declares")
        return stored

    @cache
    def open_member() -> Stored:
        stored = header()
        # zipfile stops at the declared size, and then fails if the checksum is wrong.
        with _explaining(label), archive.open(info) as member:
            if info.compress_type == zipfile.ZIP_STORED:
                while member.read(1 << 20):
                    pass
                holder, start = file, data_offset(file, info)
            else:
                holder, start = files.unpack(label, member, info.file_size)
        return replace(stored, file=holder, offset=start + stored.offset).checked()

    return Member(lambda: (dtypes.name_of(header().dtype), header().shape), open_member)


@contextmanager
def _explaining(label: str) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        ValueError,
        OSError,
        struct.error,
    ) as error:
        raise CommandError(f"{label} is a damaged or truncated .npz: {error}") from error
