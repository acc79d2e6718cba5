from typing import Annotated

import typer

from softmaxkit.verify.tolerance import Tolerance
from softmaxkit_cli.commands import flags, verify_flags
from softmaxkit_cli.commands.flags import option
from softmaxkit_cli.commands.problem_flags import ProblemFlags, with_problem_flags
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names, writing
from softmaxkit_cli.jobs.run import RunJob

EXAMPLES = (
    "softmaxkit run logits.npy -o probabilities.npy",
    "softmaxkit run dump.safetensors:scores --mask mask.npy --causal --check",
    "softmaxkit run 'dump.safetensors:*.scores' -o probs.safetensors",
    "softmaxkit run y.npy --grad dy.npy -o dx.npy",
)


@with_problem_flags()
def command(
    context: typer.Context,
    problem: ProblemFlags,
    x: Annotated[str, typer.Argument(metavar="X", help="PATH, PATH:NAME or PATH@DTYPE,DIM,... - is stdin.")],
    output: Annotated[
        str | None, option("--output -o", "A .npy or .safetensors file, or -. Default: a preview.", "OUT")
    ] = None,
    backend: Annotated[
        str, option("--backend", "An engine, or your own lib.so:symbol or file.py:function.", "NAME")
    ] = "native",
    check: Annotated[bool, option("--check", "Compare the result with the float64 reference.")] = False,
    compute: verify_flags.ComputeFlag = None,
    rtol: verify_flags.Rtol = None,
    atol: verify_flags.Atol = None,
    threads: flags.Threads = None,
    max_memory: flags.MaxMemory = flags.DEFAULT_MEMORY,
    verbose: verify_flags.Verbose = False,
    as_json: flags.AsJson = False,
) -> RunJob:
    """Compute softmax, log-softmax or logsumexp, forward or backward, and time it."""
    target = None if output is None else names.parse(output, context.obj)
    if target:
        writing.check_target(target)
    if not check and (compute, rtol, atol) != (None, None, None):
        raise CommandError("--compute, --rtol and --atol set the bound of a comparison; add --check")
    request = problem.request(context.obj)
    return RunJob(
        x=names.parse(x, context.obj),
        request=request,
        output=target,
        backend=flags.backend(backend, context.obj),
        check=Tolerance(compute, rtol, atol, request.options.empty_rows) if check else None,
        limits=flags.limits(max_memory, threads),
        as_json=as_json,
        verbose=verbose,
    )
