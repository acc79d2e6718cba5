from pathlib import Path
from typing import Annotated, Any

import typer

from softmaxkit.verify.tolerance import Compute, Tolerance
from softmaxkit_cli.commands import flags, verify_flags
from softmaxkit_cli.commands.problem_flags import ProblemFlags, with_problem_flags
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.check import CheckJob

EXAMPLES = (
    "softmaxkit check logits.npy exported.npy",
    "softmaxkit check 'd.safetensors:l*.scores' 'd.safetensors:l*.probs' --causal",
    "softmaxkit check y.npy dx.npy --grad dy.npy --report check.html",
)


@with_problem_flags()
def command(
    context: typer.Context,
    problem: ProblemFlags,
    x: Annotated[str, typer.Argument(metavar="X", help="PATH, PATH:NAME or PATH@DTYPE,DIM,... - is stdin.")],
    observed: Annotated[str, typer.Argument(metavar="OBSERVED", help="What the other implementation gave for X.")],
    compute: verify_flags.ComputeFlag = None,
    rtol: verify_flags.Rtol = None,
    atol: verify_flags.Atol = None,
    rows: verify_flags.Rows = None,
    report: verify_flags.Report = None,
    save_repro: verify_flags.SaveRepro = None,
    threads: flags.Threads = None,
    max_memory: flags.MaxMemory = flags.DEFAULT_MEMORY,
    verbose: verify_flags.Verbose = False,
    as_json: flags.AsJson = False,
) -> CheckJob:
    """Say whether OBSERVED is right for X and, if not, why.

    Empty rows may be zero or uniform, unless --empty-rows names one of zero, nan, uniform and ignore.
    """
    return CheckJob(
        x=names.parse(x, context.obj),
        observed=names.parse(observed, context.obj),
        **shared_fields(context.obj, problem, compute, rtol, atol, rows, report, save_repro),
        limits=flags.limits(max_memory, threads),
        as_json=as_json,
        verbose=verbose,
    )


def shared_fields(
    base: Path,
    problem: ProblemFlags,
    compute: Compute | None,
    rtol: float | None,
    atol: float | None,
    rows: str | None,
    report: str | None,
    save_repro: str | None,
) -> dict[str, Any]:
    """Those that `check-attention`'s job has too."""
    if save_repro == "":
        raise CommandError("--save-repro needs a folder's name")
    tolerance = Tolerance(compute, rtol, atol, problem.get("empty_rows"))
    stated = ProblemFlags(problem | {"empty_rows": None}) if tolerance.empty_rows == "ignore" else problem
    return {
        "request": stated.request(base),
        "tolerance": tolerance,
        "rows": None if rows is None else names.parse(rows, base),
        "report": verify_flags.report_path(report, base),
        "repro": None if save_repro is None else names.resolve(base, save_repro),
    }
