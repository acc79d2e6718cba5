"""JSON: nested lists, an object of them, Polygraphy's inputs and results, or the index of a sharded model."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import IO, Any

from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import npy, safetensors, text
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored
from softmaxkit_cli.formats.workspace import Workspace


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    content = None if label.endswith(".index.json") else text.decoded(label, file)
    if content is None or '"weight_map"' in content:
        return safetensors.read_index(files, label, file)
    if "{" not in content:
        return text.read(files, label, file)
    text.require_few(label, "values", sum(map(content.count, ",[{")))
    try:
        found = dict(_tensors(json.loads(content, parse_float=str), ()))  # as text, to keep their digits
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{label} is no valid JSON: {error}") from error
    except (LookupError, TypeError) as error:
        raise CommandError(f"{label} is not laid out as Polygraphy's results are") from error
    opening = {name: cache(partial(_stored, files, f"{label}:{name}", value)) for name, value in found.items()}
    kind = "Polygraphy" if any(isinstance(value, str) for value in found.values()) else text.FORMAT
    return Catalogue(kind, {name: Member.opened_by(opener) for name, opener in opening.items()})


def _tensors(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each is a list, or the base64 of a .npy. A runner or an iteration is named only if there are several."""
    if isinstance(value, dict) and "lst" in value:
        for runner, iterations in value["lst"]:
            outputs = [iteration["outputs"] for iteration in iterations]
            yield from _tensors(outputs, (runner,) * (len(value["lst"]) > 1))
    elif isinstance(value, dict) and "polygraphy_class" in value:
        yield ".".join(path), value.get("values", value)["array"]
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _tensors(inner, (*path, name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for number, inner in enumerate(value):
            yield from _tensors(inner, (*path, *[str(number)] * (len(value) > 1)))
    elif isinstance(value, list) and value:
        yield ".".join(path), value


def _stored(files: Workspace, label: str, value: Any) -> Stored:
    if not isinstance(value, str):
        return text.parsed(files, label, json.dumps(value))
    try:
        content = base64.b64decode(value)
    except ValueError as error:
        raise CommandError(f"{label} is damaged: {error}") from error
    file, start = files.unpack(label, io.BytesIO(content), len(content))
    stored = npy.describe(label, file, content[: npy.START_BYTES])
    return replace(stored, offset=start + stored.offset).checked()
