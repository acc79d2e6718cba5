"""`--save-repro`: a folder with a few failing rows, and the command that checks them."""

import dataclasses
import itertools
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from softmaxkit import tiles
from softmaxkit.operands import OPERANDS
from softmaxkit.options import Options
from softmaxkit.verify.check.checking import Check
from softmaxkit.verify.check.reproduction import Reproduction
from softmaxkit.verify.records import Verdict
from softmaxkit.verify.tolerance import Tolerance
from softmaxkit_cli.errors import CommandError, flags_for
from softmaxkit_cli.formats import writing
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.ledger import Ledger, numbered
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.records import Record

TENSORS, SCRIPT = "repro.safetensors", "repro.sh"


def save(files: Files, folder: Path, check: Check, verdict: Verdict) -> Record:
    if folder.exists() and not folder.is_dir():
        raise CommandError(f"{folder} is not a folder; give --save-repro another name")
    folder.mkdir(parents=True, exist_ok=True)
    ledger, found = Ledger(folder, "check"), check.reproduction(verdict.failing_rows)
    tensors, script = _free_names(files, ledger)
    path = folder / tensors
    path.unlink(missing_ok=True)  # an earlier one may hold other operands
    wanted = {name: (source.dtype, source.shape) for name, source in found.tensors.items()}
    with writing.output(files, TensorName(path), wanted) as sinks:
        for name, source in found.tensors.items():
            for region in tiles.scan(source):
                sinks[name].write(region, source.read(region))
    ledger.adopt(tensors)
    lines = ["#!/bin/sh", f"# The rows that start at {', '.join(str(list(row)) for row in found.rows)}."]
    lines += [f"# In the whole tensor, the cause was {cause.id}: {cause.summary}." for cause in verdict.causes[:1]]
    lines += ['cd "$(dirname "$0")" || exit 2', f'exec {_command(Path(tensors), found, check.walk.tolerance)} "$@"', ""]
    ledger.write(script, "\n".join(lines).encode())
    rows = [list(row) for row in found.rows]
    return {
        "folder": str(folder),
        "rows": rows,
        "script": str(folder / script),
        "command": _command(path, found, check.walk.tolerance),
    }


def _free_names(files: Files, ledger: Ledger) -> tuple[str, str]:
    """The usual ones, or numbered ones if those belong to the user's files or to an input."""
    pairs = ((numbered(TENSORS, number), numbered(SCRIPT, number)) for number in itertools.count())
    return next(
        pair for pair in pairs if all(map(ledger.may_write, pair)) and not files.has_read(ledger.folder / pair[0])
    )


def check_words(tensors: Mapping[str, str], keywords: Mapping[str, object]) -> list[str]:
    """The command that checks a problem, from its tensors' names."""
    command, arguments = (
        ("check-attention", ("q", "k", "v", "observed")) if "q" in tensors else ("check", ("x", "observed"))
    )
    flags = {
        OPERANDS[key].keyword if key in OPERANDS else key: name for key, name in tensors.items() if key not in arguments
    }
    return [command, *(tensors[key] for key in arguments), *flags_for({**keywords, **flags})]


def _command(path: Path, found: Reproduction, tolerance: Tolerance) -> str:
    keywords = _changed(found.options, Options(axis=(1,))) | _stated(tolerance)
    if "dy" in found.tensors and found.options.operation.from_output:
        keywords["from_logits"] = found.options.from_logits
    if "q" in found.tensors:
        keywords = {name: value for name, value in keywords.items() if name != "axis"} | {"scale": found.options.scale}
    return shlex.join(["softmaxkit", *check_words({name: f"{path}:{name}" for name in found.tensors}, keywords)])


def _stated(tolerance: Tolerance) -> dict[str, object]:
    """The rows are saved as floats, so the steps of codes and digits become tolerances."""
    stated = _changed(replace(tolerance, found=None, printed=None), Tolerance())
    if found := tolerance.found:
        return ({"atol": found.floor} if found.is_uniform else {"rtol": 2 * found.eps}) | stated
    return stated


def _changed(settings: Options | Tolerance, usual: Options | Tolerance) -> dict[str, object]:
    return {name: value for name, value in dataclasses.asdict(settings).items() if value != getattr(usual, name)}
