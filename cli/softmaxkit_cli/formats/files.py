"""The files that one job has open: recognises each, and finds tensors in them."""

import difflib
import importlib
import math
import os
import stat
import sys
from dataclasses import replace
from pathlib import Path
from typing import IO

from softmaxkit import dtypes
from softmaxkit.errors import InputError
from softmaxkit.quantised import Coding, Decoded
from softmaxkit.sources import Source
from softmaxkit_cli.errors import AmbiguousTextError, CommandError, UnreadableError
from softmaxkit_cli.formats import names, npy
from softmaxkit_cli.formats.names import Captures, TensorName
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored, file_size, read_bytes
from softmaxkit_cli.formats.workspace import Workspace

# By extension: the module, which is imported only when needed, and its reader.
READERS = {
    ".npy": ("npy", "read"),
    ".npz": ("npz", "read"),
    ".safetensors": ("safetensors", "read"),
    ".json": ("json", "read"),
    ".pb": ("onnx", "read"),
    **dict.fromkeys((".pt", ".pth", ".ckpt"), ("pytorch", "read")),
    **dict.fromkeys((".txt", ".csv", ".tsv"), ("text", "read")),
}
MAGICS = {npy.MAGIC: ".npy", b"PK\x03\x04": ".npz"}
LFS_POINTER = b"version https://git-lfs"
MOST_LISTED = 8


class Files(Workspace):
    def __init__(self, reads_text_exactly: bool = False) -> None:
        super().__init__(reads_text_exactly)
        self._catalogues: dict[Path | None, Catalogue] = {}
        self._opened: list[tuple[str, IO[bytes], os.stat_result]] = []

    def catalogue(self, path: Path | None, raw: bool = False) -> Catalogue:
        """`raw` lets a file of no known format be plain bytes."""
        if path not in self._catalogues:
            label = str(path or "stdin")
            self._catalogues[path] = self._read(
                label, self._open(label, path), path.suffix.lower() if path else "", raw
            )
        return self._catalogues[path]

    def select(self, wanted: TensorName) -> dict[TensorName, Captures]:
        """The one tensor that a name means or, with `*`, all that fit, each with what its stars matched."""
        catalogue = self.catalogue(wanted.path, raw=bool(wanted.dtype))
        entries = catalogue.entries or catalogue.scalars
        if wanted.name is None and len(entries) == 1:
            return {wanted._replace(name=next(iter(entries)) or None): ()}
        if wanted.name in entries or wanted.name in catalogue.scalars:
            return {wanted: ()}
        found = (
            names.matches(wanted.name, catalogue.entries)
            if wanted.name and wanted.is_pattern and list(entries) != [""]
            else {}
        )
        if not found:
            raise _not_found(wanted, list(entries))
        return {wanted._replace(name=name): captures for name, captures in found.items()}

    def entry(self, wanted: TensorName) -> Member:
        found, *others = self.select(wanted)
        if others:
            raise CommandError(f"{wanted} names {1 + len(others)} tensors, where one is needed")
        catalogue, name = self.catalogue(wanted.path), found.name or ""
        entry = catalogue.entries.get(name) or catalogue.scalars[name]
        if not (wanted.dtype or wanted.shape or wanted.scale):
            return entry
        return Member.opened_by(
            lambda: self._overridden(entry.shaped(wanted.shape) if entry.shaped else entry.open(), wanted)
        )

    def _overridden(self, stored: Stored, wanted: TensorName) -> Stored:
        dtype, kind = dtypes.BY_NAME[wanted.dtype] if wanted.dtype else None, self.catalogue(wanted.path).format
        if dtype is not None and kind == "text":
            stored = importlib.import_module(f"{__package__}.text").converted(self, stored, dtype)
        if wanted.scale and dtype is not None and kind != "raw" and dtype.itemsize != stored.dtype.itemsize:
            own = dtypes.name_of(stored.dtype)
            advice = wanted._replace(dtype=own) if stored.dtype.kind in "iu" else TensorName(wanted.path, wanted.name)
            raise CommandError(f"{stored.label} holds {own}, not {wanted.dtype}; use {advice}")
        stored = stored.reinterpreted(dtype, wanted.shape)
        if not wanted.scale:
            return stored
        try:
            return replace(stored, coding=Coding.checked(float(wanted.scale), wanted.zero, stored.dtype))
        except InputError as error:
            raise CommandError(f"{wanted}: {error.reason}") from error

    def shaped_like(self, wanted: TensorName, others: Files, partner: TensorName) -> TensorName:
        """A raw dump has no shape, and text shows two axes at most: they take their partner's, if the counts agree."""
        if wanted.shape or self.catalogue(wanted.path, raw=bool(wanted.dtype)).format not in ("raw", "text"):
            return wanted
        try:
            _, shape = others.entry(partner).describe()
        except AmbiguousTextError:  # This one may yet settle it.
            return wanted
        try:
            _, own = self.entry(wanted).describe()
        except AmbiguousTextError:
            return wanted._replace(shape=shape or (1,))
        fits = math.prod(own) == math.prod(shape) and len(own) < min(3, len(shape)) and own[1:] in ((), shape[-1:])
        return wanted._replace(shape=shape) if fits else wanted

    def tensor(self, wanted: TensorName) -> Stored:
        entry = self.entry(wanted)
        try:
            stored = entry.open()
        except CommandError as error:
            raise UnreadableError(str(error)) from error
        if wanted.dtype:
            self.note(f"{stored.label} read as {wanted.dtype} {list(stored.shape)}")
        elif dtypes.name_of(stored.dtype) == "bf16" and self.catalogue(wanted.path).format in ("npy", "npz"):
            self.note(f"{stored.label} holds 2-byte records, read as bf16")
        if stored.fortran or not stored.dtype.isnative:
            forms = ["in Fortran order"] * stored.fortran + ["big-endian"] * (not stored.dtype.isnative)
            self.note(f"{stored.label} is {' and '.join(forms)}")
        return stored

    def numbers(self, wanted: TensorName) -> Source:
        """A tensor that must hold real values, rather than bits or codes for them."""
        stored = self.tensor(wanted)
        name, size = dtypes.name_of(stored.dtype), stored.dtype.itemsize
        if coding := stored.coding:
            self.note(
                f"{stored.label} holds {name} codes, with scale {coding.scale:.6g} and zero point {coding.zero_point}"
            )
            return Decoded(stored, coding)
        if stored.dtype.kind in "iu" and size >= 4:
            self.note(f"{stored.label} holds {name}, taken as f64")
        elif stored.dtype.kind in "iuV" and size <= 2 and not dtypes.is_float(stored.dtype):
            raise UnreadableError(f"{stored.label} holds {name}; {_ways_to_read(wanted, stored.dtype)}")
        elif not dtypes.is_float(stored.dtype) and stored.dtype != dtypes.BOOL:
            raise UnreadableError(f"{stored.label} holds {name}, not real numbers")
        return stored

    def has_read(self, path: Path) -> bool:
        """Whether replacing `path` would take away one of the inputs."""
        return path.exists() and any(os.path.samestat(path.stat(), status) for _, _, status in self._opened)

    def finish_reading(self) -> None:
        """Refuse a result that may mix two versions of an input. Close them all: Windows can't replace an open file."""
        for label, file, then in self._opened:
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                raise CommandError(f"{label} changed while it was being read; run again when it is complete")
            file.close()

    def _open(self, label: str, path: Path | None) -> IO[bytes]:
        if path is None:
            if sys.stdin is None or sys.stdin.isatty():
                raise CommandError("- reads a .npy stream from stdin, but nothing is piped in")
            return self.spool(label, sys.stdin.buffer)
        file = self.enter_context(path.open("rb"))
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISFIFO(mode):
            return self.spool(label, file)
        if not stat.S_ISREG(mode):
            raise CommandError(f"{label} is a device, not a tensor file")
        self._opened.append((label, file, os.fstat(file.fileno())))
        return file

    def _read(self, label: str, file: IO[bytes], extension: str, raw: bool) -> Catalogue:
        start = read_bytes(file, 0, len(LFS_POINTER))
        if start == LFS_POINTER:
            raise CommandError(f"{label} is a Git LFS pointer, not the data; fetch it with git lfs pull")
        if READERS.get(extension) != READERS[".pt"] or start.startswith(npy.MAGIC):  # A .pt file is a zip file too.
            extension = next((known for magic, known in MAGICS.items() if start.startswith(magic)), extension)
        if raw and (extension not in READERS or extension == ".npy") and not start.startswith(npy.MAGIC):
            stored = Stored.of_bytes(label, file, 0, file_size(file))
            return Catalogue("raw", {"": Member.opened_by(lambda: stored)})
        if not start:
            raise CommandError(f"{label} is empty")
        module, reader = READERS.get(extension, READERS[".npy"])
        catalogue: Catalogue = getattr(importlib.import_module(f"{__package__}.{module}"), reader)(self, label, file)
        return catalogue


