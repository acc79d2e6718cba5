from typing import Annotated, Literal

import typer

from softmaxkit import backends
from softmaxkit.timing.workloads import GPU_SUITES, GRID, Benchmark, random_cases
from softmaxkit_cli.commands import flags
from softmaxkit_cli.commands.flags import FloatName, option
from softmaxkit_cli.commands.problem_flags import ProblemFlags, with_problem_flags
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names
from softmaxkit_cli.jobs.bench import BenchJob, Subject

EXAMPLES = (
    "softmaxkit bench logits.npy --op log-softmax",
    "softmaxkit bench --shape 8,12,512,512 --dtype bf16 --causal --backend native,torch",
    "softmaxkit bench --suite --threads 1 --format markdown",
    "softmaxkit bench --shape 512,4096 --backend ./kernel.so:softmax",
    "softmaxkit bench --series",
    "softmaxkit bench --gpu-suite bandwidth",
)


@with_problem_flags()
def command(
    context: typer.Context,
    problem: ProblemFlags,
    x: Annotated[str | None, typer.Argument(metavar="X", help="The tensor to time on.")] = None,
    shape: Annotated[str | None, option("--shape", "Time on random logits of this shape.", "N,N")] = None,
    dtype: Annotated[FloatName | None, option("--dtype", "Their type. Default: f32.")] = None,
    backward: Annotated[
        bool, option("--backward", "Time the backward pass of these logits, with a random gradient.")
    ] = False,
    suite: Annotated[bool, option("--suite", "Time the standard grid of cases.")] = False,
    series: Annotated[
        bool, option("--series", "Time calls whose shapes keep changing, and attention blocks, beside PyTorch.")
    ] = False,
    gpu_suite: Annotated[
        Literal["bandwidth", "patterns"] | None, option("--gpu-suite", "Time cuda on cases sized for a GPU.")
    ] = None,
    only: Annotated[str | None, option("--only", "Time just these cases of the grid.", "NAME,NAME")] = None,
    random: Annotated[int, option("--random", "Time this many cases drawn at random.", "N", min=0, max=10_000)] = 0,
    seed: Annotated[int, option("--seed", "Of random cases and values.", "N", min=0)] = 0,
    backend: Annotated[
        str | None, option("--backend", "Engines to time, or your own kernel. Default: all that can run.", "NAME,NAME")
    ] = None,
    rounds: Annotated[int, option("--rounds", "Interleaved rounds.", "N", min=3)] = 9,
    style: Annotated[
        Literal["table", "csv", "markdown", "json"], option("--format", "How to print the result.")
    ] = "table",
    threads: flags.Threads = None,
    as_json: flags.AsJson = False,
) -> BenchJob:
    """Time engines side by side, each with its error against the reference."""
    if (
        sum([x is not None, shape is not None, suite or only is not None, series, gpu_suite is not None, random > 0])
        != 1
    ):
        raise CommandError("say what to time: one of a tensor, --shape, --suite, --series, --gpu-suite or --random")
    if series and (backward or problem or dtype):
        raise CommandError("--series times its own f32 calls; to choose the problem, use --shape instead")
    if dtype and shape is None:
        raise CommandError("--dtype goes with --shape; to read a file as another type, add @ and the type to its name")
    cases = random_cases(random, seed) if random else _grid(only) if suite or only else []
    if gpu_suite:
        cases, backend = list(GPU_SUITES[gpu_suite]), backend or "cuda"
    if series and backend:
        raise CommandError("--series times native beside PyTorch; leave out --backend")
    if cases and (backward or problem):
        raise CommandError("the cases of a suite and of --random have their own options; to choose some, use --shape")
    lengths = None if shape is None else flags.integers("--shape", shape.replace("x", ","))
    if lengths and min(lengths) < 1:
        raise CommandError(f"--shape takes lengths of at least 1, not {shape}")
    if backward and "grad" in problem:
        raise CommandError("--backward makes a gradient up and --grad reads one; use one of them")
    tensor = None if x is None else names.parse(x, context.obj)
    subject = Subject(problem.request(context.obj, backward), tensor, lengths, dtype or "f32", backward)
    listed = dict.fromkeys(name.strip() for name in (backend or "all").split(","))
    engines = [flags.backend(name, context.obj) for name in listed if name != "all"]
    return BenchJob(
        subject=None if cases or series else subject,
        series=series,
        cases=tuple(cases),
        engines=tuple(name for name in engines if not backends.is_own(name)) or None,
        own=tuple(filter(backends.is_own, engines)),
        threads=threads,
        rounds=rounds,
        seed=seed,
        style=style,
        as_json=as_json or style == "json",
    )


def _grid(only: str | None) -> list[Benchmark]:
    known = {case.name: case for case in GRID}
    if unknown := [name for name in (only.split(",") if only else ()) if name not in known]:
        raise CommandError(f"the grid has no case {unknown[0]}; it has {', '.join(known)}")
    return [known[name] for name in (only.split(",") if only else known)]
