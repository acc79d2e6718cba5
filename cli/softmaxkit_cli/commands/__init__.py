"""Commands only parse. Each module's `command` returns a job; its docstring is the command's help."""

import importlib
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

import softmaxkit
from softmaxkit_cli import PROGRAM
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.jobs.base import Job

NAMES = ("run", "check", "check-attention", "audit", "diff", "bench", "batch", "cases", "info", "backends")
LISTS = ("N[,N]", "NAME,NAME")  # how the help shows a flag that takes several values
EXAMPLES = (
    "softmaxkit run logits.npy -o probabilities.npy",
    "softmaxkit check logits.npy exported.npy",
    "softmaxkit audit model.onnx",
    "softmaxkit bench --shape 8,12,512,512",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"{PROGRAM} {softmaxkit.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Run, time and verify softmax on tensor files.

    Exit status: 0 done or passed, 1 a mismatch, 2 could not be done.
    """


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would keep only the last value of a repeated flag."""
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, count in given.items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False) or ctx.resilient_parsing):
                several = ", with commas between the values" * (option.metavar in LISTS)
                raise CommandError(f"{option.opts[0]} is given {count} times; give it once{several}")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """In their groups. Typer has those only in its boxed help, which splits words on a narrow terminal."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if isinstance(parameter, TyperArgument) else "Options"
            if row := parameter.get_help_record(ctx):
                row = (str(parameter.metavar), parameter.help or "") if isinstance(parameter, TyperArgument) else row
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(row)
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=20)


def _epilog(examples: Sequence[str]) -> str:
    return "\n".join(["\b", "Examples:", *examples])  # the first line keeps the others from being wrapped


@cache
def build(names: tuple[str, ...] = NAMES) -> Any:
    """The command line with just these commands: each one costs milliseconds to build."""
    app = typer.Typer(
        add_completion=names == NAMES, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback(epilog=_epilog(EXAMPLES))(_options)
    for name in names:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        summary = module.command.__doc__.splitlines()[0]
        app.command(name, cls=_Command, short_help=summary, epilog=_epilog(module.EXAMPLES))(module.command)
    return typer.main.get_command(app)


def parse(words: Sequence[str], base: Path = Path()) -> Job:
    """The job that a command line asks for, with paths relative to `base`. Help raises `typer.Exit`."""
    name = words[0] if words and words[0] in NAMES else None
    group = build((name,) if name else NAMES)
    try:
        with group.make_context(PROGRAM, list(words) or ["--help"], obj=base) as context:
            job: Job = group.invoke(context)
    except typer.TyperException as error:
        raise CommandError(_explained(error.format_message(), name)) from error
    return job


def _explained(message: str, command: str | None) -> str:
    message = message.replace("Value error, ", "").rstrip(".")
    if command == "run" and "extra argument" in message:
        message += "; the output is named with -o"
    return f"{message}{'' if message.endswith('?') else '.'} See {PROGRAM} {f'{command} ' if command else ''}--help."
