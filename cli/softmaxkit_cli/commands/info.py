from typing import Annotated

import typer

from softmaxkit_cli.commands import flags
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.info import InfoJob

EXAMPLES = ("softmaxkit info dump.safetensors", "softmaxkit info 'dump.safetensors:*.probs' --stats")


def command(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A tensor file, or some of its tensors.")],
    stats: Annotated[
        bool, flags.option("--stats", "Read the values: range, mean, NaN, inf and what they look like.")
    ] = False,
    threads: flags.Threads = None,
    max_memory: flags.MaxMemory = flags.DEFAULT_MEMORY,
    as_json: flags.AsJson = False,
) -> InfoJob:
    """List a file's tensors and metadata."""
    limits = flags.limits(max_memory, threads)
    return InfoJob(file=names.parse(file, context.obj), stats=stats, limits=limits, as_json=as_json)
