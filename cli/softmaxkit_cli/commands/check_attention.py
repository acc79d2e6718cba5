from typing import Annotated, Literal

import typer

from softmaxkit.verify.attention.checking import KEYWORDS
from softmaxkit.verify.attention.heads import Order, Packing
from softmaxkit_cli.commands import flags, verify_flags
from softmaxkit_cli.commands.check import shared_fields
from softmaxkit_cli.commands.flags import option
from softmaxkit_cli.commands.problem_flags import ProblemFlags, with_problem_flags
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.check_attention import AttentionJob

EXAMPLES = (
    "softmaxkit check-attention q.npy k.npy v.npy out.npy --causal",
    "softmaxkit check-attention 'd.safetensors:*.q' 'd.safetensors:*.k' 'd.safetensors:*.v' 'd.safetensors:*.o'",
    "softmaxkit check-attention q.npy k.npy v.npy out.npy --order bshd --lse lse.npy --report check.html",
)


@with_problem_flags(*KEYWORDS, "empty_rows", "invert_mask", "mask_kind", "mask_axes", "align")
def command(
    context: typer.Context,
    problem: ProblemFlags,
    q: Annotated[str, typer.Argument(metavar="Q", help="The queries, named as any tensor is.")],
    k: Annotated[str, typer.Argument(metavar="K", help="The keys. They may have fewer heads.")],
    v: Annotated[str, typer.Argument(metavar="V", help="The values.")],
    observed: Annotated[str, typer.Argument(metavar="OBSERVED", help="What the kernel gave.")],
    order: Annotated[
        Order, option("--order", "Of four axes: batch, heads, positions, channels.", None, "Heads")
    ] = "bhsd",
    heads: Annotated[int | None, option("--heads", "Of a packed Q, [B,S,H*D].", "H", "Heads", min=1)] = None,
    kv_heads: Annotated[
        int | None, option("--kv-heads", "Of packed K and V. Default: by their width.", "G", "Heads", min=1)
    ] = None,
    scale: Annotated[float | None, option("--scale", "Of the scores. Default: 1/sqrt(D).", "S", "Problem")] = None,
    lse: Annotated[
        str | None, verify_flags.verdict("--lse", "The kernel's log-sum-exp, to check too.", "TENSOR")
    ] = None,
    lse_base: Annotated[Literal["e", "2"], verify_flags.verdict("--lse-base", "That of its logarithm.")] = "e",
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
) -> AttentionJob:
    """Say whether OBSERVED is the attention of Q, K and V and, if not, why.

    Masks, lengths, bias and sinks are laid on the scores, [B,H,Q,K]. --empty-rows may also be ignore.
    """
    return AttentionJob(
        x=names.parse(q, context.obj),
        k=names.parse(k, context.obj),
        v=names.parse(v, context.obj),
        observed=names.parse(observed, context.obj),
        lse=None if lse is None else names.parse(lse, context.obj),
        packing=Packing(order, heads, kv_heads, lse_base),
        scale=scale,
        **shared_fields(context.obj, problem, compute, rtol, atol, rows, report, save_repro),
        limits=flags.limits(max_memory, threads),
        as_json=as_json,
        verbose=verbose,
    )
