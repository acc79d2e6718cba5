from typing import Annotated

import typer

from softmaxkit import backends, dtypes
from softmaxkit.verify.conformance.cases import ATTENTION, FEATURES, SOFTMAXES, TEMPLATES
from softmaxkit_cli.commands import flags
from softmaxkit_cli.commands.flags import option
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.cases import CasesJob

EXAMPLES = (
    "softmaxkit cases kit --op softmax --dtype f16,f32",
    "softmaxkit cases kit --feature tails,range,long --seed 1",
    "softmaxkit cases kit --op attention --dtype bf16",
    "softmaxkit cases kit --backend ./kernel.so:softmax --skip nan",
    "softmaxkit batch kit/jobs.txt",
)
OPS, DTYPES = tuple(TEMPLATES), tuple(dtypes.OUTPUTS)
Several = list[str] | None


def _filter(flag: str, choices: tuple[str, ...], default: str = "all") -> object:
    return option(flag, f"Only these: {', '.join(choices)}. Default: {default}.", "NAME[,NAME]")


def command(
    context: typer.Context,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where the cases go. Your own files there are kept.")],
    op: Annotated[Several, _filter("--op", OPS, " and ".join(SOFTMAXES))] = None,
    dtype: Annotated[Several, _filter("--dtype", DTYPES)] = None,
    feature: Annotated[Several, _filter("--feature", FEATURES)] = None,
    seed: Annotated[int, option("--seed", "The same seed gives the same inputs.", "N", min=0)] = 0,
    skip: Annotated[
        Several, option("--skip", "Leave out these cases, such as nan or 'length-*'.", "NAME[,NAME]")
    ] = None,
    backend: Annotated[
        str | None,
        option("--backend", "Run this engine, lib.so:symbol or file.py:function on them, and check it.", "KERNEL"),
    ] = None,
    timeout: Annotated[
        float, option("--timeout", "After which your kernel counts as hung.", "SECONDS", min=0.01)
    ] = 10.0,
    as_json: flags.AsJson = False,
) -> CasesJob:
    """Write inputs that expose kernel faults, and the jobs that check your kernel's results."""
    if not folder or "\0" in folder:
        raise CommandError(f"{folder!r} is not a folder name")
    if backend and ATTENTION in _chosen("--op", op or list(SOFTMAXES), OPS):
        raise CommandError("--backend runs a softmax; for attention, have your kernel write each case's observed.npy")
    if backends.is_own(backend):
        op, dtype = op or ["softmax"], dtype or ["f32"]
        is_one_type = len(_chosen("--dtype", dtype, DTYPES)) == 1 or ".py:" in str(backend)
        if len(_chosen("--op", op, OPS)) > 1 or not is_one_type:
            raise CommandError("a kernel does one operation, and one in C has one type; name one with --op and --dtype")
    return CasesJob(
        skipped=tuple(name.strip() for text in skip or () for name in text.split(",")),
        backend=backend and flags.backend(backend, context.obj),
        seconds=timeout,
        folder=names.resolve(context.obj, folder),
        ops=_chosen("--op", op or list(SOFTMAXES), OPS),
        dtypes=_chosen("--dtype", dtype, DTYPES),
        features=_chosen("--feature", feature, FEATURES),
        names_features=bool(feature),
        seed=seed,
        as_json=as_json,
    )


def _chosen(flag: str, given: Several, choices: tuple[str, ...]) -> tuple[str, ...]:
    words = [word.strip() for text in given or choices for word in text.split(",")]
    for word in words:
        if word not in choices:
            raise CommandError(f"{flag} takes {', '.join(choices)}, not {word!r}")
    return tuple(choice for choice in choices if choice in words)
