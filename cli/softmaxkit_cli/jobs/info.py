"""`info`: a file's tensors and metadata."""

from dataclasses import dataclass

from softmaxkit import dtypes, inspection
from softmaxkit.streaming import Limits, Progress, part_of
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName, natural_order
from softmaxkit_cli.jobs.base import Job
from softmaxkit_cli.jobs.gaps import Gaps
from softmaxkit_cli.records import Record


@dataclass(frozen=True, kw_only=True)
class InfoJob(Job):
    command = "info"
    file: TensorName
    stats: bool = False
    limits: Limits = Limits()  # noqa: RUF009 (immutable)

    @property
    def reads(self) -> list[TensorName]:
        return [self.file]

    def perform(self, files: Files, progress: Progress) -> Record:
        catalogue = files.catalogue(self.file.path, raw=bool(self.file.dtype))
        named = list(catalogue.entries) != [""]
        everything = [
            self.file._replace(name=name if named else None) for name in sorted(catalogue.entries, key=natural_order)
        ]
        chosen = list(files.select(self.file)) if self.file.name else everything
        tensors, gaps = [], Gaps(len(chosen))
        for done, name in enumerate(chosen):
            with gaps.sparing(name.name):
                dtype, shape = files.entry(name).describe()
                report = part_of(progress, done, len(chosen))
                stats = self._statistics(files, name, report) if self.stats and dtype in dtypes.BY_NAME else None
                tensors.append({"name": name.name, "dtype": dtype, "shape": list(shape), "stats": stats})
        files.finish_reading()
        return {
            "file": str(self.file.path or "stdin"),
            "format": catalogue.format,
            "metadata": catalogue.metadata,
            "tensors": tensors,
            "left_out": gaps.left_out,
        }

    def _statistics(self, files: Files, name: TensorName, progress: Progress) -> Record:
        source = files.tensor(name)
        found = inspection.statistics(source, self.limits, progress)
        kind, axes = inspection.guess_kind(source, found)
        has_finite = found.least <= found.most
        return {
            "min": found.least if has_finite else None,
            "max": found.most if has_finite else None,
            "mean": found.mean if has_finite else None,
            "nan": found.nans,
            "positive_inf": found.positive_infinities,
            "negative_inf": found.negative_infinities,
            "looks_like": kind,
            "axes": axes,
        }
