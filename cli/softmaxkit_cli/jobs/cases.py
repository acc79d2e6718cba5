"""`cases`: a folder of conformance cases, and the jobs file that checks a kernel's results on them."""

import itertools
import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from softmaxkit import backends, dtypes
from softmaxkit.backends.protocol import Backend
from softmaxkit.dtypes import Array
from softmaxkit.streaming import Progress
from softmaxkit.verify.conformance import cases
from softmaxkit.verify.conformance.cases import Case
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names, npy
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.ledger import Ledger, numbered
from softmaxkit_cli.jobs import trials
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.jobs.outcomes import Outcomes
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
    names_features: bool = False  # --feature was given
    seed: int = 0
    skipped: tuple[str, ...] = ()  # names, with `*`
    backend: str | None = None
    seconds: float = 10.0  # for a case

    def perform(self, files: Files, progress: Progress) -> Record:
        self._require_skipped_known()
        backend = trials.loaded(self.backend, self.seconds) if self.backend else None
        ledger, listed = Ledger(self.folder, self.command), [_listing(case) for case in self._cases()]
        if backend:
            self._require_run({case["feature"] for case in listed})
        if not listed:
            raise CommandError(f"{' and '.join(self.ops)} has no cases for {', '.join(self.features)}")
        ledger.require_own([JOBS, *(f"{case.name}/{name}" for case in self._cases() for name in _file_names(case))])
        outdated = size = 0
        for done, case in enumerate(self._cases()):
            outdated += _set_aside(ledger, f"{case.name}/{OBSERVED}")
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
        } | (self._trial(backend, ledger, progress, len(listed)) if backend else {})

    def _trial(self, backend: Backend, ledger: Ledger, progress: Progress, count: int) -> Record:
        outcomes, results, ran = Outcomes(None), [], set()
        for done, case in enumerate(self._cases(), 1):
            name = f"{case.name}/{OBSERVED}"
            if record := trials.attempt(backend, case, lambda array, name=name: ledger.write(name, _as_npy(array))):  # type: ignore[misc]
                ran.add(case.template.feature)
                outcomes.add(record | {"line": done + 1})
                results.append(
                    {"name": case.name} | {key: record[key] for key in ("status", "summary", "causes", "pattern")}
                )
            progress(done / count)
        if not results:
            raise CommandError(f"{self.backend} can take none of these cases")
        self._require_run(ran)
        summary = {key: value for key, value in outcomes.summary().items() if key != "jobs"}
        not_run = [feature for feature in self._features if feature not in ran]
        return summary | {"backend": self.backend, "results": results, "features_not_run": not_run}

    @property
    def _features(self) -> list[str]:
        """Those of the chosen ones that the chosen operations have cases for."""
        present = {case.template.feature for case in cases.cases(self.ops, self.dtypes[:1], self.features)}
        return [feature for feature in self.features if feature in present or self.names_features]

    def _require_run(self, ran: set[str]) -> None:
        """A feature that the user asked for must not count as passed without a single call."""
        if self.names_features and (missing := [feature for feature in self._features if feature not in ran]):
            why = "it can take none of their cases that --skip leaves"
            if backends.is_own(self.backend):
                why = "your own kernel gets plain rows only, and either only forward or only backward ones"
            advice = "without --backend, cases writes their inputs for a program of yours to run"
            raise CommandError(f"{self.backend} can't be run on {', '.join(missing)}: {why}; {advice}")

    def _require_skipped_known(self) -> None:
        for pattern in self.skipped:
            if not any(_is_named(case, pattern) for case in cases.cases(self.ops, self.dtypes)):
                raise CommandError(f"no case is named {pattern}; --skip takes a case's folder name, or its end, with *")

    def _cases(self) -> Iterator[Case]:
        for case in cases.cases(self.ops, self.dtypes, self.features, self.seed):
            backward = all("backward" in feature for feature in self.features)
            suits = not backends.is_own(self.backend) or trials.suits_own_kernel(case, backward)
            if suits and not any(_is_named(case, pattern) for pattern in self.skipped):
                yield case


def _is_named(case: Case, pattern: str) -> bool:
    return bool(names.matches(pattern, [case.name, case.template.name]))


def _set_aside(ledger: Ledger, name: str) -> bool:
    """An earlier kernel's result would pass for that of one which writes none. Whether there was one."""
    result = ledger.folder / name
    if ledger.may_write(name):  # it is absent, or an earlier run's own
        result.unlink(missing_ok=True)
        return False
    others = (result.with_name(numbered(result.name, number)) for number in itertools.count(1))
    result.rename(next(other for other in others if not os.path.lexists(other)))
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
    files = _input_files(case)
    for operand, array in case.inputs.items():
        yield files[operand], _as_npy(array)
    yield EXPECTED, _as_npy(case.expected())
    parameters = {
        "name": case.name,
        "feature": case.template.feature,
        "purpose": case.template.purpose,
        "seed": case.seed,
        "op": case.op,
        "direction": "backward" if "dy" in files else "forward",
        "dtype": case.dtype,
        "shape": case.template.shape,
        "options": {
            **({"axis": -1} if case.template.x else {"scale": case.inputs["q"].shape[3] ** -0.5}),
            **case.template.options,
        },
        "inputs": {
            operand: {"file": files[operand], "dtype": dtypes.name_of(array.dtype), "shape": array.shape}
            for operand, array in case.inputs.items()
        },
        "expected": EXPECTED,
        "observed": OBSERVED,
    }
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in parameters.items())
    yield PARAMETERS, f"{{\n{lines}\n}}\n".encode()


def _as_npy(array: Array) -> bytes:
    return npy.header_for(array.dtype, array.shape) + array.tobytes()
