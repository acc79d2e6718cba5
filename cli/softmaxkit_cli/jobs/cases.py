"""`cases`: a folder of conformance cases, and the jobs file that checks a kernel's results on them."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from softmaxkit import dtypes
from softmaxkit.dtypes import Array
from softmaxkit.options import Op
from softmaxkit.streaming import Progress
from softmaxkit.verify import conformance
from softmaxkit.verify.conformance import Case
from softmaxkit_cli.errors import CommandError, flags_for
from softmaxkit_cli.formats import npy, writing
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.jobs.base import Job, Record

JOBS, PARAMETERS, EXPECTED, OBSERVED = "jobs.txt", "case.json", "expected.npy", "observed.npy"
LEDGER = ".softmaxkit-cases"
LEDGER_TITLE = "# The SHA-256 of each file that softmaxkit cases wrote. It replaces no other.\n"
JOBS_TITLE = f"# Have your kernel write each case's {OBSERVED}, then run: softmaxkit batch {JOBS}\n"


@dataclass(frozen=True, kw_only=True)
class CasesJob(Job):
    command = "cases"
    folder: Path
    ops: tuple[Op, ...]
    dtypes: tuple[str, ...]
    features: tuple[str, ...]
    seed: int = 0

    def perform(self, files: Files, progress: Progress) -> Record:
        ledger, listed = Ledger(self.folder), [_listing(case) for case in self._cases()]
        ledger.require_own([JOBS, *(f"{case.name}/{name}" for case in self._cases() for name in _file_names(case))])
        outdated = 0
        for done, case in enumerate(self._cases()):
            changed = [ledger.write(f"{case.name}/{name}", content) for name, content in _contents(case)]
            outdated += any(changed) and (self.folder / case.name / OBSERVED).exists()
            progress((done + 1) / len(listed))
        ledger.write(JOBS, (JOBS_TITLE + "".join(f"{case['job']}\n" for case in listed)).encode())
        if outdated:
            files.note(f"{outdated} {OBSERVED} files are older than their inputs; run your kernel again")
        return {
            "folder": str(self.folder),
            "jobs": str(self.folder / JOBS),
            "seed": self.seed,
            "ops": list(self.ops),
            "dtypes": list(self.dtypes),
            "bytes": ledger.size,
            "cases": listed,
        }

    def _cases(self) -> Iterator[Case]:
        return conformance.cases(self.ops, self.dtypes, self.features, self.seed)


def _input_files(case: Case) -> dict[str, str]:
    return {operand: f"{operand}.npy" for operand in ("x", *case.recipe.operands)}


def _file_names(case: Case) -> list[str]:
    return [*_input_files(case).values(), EXPECTED, PARAMETERS]


def _listing(case: Case) -> Record:
    paths = {
        "grad" if operand == "dy" else operand: f"{case.name}/{name}" for operand, name in _input_files(case).items()
    }
    words = ["check", paths.pop("x"), f"{case.name}/{OBSERVED}", *flags_for(case.keywords | paths)]
    return {"name": case.name, "feature": case.recipe.feature, "purpose": case.recipe.purpose, "job": shlex.join(words)}


def _contents(case: Case) -> Iterator[tuple[str, bytes]]:
    names = _input_files(case)
    for operand, array in case.inputs.items():
        yield names[operand], _as_npy(array)
    yield EXPECTED, _as_npy(case.expected())
    parameters = {
        "name": case.name,
        "feature": case.recipe.feature,
        "purpose": case.recipe.purpose,
        "seed": case.seed,
        "op": case.options.op,
        "direction": "backward" if "dy" in names else "forward",
        "dtype": case.dtype,
        "shape": case.recipe.shape,
        "options": {"axis": -1, **case.recipe.options},
        "inputs": {
            operand: {"file": names[operand], "dtype": dtypes.name_of(array.dtype), "shape": array.shape}
            for operand, array in case.inputs.items()
        },
        "expected": EXPECTED,
        "observed": OBSERVED,
    }
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in parameters.items())
    yield PARAMETERS, f"{{\n{lines}\n}}\n".encode()


def _as_npy(array: Array) -> bytes:
    return npy.header_for(array.dtype, array.shape) + array.tobytes()


class Ledger:
    """Writes files into a folder, and remembers their contents, to tell them from the user's own or edited ones."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path, self.size = folder, folder / LEDGER, 0
        text = self.path.read_text("utf-8", "replace") if self.path.is_file() else ""
        if os.path.lexists(self.path) and not text.startswith(LEDGER_TITLE):
            raise _in_the_way(self.path)
        self.entries = set(text.splitlines(keepends=True))

    def require_own(self, names: list[str]) -> None:
        for path in dict.fromkeys((self.folder / name).parent for name in names):
            if os.path.lexists(path) and not path.is_dir():
                raise CommandError(f"{path} is not a folder; move it, or choose another folder")
        for name in names:
            if os.path.lexists(self.folder / name) and self._present(name) not in self.entries:
                raise _in_the_way(self.folder / name)

    def write(self, name: str, content: bytes) -> bool:
        """Whether the file changed. Its entry goes in first, so that an interrupted run can be repeated."""
        path, entry = self.folder / name, _entry(name, hashlib.sha256(content).hexdigest())
        self.size += len(content)
        if entry == self._present(name):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in (LEDGER_TITLE, entry):
            if line not in self.entries:
                with self.path.open("a", encoding="utf-8") as ledger:
                    ledger.write(line)
                self.entries.add(line)
        with writing.replacing(path) as file:
            file.write(content)
        return True

    def _present(self, name: str) -> str | None:
        if not (self.folder / name).is_file():
            return None
        with (self.folder / name).open("rb") as file:
            return _entry(name, hashlib.file_digest(file, "sha256").hexdigest())


def _entry(name: str, digest: str) -> str:
    return f"{digest}  {name}\n"


def _in_the_way(path: Path) -> CommandError:
    return CommandError(f"{path} was not written by softmaxkit cases, or was edited; move it, or choose another folder")
