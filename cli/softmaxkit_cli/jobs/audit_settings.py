"""What an audit is asked to do. It is apart from the work, which needs the onnx package."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from softmaxkit.streaming import Limits
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.jobs.base import Job

Engine = Literal["onnxruntime", "openvino"]
ENGINES: tuple[Engine, ...] = get_args(Engine)


@dataclass(frozen=True, kw_only=True)
class AuditSettings(Job):
    command = "audit"
    model: Path
    inputs: TensorName | None = None
    dimensions: Mapping[str, int] = field(default_factory=dict)
    seed: int = 0
    engine: Engine | None = None  # None takes the first of ENGINES that is installed.
    against: TensorName | None = None
    save: Path | None = None
    report: Path | None = None
    limits: Limits = Limits()  # noqa: RUF009 (immutable)

    @property
    def reads(self) -> list[TensorName]:
        """With the files beside the model that start with its name, where exporters put large weights."""
        beside = sorted(self.model.parent.glob("*")) if self.model.is_file() else []
        weights = [path for path in beside if path.name.startswith(self.model.name) and path != self.model]
        return [*map(TensorName, [self.model, *weights]), *filter(None, [self.inputs, self.against])]

    @property
    def writes(self) -> list[TensorName]:
        return [TensorName(path) for path in (self.report, self.save) if path]
