"""Which tensors `diff` compares: those of two files, patterns or folders, matched by name."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.folders import files_under
from softmaxkit_cli.formats.names import TensorName, matches, natural_order

SINGLE, SEVERAL = (".npy", ".pb"), (".safetensors", ".npz", ".pt", ".pth")


class Partners(NamedTuple):
    label: str
    a: TensorName | None
    b: TensorName | None


def is_folder(name: TensorName) -> bool:
    return name.path is not None and name.path.is_dir()


def pair_up(files: Files, a: TensorName, b: TensorName) -> list[Partners]:
    """In natural order. A name or pattern on one side also serves a side with several tensors and no name."""
    a, b = _with_name_of(files, a, b), _with_name_of(files, b, a)
    if not (_is_several(files, a) or _is_several(files, b)):
        (first,), (second,) = files.select(a), files.select(b)
        pairs = [Partners(first.name or str(first), first, second)]
        if a.name is None and b.name is None and first.name and second.name:
            pairs += _plain_numbers(files, first, second)
        return pairs
    by_stars = a.is_pattern and b.is_pattern and not (is_folder(a) or is_folder(b))
    if by_stars and (a.name or "").count("*") != (b.name or "").count("*"):
        raise CommandError(f"{b}: tensors are paired by *, so it needs as many as {a}")
    left, right = (_listing(files, side, other, by_stars) for side, other in ((a, b), (b, a)))
    pairs = [
        Partners(left.get(key, right.get(key, ("",)))[0], _tensor(left, key), _tensor(right, key))
        for key in left | right
    ]
    return sorted(pairs, key=lambda pair: natural_order(pair.label))


def _plain_numbers(files: Files, *tensors: TensorName) -> list[Partners]:
    """Pair up what two files of one tensor each hold beside it, such as a loss."""
    left, right = (
        {name: TensorName(one.path, name) for name in files.catalogue(one.path).scalars if name != one.name}
        for one in tensors
    )
    return [Partners(name, left.get(name), right.get(name)) for name in left | right]


_Listing = dict[object, tuple[str, TensorName]]  # by what they are matched by: a label, and the tensor


def _tensor(listing: _Listing, key: object) -> TensorName | None:
    return listing[key][1] if key in listing else None


def _names_in(files: Files, name: TensorName) -> list[str]:
    """Those of its tensors and its plain numbers."""
    catalogue = files.catalogue(name.path, raw=bool(name.dtype))
    return [*catalogue.entries, *catalogue.scalars]


def _is_several(files: Files, name: TensorName) -> bool:
    if is_folder(name) or name.is_pattern or name.name is not None:
        return is_folder(name) or name.is_pattern
    catalogue = files.catalogue(name.path, raw=bool(name.dtype))
    return len(catalogue.entries or catalogue.scalars) != 1


def _with_name_of(files: Files, name: TensorName, other: TensorName) -> TensorName:
    borrows = name.name is None and other.name is not None and _is_several(files, name)
    return name._replace(name=other.name) if borrows else name


def _listing(files: Files, side: TensorName, other: TensorName, by_stars: bool) -> _Listing:
    if side.path and is_folder(side):
        found = _in_folder(files, side.path, side, other)
        kept = matches(side.name, found) if side.name else found
        if not kept:
            raise CommandError(f"{side} holds no tensors; raw dumps need their type, as in {side.path}@f32")
        return {label: (label, found[label]) for label in kept}
    if side.name is not None:
        return {stars if by_stars else one.name: (one.name or "", one) for one, stars in files.select(side).items()}
    names = _names_in(files, side)
    if not any(names):
        raise CommandError(
            f"{side} has no named tensors to match with those of {other}; name one, as in {other.path}:NAME"
        )
    return {name: (name, side._replace(name=name)) for name in names}


def _in_folder(files: Files, folder: Path, side: TensorName, other: TensorName) -> dict[str, TensorName]:
    """By path without the extension and, in a file of several, the tensor's name."""
    found: dict[str, TensorName] = {}
    skipped = []
    for path in files_under(folder):
        relative, extension = path.relative_to(folder), path.suffix.lower()
        # A link that leads nowhere counts if it may stand for tensors: reading it then says what is wrong.
        lost = not path.exists() and other.path is not None and os.path.lexists(other.path / relative)
        if extension not in SINGLE + SEVERAL and not (lost or (side.dtype and path.is_file())):
            skipped.append(relative)
            continue
        stem, whole, names = relative.with_suffix("").as_posix(), side._replace(path=path, name=None), [""]
        if extension in SEVERAL:
            with Files() as own, suppress(CommandError, OSError):
                names = _names_in(own, whole)
        for name in names:
            label = f"{stem}:{name}" if len(names) > 1 else stem
            if label in found:
                raise CommandError(f"{found[label]} and {path} would both be matched as {label}; rename one")
            found[label] = whole._replace(name=name if name or len(names) > 1 else None)
    if skipped:
        files.note(f"{folder}: left out {len(skipped):,} of its files as no tensors, such as {skipped[0]}")
    return found
