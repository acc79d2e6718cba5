"""`audit`: a verdict on every softmax of an ONNX model."""

import importlib.util

from softmaxkit.streaming import Progress
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.jobs.audit_settings import AuditSettings
from softmaxkit_cli.records import Record


class AuditJob(AuditSettings):
    def perform(self, files: Files, progress: Progress) -> Record:
        if not all(map(importlib.util.find_spec, ("onnx", self.engine))):
            raise CommandError(f"audit needs the {self.engine} extra: pip install onnx {self.engine}")
        from softmaxkit_cli.jobs.auditing import audited

        return audited(self, files, progress)
