"""Rich, set up so that no name is ever taken for markup."""

from collections.abc import Iterable
from typing import IO

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

from softmaxkit_cli.reports.plain import printable


def console_for(stream: IO[str]) -> Console:
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def _cell(value: object) -> RenderableType:
    return value if hasattr(value, "__rich_console__") else printable(value)


def facts(rows: Iterable[tuple[str, object]]) -> Table:
    """Labels on the left, and their values."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(printable(label), _cell(value))
    return grid


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A heading that starts with > is of numbers, which are set to the right and never wrapped."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        numeric = heading.startswith(">")
        drawn.add_column(
            heading.removeprefix(">"),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in rows:
        drawn.add_row(*map(_cell, row))
    return drawn
