"""Output files. Each is written beside its target and renamed when whole, so a failure leaves the old one."""

import math
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from softmaxkit import system
from softmaxkit.dtypes import DType
from softmaxkit.sources import Shape
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import npy, safetensors
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.formats.stored import Stored, file_size

Wanted = Mapping[str, tuple[DType, Shape]]
COPY_BYTES = 4 << 20


def check_target(target: TensorName) -> None:
    """Refuse what can be refused without looking at any file."""
    extension = target.path.suffix.lower() if target.path else ".npy"
    if target.dtype:
        raise CommandError(f"{target}: @ describes an input; for the output's type use --out-dtype {target.dtype}")
    if extension not in (".npy", ".safetensors"):
        raise CommandError(f"{target}: the output must end in .npy or .safetensors, or be - for stdout")
    if target.name is not None and extension == ".npy":
        raise CommandError(f"{target}: a .npy file can't name its tensor; write to .safetensors")


def output(files: Files, target: TensorName, wanted: Wanted) -> AbstractContextManager[dict[str, Stored]]:
    """A sink for each wanted tensor. The target changes only if the block ends without an error."""
    if target.path and target.path.suffix.lower() == ".safetensors":
        return _safetensors_output(files, target.path, wanted, adding=target.name is not None)
    if len(wanted) > 1:
        raise CommandError(f"{target}: a .npy file holds one tensor, not {len(wanted)}; write to .safetensors")
    return _npy_output(files, target.path, wanted)


def require_writable(path: Path) -> None:
    """A link is itself replaced, so what it leads to may be read-only."""
    if not path.parent.is_dir():
        raise CommandError(f"{path} can't be written: its folder doesn't exist")
    if path.exists() and not (path.is_file() and (path.is_symlink() or os.access(path, os.W_OK))):
        raise CommandError(f"{path} can't be written: it is {'read-only' if path.is_file() else 'not a file'}")


@contextmanager
def replacing(path: Path, size: int = 0, *, durable: bool = False) -> Iterator[IO[bytes]]:
    """A new file that takes the name, and the permissions, of `path` if the block ends without an error.

    `durable` puts it on the disk first, so that a crash leaves the old file or the whole new one.
    """
    require_writable(path)
    temporary = _beside(path, f"{os.urandom(4).hex()}.tmp")
    try:
        with ExitStack() as stack:
            with _explaining(path):
                file = stack.enter_context(temporary.open("x+b"))
                if path.exists():
                    temporary.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR)
                system.reserve(file.fileno(), size)
            yield file
            with _explaining(path):
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                file.close()
                temporary.replace(path)
                if durable:
                    system.sync_folder(path.parent)
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def unshare(path: Path) -> None:
    """Give `path` contents of its own, so that adding to it changes no file that is linked with it."""
    if path.is_file() and (path.is_symlink() or path.stat().st_nlink > 1):
        with replacing(path, durable=True) as new, path.open("rb") as old:
            shutil.copyfileobj(old, new)
    elif path.is_symlink() and not path.exists():
        path.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other writers of `path` waiting. The lock's file exists only while someone holds it."""
    from filelock import FileLock  # slow to import, and only safetensors are added to

    name, descriptors = _beside(path, "lock"), list[int]()
    while True:
        with FileLock(name, poll_interval=0.01, on_acquired=descriptors.append):
            if _still_names(name, descriptors[-1]):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        name.unlink()
                return


def _still_names(path: Path, descriptor: int) -> bool:
    """The last holder of a lock removes its file, which others may have been waiting on."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name[:50]}.{ending}")


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"{path} can't be written: {error.strerror}") from error


@contextmanager
def _npy_output(files: Files, path: Path | None, wanted: Wanted) -> Iterator[dict[str, Stored]]:
    ((name, (dtype, shape)),) = wanted.items()
    if path is None and sys.stdout.isatty():
        raise CommandError("-o - writes binary .npy data; pipe it, or leave -o out for a preview")
    header = npy.header_for(dtype, shape)
    size = len(header) + math.prod(shape) * dtype.itemsize
    with replacing(path, size, durable=files.has_read(path)) if path else files.temporary("stdout", size) as file:
        file.write(header)
        file.flush()
        yield {name: Stored(str(path or "stdout"), file, len(header), dtype, shape)}
        if path is None:
            file.seek(0)
            shutil.copyfileobj(file, sys.stdout.buffer, COPY_BYTES)
            sys.stdout.buffer.flush()


@contextmanager
def _safetensors_output(files: Files, path: Path, wanted: Wanted, adding: bool) -> Iterator[dict[str, Stored]]:
    if safetensors.METADATA in wanted or not all(name.isprintable() or name.isascii() for name in wanted):
        raise CommandError(f"{path}: safetensors can't hold a tensor named {', '.join(wanted)}")
    require_writable(path)
    with ExitStack() as stack:
        with _explaining(path):
            stack.enter_context(locked(path))
            old = stack.enter_context(path.open("rb")) if path.is_file() else None
        present, metadata = safetensors.read_header(str(path), old) if old and file_size(old) else ({}, {})
        kept = {name: slot for name, slot in present.items() if name not in wanted}
        if kept and not adding:
            others = f"{len(kept)} other tensors, such as " if len(kept) > 1 else "another tensor, "
            others += next(iter(kept))
            raise CommandError(f"{path} holds {others}; to add to it use -o {path}:NAME, or delete it first")
        new = {name: safetensors.Slot.new(*tensor) for name, tensor in wanted.items()}
        header, slots = safetensors.lay_out(kept | new, metadata)
        size = len(header) + sum(slot.size for slot in slots.values())
        file = stack.enter_context(replacing(path, size, durable=bool(kept or metadata) or files.has_read(path)))
        file.write(header)
        file.flush()
        yield {name: Stored(str(path), file, slots[name].start, *tensor) for name, tensor in wanted.items()}
        if old:
            _copy_tensors(path, old, file, [(slot, slots[name]) for name, slot in kept.items()])
            old.close()


def _copy_tensors(
    path: Path, old: IO[bytes], new: IO[bytes], moves: list[tuple[safetensors.Slot, safetensors.Slot]]
) -> None:
    for before, after in moves:
        source, sink = (
            Stored.of_bytes(str(path), file, slot.start, slot.size) for file, slot in ((old, before), (new, after))
        )
        for start in range(0, before.size, COPY_BYTES):
            region = (slice(start, min(start + COPY_BYTES, before.size)),)
            sink.write(region, source.read(region))
