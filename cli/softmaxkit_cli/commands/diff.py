from typing import Annotated

import typer

from softmaxkit.verify.diff.rules import MOST_K, Kind, Rule
from softmaxkit_cli.commands import flags, verify_flags
from softmaxkit_cli.commands.flags import option
from softmaxkit_cli.commands.problem_flags import ProblemFlags, with_problem_flags
from softmaxkit_cli.commands.verify_flags import verdict
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.diff import DiffJob

EXAMPLES = (
    "softmaxkit diff torch.npy onnx.npy",
    "softmaxkit diff before.safetensors after.safetensors",
    "softmaxkit diff f32.npy bf16.npy --as logits --max-mean-kl 0.002 --targets next.npy",
)


@with_problem_flags("axis", "layout", "channels")
def command(
    context: typer.Context,
    problem: ProblemFlags,
    a: Annotated[str, typer.Argument(metavar="A", help="The reference: a tensor, a file of several, or a folder.")],
    b: Annotated[str, typer.Argument(metavar="B", help="What is compared with it.")],
    kind: Annotated[Kind, option("--as", "What they hold. Logits may differ by a shift of each row.")] = "values",
    top_k: Annotated[int, option("--top-k", "The k of top-k agreement.", "K", min=1, max=MOST_K)] = Rule.top_k,
    rtol: verify_flags.Rtol = None,
    atol: verify_flags.Atol = None,
    slack: Annotated[float, verdict("--slack", "Multiply the allowance by this.", "K")] = Rule.slack,
    max_kl: Annotated[float | None, verdict("--max-kl", "Judge each row by its KL divergence alone.", "KL")] = None,
    max_mean_kl: Annotated[float | None, verdict("--max-mean-kl", "Judge by the mean KL over the rows.", "KL")] = None,
    targets: Annotated[
        str | None, verdict("--targets", "Each row's next token, for both perplexities.", "TENSOR")
    ] = None,
    rows: verify_flags.Rows = None,
    report: verify_flags.Report = None,
    threads: flags.Threads = None,
    max_memory: flags.MaxMemory = flags.DEFAULT_MEMORY,
    verbose: verify_flags.Verbose = False,
    as_json: flags.AsJson = False,
) -> DiffJob:
    """Compare two tensors, or two files or folders matched by name."""
    if max_kl is not None and kind == "values":
        raise CommandError("--max-kl needs distributions; use --as probabilities or --as logits")
    return DiffJob(
        a=names.parse(a, context.obj),
        b=names.parse(b, context.obj),
        rule=Rule(kind, rtol, atol, max_kl, top_k, slack, max_mean_kl),
        targets=None if targets is None else names.parse(targets, context.obj),
        options=problem.request(context.obj).options,
        rows=None if rows is None else names.parse(rows, context.obj),
        report=verify_flags.report_path(report, context.obj),
        limits=flags.limits(max_memory, threads),
        as_json=as_json,
        verbose=verbose,
    )
