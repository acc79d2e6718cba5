"""`cases`: a folder of conformance cases, and the jobs file that checks a kernel's results on them."""

import itertools
import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from softmaxkit import dtypes
from softmaxkit.dtypes import Array
from softmaxkit.streaming import Progress
from softmaxkit.verify.conformance import cases
from softmaxkit.verify.conformance.cases import Case
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import npy
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.ledger import Ledger, numbered
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.jobs.repro import check_words
from softmaxkit_cli.records import Record

JOBS, PARAMETERS, EXPECTED, OBSERVED = "jobs.txt", "case.json", "expected.npy", "observed.npy"
JOBS_TITLE = f"# Have your kernel write each case's {OBSERVED}, then run: softmaxkit batch {JOBS}\n"


@dataclass(frozen=True, kw_only=True)
class CasesJob(Job):
    command = "cases"
    folder: Path
    ops: tuple[str, ...]
    dtypes: tuple[str, ...]
    features: tuple[str, ...]
    seed: int = 0

    def perform(self, files: Files, progress: Progress) -> Record:
        ledger, listed = Ledger(self.folder, self.command), [_listing(case) for case in self._cases()]
        if not listed:
            raise CommandError(f"{' and '.join(self.ops)} has no cases for {', '.join(self.features)}")
        ledger.require_own([JOBS, *(f"{case.name}/{name}" for case in self._cases() for name in _file_names(case))])
        outdated = size = 0
        for done, case in enumerate(self._cases()):
            outdated += _set_aside(self.folder / case.name / OBSERVED)
            size += sum(ledger.write(f"{case.name}/{name}", content) for name, content in _contents(case))
            progress((done + 1) / len(listed))
        size += ledger.write(JOBS, (JOBS_TITLE + "".join(f"{case['job']}\n" for case in listed)).encode())
        if outdated:
            files.note(
                f"set {outdated} earlier results aside, as {numbered(OBSERVED, 1)} and on; run your kernel again"
            )
        return {
            "folder": str(self.folder),
            "jobs": str(self.folder / JOBS),
            "parameters": PARAMETERS,
            "observed": OBSERVED,
            "seed": self.seed,
            "ops": list(self.ops),
            "dtypes": list(self.dtypes),
            "bytes": size,
            "cases": listed,
        }

    def _cases(self) -> Iterator[Case]:
        return cases.cases(self.ops, self.dtypes, self.features, self.seed)


def _set_aside(result: Path) -> bool:
    """An earlier kernel's result would pass for that of one which writes none. Whether there was one."""
    if not os.path.lexists(result):
        return False
    names = (result.with_name(numbered(result.name, number)) for number in itertools.count(1))
    result.rename(next(name for name in names if not os.path.lexists(name)))
    return True


def _input_files(case: Case) -> dict[str, str]:
    return {operand: f"{operand}.npy" for operand in case.makers}


def _file_names(case: Case) -> list[str]:
    return [*_input_files(case).values(), EXPECTED, PARAMETERS]


def _listing(case: Case) -> Record:
    paths = {operand: f"{case.name}/{name}" for operand, name in _input_files(case).items()}
    words = check_words(paths | {"observed": f"{case.name}/{OBSERVED}"}, case.keywords)
    return {
        "name": case.name,
        "feature": case.template.feature,
        "purpose": case.template.purpose,
        "job": shlex.join(words),
    }


def _contents(case: Case) -> Iterator[tuple[str, bytes]]:
    names = _input_files(case)
    for operand, array in case.inputs.items():
        yield names[operand], _as_npy(array)
    yield EXPECTED, _as_npy(case.expected())
    parameters = {
        "name": case.name,
        "feature": case.template.feature,
        "purpose": case.template.purpose,
        "seed": case.seed,
        "op": case.op,
        "direction": "backward" if "dy" in names else "forward",
        "dtype": case.dtype,
        "shape": case.template.shape,
        "options": {
            **({"axis": -1} if case.template.x else {"scale": case.inputs["q"].shape[3] ** -0.5}),
            **case.template.options,
        },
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
