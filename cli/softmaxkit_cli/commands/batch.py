from pathlib import Path
from typing import Annotated

import typer

from softmaxkit_cli import commands
from softmaxkit_cli.batches.job import BatchJob
from softmaxkit_cli.commands import flags
from softmaxkit_cli.commands.flags import option
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names

EXAMPLES = (
    "softmaxkit batch jobs.txt --jobs 8 --junit report.xml",
    "softmaxkit batch jobs.txt -o results.jsonl --resume",
    "softmaxkit batch jobs.txt --scheduler tcp://127.0.0.1:8786",
)


def command(
    context: typer.Context,
    jobs: Annotated[
        str, typer.Argument(metavar="JOBS", help="A command on each line, such as run or check. - is stdin.")
    ],
    output: Annotated[str, option("--output -o", "Where the JSON lines go. - is stdout.", "FILE")] = names.STREAM,
    processes: Annotated[
        int | None, option("--jobs -j", "Jobs to run at once. Default: 1.", "N", min=1, max=flags.MOST_THREADS)
    ] = None,
    scheduler: Annotated[str | None, option("--scheduler", "Run on this Dask scheduler's workers.", "ADDRESS")] = None,
    resume: Annotated[bool, option("--resume", "Keep the results in -o whose command and files are the same.")] = False,
    junit: Annotated[str | None, option("--junit", "Also write the results as JUnit XML.", "FILE")] = None,
    as_json: flags.AsJson = False,
) -> BatchJob:
    """Run many jobs, with one JSON line for each and a summary by cause."""

    def path(text: str) -> Path | None:
        return None if text == names.STREAM else names.resolve(context.obj, text)

    if resume and output == names.STREAM:
        raise CommandError("--resume continues a results file; name it with -o")
    if processes and scheduler is not None:
        raise CommandError("with --scheduler the cluster's workers decide how many jobs run at once; leave out --jobs")
    if junit is not None and not junit.lower().endswith(".xml"):
        raise CommandError(f"--junit takes a file that ends in .xml, not {junit!r}")
    return BatchJob(
        parse=commands.parse,
        jobs=path(jobs),
        output=path(output),
        junit=path(junit or names.STREAM),
        resume=resume,
        processes=processes or 1,
        scheduler=scheduler,
        as_json=as_json,
    )
