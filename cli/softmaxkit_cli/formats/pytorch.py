"""PyTorch's .pt and .pth, through its weights-only loader, which runs no code from the file."""

import pickle
import warnings
import zipfile
from dataclasses import replace
from functools import cache, partial
from typing import IO, Any

from softmaxkit import arrays, imports
from softmaxkit.errors import InputError
from softmaxkit.quantised import Coding
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored, data_offset
from softmaxkit_cli.formats.workspace import Workspace

MOST_VISITED = 1_000_000  # values in the file's dicts and lists
MOST_COPIED = 1 << 32  # bytes of a tensor that doesn't lie compact in the file
SAFE_PROTOCOLS = (2, 3)  # The weights-only loader lacks the opcodes of the other pickle protocols.
RESAVE = "where its code is, load it and save only tensors: torch.save(model.state_dict(), 'weights.pt')"


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    found = _tensors(label, _loaded(label, file))
    records = [one for one in zipfile.ZipFile(file).infolist() if "/data/" in one.filename and one.file_size]
    sizes = {data_offset(file, one): one.file_size for one in records if one.compress_type == zipfile.ZIP_STORED}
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

    return Catalogue("PyTorch", {name: Member.opened_by(cache(partial(stored, name))) for name in found})


def _loaded(label: str, file: IO[bytes]) -> Any:
    torch = imports.load_extra("torch", "torch", f"reading {label}")
    if not isinstance(file.name, str):
        raise CommandError(f"{label}: a PyTorch file can't be read from a pipe; name the file")
    if not zipfile.is_zipfile(file):
        raise _needs_full_loader(label, "is truncated, or in PyTorch's format before 1.6")
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(file.name, map_location="cpu", weights_only=True, mmap=True)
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


def _tensors(label: str, loaded: Any) -> dict[str, Any]:
    """Nested names are joined with dots."""
    found, pending = {}, [("", loaded)]
    for visited, (name, value) in enumerate(pending):
        if visited > MOST_VISITED or len(name) > 10_000:
            raise CommandError(f"{label} holds more than {MOST_VISITED:,} values, or holds itself")
        if arrays.is_torch(value):
            if name in found:
                raise CommandError(f"{label} has two tensors named {name}, once nested names are joined with dots")
            found[name] = value
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [
                (f"{name}.{key}" if name else str(key), one)
                for key, one in items
                if not isinstance(one, int | float | str)
            ]
    return found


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
