"""`backends`: which engines can run here."""

from dataclasses import dataclass

from softmaxkit import backends
from softmaxkit.errors import SoftmaxkitError
from softmaxkit.streaming import Progress
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.records import Record


@dataclass(frozen=True, kw_only=True)
class BackendsJob(Job):
    command = "backends"

    def perform(self, files: Files, progress: Progress) -> Record:
        return {"backends": [_describe(name) for name in backends.BACKENDS]}


def _describe(name: str) -> Record:
    try:
        version, reason = backends.load(name).version(), None
    except SoftmaxkitError as error:
        version, reason = None, str(error)
    return {
        "name": name,
        "available": reason is None,
        "version": version,
        "reason": reason,
        **backends.BACKENDS[name]._asdict(),
    }
