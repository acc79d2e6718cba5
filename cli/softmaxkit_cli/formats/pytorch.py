"""PyTorch's .pt and .pth, through its weights-only loader, which runs no code from the file."""

import io
import pickle
import warnings
import zipfile
from dataclasses import replace
from functools import cache, partial
from typing import IO, Any

import numpy as np

from softmaxkit import arrays, imports
from softmaxkit.errors import InputError
from softmaxkit.quantised import Coding
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored, data_offset
from softmaxkit_cli.formats.workspace import Workspace

MOST_VISITED = 1_000_000  # values in the file's dicts and lists
MOST_COPIED = 1 << 32  # bytes of a tensor that doesn't lie compact in the file
SAFE_PROTOCOLS = (2, 3)  # The weights-only loader lacks the opcodes of the other pickle protocols.
# The format before PyTorch 1.6 starts with a pickle of this number.
LEGACY_MAGIC, LEGACY_MAGIC_BYTES = (0x1950A86A20F9469CFC6C).to_bytes(10, "little"), 32
RESAVE = "where its code is, load it and save only tensors: torch.save(model.state_dict(), 'weights.pt')"


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    if not isinstance(file.name, str):
        raise CommandError(f"{label}: a PyTorch file can't be read from a pipe; name the file")
    found, numbers = _tensors(label, _loaded(label, file, file.name))
    records = [one for one in zipfile.ZipFile(file).infolist() if "/data/" in one.filename and one.file_size]
    sizes = {} if _compressed_bytes(file) else {data_offset(file, one): one.file_size for one in records}
    # The loader maps the whole file, so its storages lie as far apart as their records.
    addresses = [one.untyped_storage().data_ptr() for one in found.values() if _is_dense(one) and one.numel()]
    start = min(addresses, default=0) - min(sizes, default=0)

    def stored(name: str) -> Stored:
        tensor, own = found[name], f"{label}:{name}" if name else label
        if _is_dense(tensor) and not (tensor.is_quantized or tensor.is_neg()):
            storage, fortran = tensor.untyped_storage(), not tensor.is_contiguous()
            is_compact = not fortran or tensor.permute(*reversed(range(tensor.ndim))).is_contiguous()
            if (
                is_compact
                and sizes.get(storage.data_ptr() - start) == storage.nbytes()
                and len(set(addresses)) == len(sizes)
            ):
                dtype = arrays.part("pytorch").numpy_dtype(own, tensor)
                return Stored(own, file, tensor.data_ptr() - start, dtype, tuple(tensor.shape), fortran).checked()
        return _copied(files, own, tensor)

    def plain(name: str) -> Stored:
        values = np.array(numbers[name])
        return files.store(f"{label}:{name}", values.astype(float) if values.dtype.hasobject else values)

    entries = {name: Member.opened_by(cache(partial(stored, name))) for name in found}
    scalars = {name: Member.opened_by(cache(partial(plain, name))) for name in numbers}
    return Catalogue("PyTorch", entries, scalars=scalars)


def from_bytes(files: Workspace, label: str, content: bytes) -> Stored:
    """Return the one tensor of a .pt file that is held in memory."""
    if not arrays.is_torch(tensor := _loaded(label, io.BytesIO(content), None)):
        raise CommandError(f"{label} holds no tensor")
    return _copied(files, label, tensor)


def _compressed_bytes(file: IO[bytes]) -> int:
    """PyTorch compresses nothing, but an archiver may have. Mapped into memory, such a record would be garbage."""
    return sum(one.file_size for one in zipfile.ZipFile(file).infolist() if one.compress_type != zipfile.ZIP_STORED)


def _loaded(label: str, file: IO[bytes], path: str | None) -> Any:
    torch = imports.load_extra("torch", "torch", f"reading {label}")
    try:
        compressed = _compressed_bytes(file)
    except zipfile.BadZipFile as error:
        file.seek(0)
        if (start := file.read(LEGACY_MAGIC_BYTES)).startswith(b"PK"):
            raise CommandError(f"{label} is truncated or damaged: {error}") from error
        if LEGACY_MAGIC in start:
            raise _needs_full_loader(label, "is in PyTorch's format before 1.6") from error
        raise CommandError(f"{label} is not a file that torch.save wrote; save its tensors with that") from error
    if compressed > MOST_COPIED:
        raise CommandError(f"{label} is compressed, and holds more than 4 GiB; load it and save it again")
    try:
        file.seek(0)
        with warnings.catch_warnings(action="ignore"):
            mapped = path is not None and not compressed
            return torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if (protocol := _pickle_protocol(file)) not in SAFE_PROTOCOLS:
            raise _needs_full_loader(label, f"was saved with pickle_protocol={protocol or '0 or 1'}") from error
        raise CommandError(
            f"{label} holds Python objects other than tensors, which are never loaded; {RESAVE}. "
            "For NumPy arrays, use np.savez"
        ) from error
    except Exception as error:  # the loader has no error type of its own
        what = f"is a TorchScript program; {RESAVE}" if "TorchScript" in str(error) else f"is damaged: {error}"
        raise CommandError(f"{label} {what}".splitlines()[0]) from error


def _pickle_protocol(file: IO[bytes]) -> int:
    """A pickle starts with the opcode PROTO and its protocol's number, or with neither before protocol 2."""
    archive = zipfile.ZipFile(file)
    with archive.open(next(name for name in archive.namelist() if name.endswith("data.pkl"))) as pickled:
        start = pickled.read(2)
    return start[-1] if start.startswith(pickle.PROTO) else 0


def _needs_full_loader(label: str, reason: str) -> CommandError:
    return CommandError(
        f"{label} {reason}, which PyTorch's safe loader can't read. Its full loader can run code from the file, so "
        f"only if you trust it, save it again: torch.save(torch.load({label!r}, weights_only=False), 'new.pt')"
    )


def _tensors(label: str, loaded: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tensors, and the plain numbers and lists of them. Nested names are joined with dots."""
    found: dict[str, Any] = {}
    pending = [("", loaded)]
    for visited, (name, value) in enumerate(pending):
        if visited > MOST_VISITED or len(name) > 10_000:
            raise CommandError(f"{label} holds more than {MOST_VISITED:,} values, or holds itself")
        listed = value if isinstance(value, list | tuple) and value else [value]
        if arrays.is_torch(value) or all(isinstance(one, int | float) for one in listed):
            if name in found:
                raise CommandError(f"{label} has two tensors named {name}, once nested names are joined with dots")
            found[name] = value
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}.{key}" if name else str(key), one) for key, one in items if not isinstance(one, str)]
    tensors = {name: value for name, value in found.items() if arrays.is_torch(value)}
    return tensors, {name: value for name, value in found.items() if name not in tensors}


def _is_dense(tensor: Any) -> bool:
    return str(tensor.layout) == "torch.strided" and not (tensor.is_nested or tensor.is_meta)


def _copied(files: Workspace, label: str, tensor: Any) -> Stored:
    if tensor.numel() * tensor.element_size() > MOST_COPIED:
        raise CommandError(f"{label} is a view of more than 4 GiB; save it with .contiguous()")
    try:
        if tensor.is_quantized and "per_tensor" in str(tensor.qscheme()):
            codes = files.store(label, arrays.to_numpy(label, tensor.int_repr()))
            return replace(codes, coding=Coding.checked(tensor.q_scale(), tensor.q_zero_point(), codes.dtype))
        return files.store(label, arrays.to_numpy(label, tensor.dequantize() if tensor.is_quantized else tensor))
    except InputError as error:
        raise CommandError(error.reason) from error