def _ways_to_read(wanted: TensorName, dtype: dtypes.DType) -> str:
    """Floats are saved as unsigned or opaque bits, and as int16 by PyTorch. Int8 is nearly always codes."""
    floats = ("bf16", "f16") if dtype.itemsize == 2 else ("f8e4m3", "f8e5m2")
    bits = f"if those are the bits of floats, use {' or '.join(str(wanted._replace(dtype=name)) for name in floats)}"
    if dtype.kind == "V":
        return bits
    name = dtypes.name_of(dtype)
    codes = (
        f"if those are quantised codes, give their scale and zero point: {wanted._replace(dtype=name)},scale=S,zero=Z"
    )
    return codes if name == "i8" else f"{codes}; {bits}"


def _not_found(wanted: TensorName, present: list[str]) -> CommandError:
    label = str(wanted.path or "stdin")
    if not present or present == [""]:
        return CommandError(
            f"{label} holds one unnamed tensor; leave out :{wanted.name}" if present else f"{label} holds no tensors"
        )
    close = difflib.get_close_matches(wanted.name, present[:2000], n=3) if wanted.name else []
    listed = list(dict.fromkeys([*close, *sorted(present, key=names.natural_order)]))[:MOST_LISTED]
    listing = ", ".join(listed) + (f" and {len(present) - len(listed):,} more" if len(present) > len(listed) else "")
    if wanted.name is None:
        return CommandError(f"{label} holds {len(present):,} tensors: {listing}; name one, as in {label}:{listed[0]}")
    return CommandError(f"{label} has no tensor {wanted.name}; it holds {listing}")
