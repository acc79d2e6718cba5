"""Writes the tables of docs/commands.md from the command line's own definitions."""

import typing
from pathlib import Path

from softmaxkit_cli import commands

PAGE = Path(__file__).parents[1] / "docs/commands.md"
MARK = "<!-- tools/write_reference.py writes the rest. -->\n"
SHARED = ("Problem", "Masking", "Backward pass")


def row(parameter):
    choices = [choice for choice in literals(parameter.type_descriptor.annotation) if isinstance(choice, str)]
    names = ", ".join(name for name in parameter.opts if name.startswith("-"))
    usage = f"{names} {parameter.metavar or '|'.join(choices)}".strip().replace("|", r"\|")
    default = "" if parameter.default in (None, False) or "Default" in parameter.help else parameter.default
    return f"| `{usage}` | {parameter.help}{f' Default: `{default}`.' if default else ''} |"


def literals(annotation):
    for argument in typing.get_args(annotation):
        yield from literals(argument) if typing.get_args(argument) else [argument]


def table(parameters):
    return "\n".join(["| | |", "|---|---|", *map(row, parameters)])


def sections():
    group = commands.build().commands
    shared = [parameter for parameter in group["run"].params if parameter.rich_help_panel in SHARED]
    names = {parameter.name for parameter in shared}
    for name, command in group.items():
        takes_all = names <= {parameter.name for parameter in command.params}
        own = [parameter for parameter in command.params if not (takes_all and parameter.name in names)]
        yield f"## {name}"
        yield " ".join(command.help.split()) + " It takes the [problem options](#problem-options)." * takes_all
        yield table(own)
        yield "```bash\n" + "\n".join(command.epilog.splitlines()[2:]) + "\n```"
    yield "## Problem options"
    yield "[Mathematics](mathematics.md) defines them. A `TENSOR` is [named](files.md#naming-a-tensor) like any input."
    yield table(sorted(shared, key=lambda parameter: SHARED.index(parameter.rich_help_panel)))


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n\n".join(sections()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
