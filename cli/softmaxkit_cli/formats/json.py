"""JSON: nested lists, an object of them, Polygraphy's inputs and results, or the index of a sharded model."""

import base64
import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import IO, Any, NamedTuple

from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import npy, pytorch, safetensors, text
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored, file_size, require_few_json_values
from softmaxkit_cli.formats.workspace import Workspace

MOST_VALUES = 10_000_000  # In a JSON object. Any of them may become a Python object, of some 70 bytes.
LISTED = "\0"  # The key of the object that stands in for a list of numbers. A text file can't hold it.
# A string, or a run that starts like nested lists of numbers and ends at the last bracket before anything else.
_STRING_OR_NUMBERS = re.compile(r'"(?:[^"\\]++|\\.)*+"|\[[\s\[]*+[-0-9NI][-+.0-9eE\s,\[\]NaInfity]*(?<=\])')


class Numbers(NamedTuple):
    """A number or nested lists of them, as text: their digits matter, and Python's floats take ten times the room."""

    text: str


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    if label.endswith(".index.json"):
        return safetensors.read_index(files, label, file)
    content = text.decoded(label, file)
    if "{" not in content:
        return Catalogue(text.FORMAT, {"": text.member(files, label, content, is_json=True)})
    require_few_json_values(label, file, 0, file_size(file), MOST_VALUES)
    try:
        document = _parsed(content)
        if _is_index(document):
            return safetensors.read_index(files, label, file)
        found = _unique(list(_tensors(document, ())))
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{label} is no valid JSON: {error}") from error
    except (LookupError, TypeError) as error:
        raise CommandError(f"{label} is not laid out as Polygraphy's results are") from error
    entries, scalars = {}, {}
    for name, value in found.items():
        if isinstance(value, dict):
            entries[name] = Member.opened_by(cache(partial(_encoded, files, f"{label}:{name}", value)))
        elif value.text.startswith("["):
            entries[name] = text.member(files, f"{label}:{name}", value.text, is_json=True)
        else:
            scalars[name] = text.member(files, f"{label}:{name}", value.text, is_json=True)
    kind = "Polygraphy" if any(isinstance(value, dict) for value in found.values()) else text.FORMAT
    return Catalogue(kind, entries, scalars=scalars)


def _parsed(content: str) -> Any:
    """Return the document, with `Numbers` in place of each number and each list of them."""
    lists: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        if found[0].startswith('"') or found[0].count("[") != found[0].count("]"):
            return found[0]
        lists.append(found[0])
        return json.dumps({LISTED: str(len(lists) - 1)}) + "\n" * found[0].count("\n")

    def restored(pairs: list[tuple[str, Any]]) -> Any:
        return Numbers(lists[int(pairs[0][1])]) if pairs and pairs[0][0] == LISTED else _unique(pairs)

    numbers = dict.fromkeys(("parse_float", "parse_int", "parse_constant"), Numbers)
    return json.loads(_STRING_OR_NUMBERS.sub(set_aside, content), object_pairs_hook=restored, **numbers)  # type: ignore[arg-type]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"two values are both named {name!r}")
        found[name] = value
    return found


def _is_index(document: Any) -> bool:
    shards = document.get("weight_map") if isinstance(document, dict) else None
    return (
        isinstance(shards, dict)
        and "polygraphy_class" not in shards
        and {type(one) for one in shards.values()} == {str}
    )


def _tensors(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Numbers | dict[str, Any]]]:
    """Yield `Numbers`, and Polygraphy's objects. A runner or an iteration is named only if there are several."""
    if isinstance(value, Numbers):
        yield ".".join(path), value
    elif isinstance(value, dict) and isinstance(value.get("lst"), list):
        for runner, iterations in value["lst"]:
            outputs = [iteration["outputs"] for iteration in iterations]
            yield from _tensors(outputs, (runner,) * (len(value["lst"]) > 1))
    elif isinstance(value, dict) and "polygraphy_class" in value:
        yield ".".join(path), dict(value.get("values", value))
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _tensors(inner, (*path, name))
    elif isinstance(value, list) and any(isinstance(one, dict) for one in value):
        for number, inner in enumerate(value):
            yield from _tensors(inner, (*path, *[str(number)] * (len(value) > 1)))
    elif isinstance(value, list) and value:  # It holds null, true or strings. The reader of text takes or names them.
        yield ".".join(path), Numbers(_as_text(value))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    return value.text if isinstance(value, Numbers) else json.dumps(value, default=str)


def _encoded(files: Workspace, label: str, value: dict[str, Any]) -> Stored:
    """Polygraphy holds a NumPy array as the base64 of a .npy file, and a PyTorch tensor as that of a .pt file."""
    try:
        content = base64.b64decode(value["tensor" if "tensor" in value else "array"])
    except (ValueError, TypeError, KeyError) as error:
        raise CommandError(f"{label} is damaged, or holds no array: {error}") from error
    if "tensor" in value:
        return pytorch.from_bytes(files, label, content)
    file, start = files.unpack(label, io.BytesIO(content), len(content))
    stored = npy.describe(label, file, content[: npy.START_BYTES])
    return replace(stored, offset=start + stored.offset).checked()
