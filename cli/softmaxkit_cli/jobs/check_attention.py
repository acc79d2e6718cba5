"""`check-attention`: `check`, on Q, K, V and the output."""

from dataclasses import dataclass, replace

from softmaxkit import dtypes
from softmaxkit.verify.attention.checking import AttentionCheck
from softmaxkit.verify.attention.heads import Packing, inputs_of
from softmaxkit_cli.errors import naming
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import Captures, TensorName
from softmaxkit_cli.jobs.check import CheckJob, Pair, partner
from softmaxkit_cli.jobs.request import Opened, describe
from softmaxkit_cli.records import Record


@dataclass(frozen=True, kw_only=True)
class AttentionJob(CheckJob):
    """`x` is Q."""

    command = "check-attention"
    k: TensorName
    v: TensorName
    lse: TensorName | None
    packing: Packing
    scale: float | None

    @property
    def reads(self) -> list[TensorName]:
        return [*super().reads, self.k, self.v, *filter(None, [self.lse])]

    def _open(self, files: Files, x: TensorName, captures: Captures) -> Pair:
        given = {"k": self.k, "v": self.v, "observed": self.observed, "lse": self.lse, "rows": self.rows}
        names = {"q": x} | {key: partner(files, name, x, captures) for key, name in given.items() if name}
        names["observed"] = files.shaped_like(names["observed"], files, x)
        tensors = {key: files.tensor(name) if key == "rows" else files.numbers(name) for key, name in names.items()}
        names |= {operand: name.filled(captures) for operand, name in self.request.operands.items()}
        with naming(names | {"x": x}):
            operands = self.request.read_operands(files, names, lambda: inputs_of(tensors, self.packing).shape)
            check = AttentionCheck(self.request.options, tensors | operands, self.packing, self.scale, self.tolerance)
        self.request.note_placements(files, names, operands, check.walk.judge.sources)
        return Pair(check, names | {"x": x}, described(check, names))


def described(check: AttentionCheck, names: dict[str, TensorName]) -> Record:
    walk, others = check.walk, {key: name for key, name in names.items() if key not in ("q", "observed", "rows")}
    problem = replace(check.problem, options=walk.options)
    return describe(Opened(problem, {}, {"x": check.given["q"]}, {"x": names["q"]} | others)) | {
        "name": names["q"].name,
        "op": "attention",
        "dtype": dtypes.name_of(walk.heads.q.dtype),
        "observed": str(names["observed"]),
        "out_dtype": dtypes.name_of(walk.observed.dtype),
        "scores": list(walk.heads.shape),
        "kv_heads": walk.heads.k.shape[1],
    }
