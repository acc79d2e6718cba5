"""`audit`: a verdict on every softmax of an ONNX model."""

import importlib.util
from dataclasses import replace
from typing import cast

from softmaxkit import imports
from softmaxkit.streaming import Progress
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.jobs.audit_settings import ENGINES, AuditSettings
from softmaxkit_cli.records import Record


class AuditJob(AuditSettings):
    def perform(self, files: Files, progress: Progress) -> Record:
        candidates = [self.engine] if self.engine else ENGINES
        installed = [name for name in candidates if all(map(importlib.util.find_spec, ("onnx", name)))]
        if not installed:
            wanted, other = (
                (self.engine, *(name for name in ENGINES if name != self.engine)) if self.engine else ENGINES
            )
            ways = f"To use {wanted}: {imports.install_advice(wanted)}. To use {other} instead"
            ways += f", with --backend {other}" * bool(self.engine) + f": {imports.install_advice(other)}"
            raise CommandError(f"audit needs {self.engine or 'an engine'} to run the model. {ways}")
        if installed[0] != candidates[0]:
            files.note("ONNX Runtime is not installed, so OpenVINO ran the model")
        auditing = imports.load_extra(f"{__package__}.auditing", installed[0], "audit")
        return cast(Record, auditing.audited(replace(self, engine=installed[0]), files, progress))
