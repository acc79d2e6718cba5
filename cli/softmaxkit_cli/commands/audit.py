from typing import Annotated

import typer

from softmaxkit_cli.commands import flags, verify_flags
from softmaxkit_cli.commands.flags import option
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.audit import AuditJob
from softmaxkit_cli.jobs.audit_settings import Engine

EXAMPLES = (
    "softmaxkit audit model.onnx",
    "softmaxkit audit model.onnx --dim sequence_length=129 --backend openvino --report audit.html",
    "softmaxkit audit model.onnx --inputs inputs.npz --against source.safetensors",
)


def command(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file. It is only read.")],
    inputs: Annotated[str | None, option("--inputs", "The model's inputs, by name. Default: made up.", "FILE")] = None,
    dim: Annotated[list[str] | None, option("--dim", "A length for the inputs that are made up.", "NAME=N")] = None,
    seed: Annotated[int, option("--seed", "Of those inputs.", "N", min=0)] = 0,
    backend: Annotated[
        Engine | None, option("--backend", "The engine. Default: onnxruntime, or openvino if only that is installed.")
    ] = None,
    against: Annotated[
        str | None, option("--against", "The source model's calls, from sk.capture().", "CAPTURE")
    ] = None,
    save: Annotated[str | None, option("--save", "Write each site's tensors, and a jobs file, here.", "DIR")] = None,
    report: verify_flags.Report = None,
    threads: flags.Threads = None,
    max_memory: flags.MaxMemory = flags.DEFAULT_MEMORY,
    verbose: verify_flags.Verbose = False,
    as_json: flags.AsJson = False,
) -> AuditJob:
    """Run an ONNX model, and check every softmax and attention block in it."""
    if any(text is not None and (not text or "\0" in text) for text in (model, save)):
        raise CommandError("the model and --save each need a name")
    if dim and (inputs or against):
        raise CommandError("--dim shapes inputs that are made up, so it doesn't go with --inputs or --against")
    return AuditJob(
        model=names.resolve(context.obj, model),
        inputs=None if inputs is None else names.parse(inputs, context.obj),
        dimensions=dict(_dimension(one) for text in dim or () for one in text.split(",")),
        seed=seed,
        engine=backend,
        against=None if against is None else names.parse(against, context.obj),
        save=None if save is None else names.resolve(context.obj, save),
        report=verify_flags.report_path(report, context.obj),
        limits=flags.limits(max_memory, threads),
        as_json=as_json,
        verbose=verbose,
    )


def _dimension(text: str) -> tuple[str, int]:
    name, _, length = (part.strip() for part in text.rpartition("="))
    if not (name and length.isascii() and length.isdigit() and len(length) < 10):
        raise CommandError(f"--dim takes a name and a length, such as sequence_length=129, not {text!r}")
    return name, int(length)
