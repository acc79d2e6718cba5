"""Rich, set up so that no name is ever taken for markup."""

import textwrap
from collections.abc import Iterable
from typing import IO, Any

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from softmaxkit_cli.reports.plain import printable


class _Uncropped(Console):
    """A word that is too long for its column, such as a path, runs past the edge and stays whole."""

    def print(self, *objects: Any, **settings: Any) -> None:
        super().print(*objects, crop=False, **settings)


def console_for(stream: IO[str]) -> Console:
    return _Uncropped(file=stream, markup=False, emoji=False, highlight=False)


def _cell(value: object) -> RenderableType:
    return value if hasattr(value, "__rich_console__") else printable(value)


class _Facts:
    def __init__(self, rows: list[tuple[str, str]]) -> None:
        self.rows, self.indent = rows, 2 + max((len(label) for label, _ in rows), default=0)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = max(options.max_width - self.indent, 1)
        for label, value in self.rows:
            lines = textwrap.wrap(value, width, break_long_words=False, break_on_hyphens=False) or [""]
            for number, line in enumerate(lines):
                yield Segment(("" if number else label).ljust(self.indent), Style(dim=True))
                yield Segment(f"{line}\n")


def facts(rows: Iterable[tuple[str, object]]) -> RenderableType:
    """Labels on the left, and their values."""
    return _Facts([(printable(label), printable(value)) for label, value in rows])


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A heading that starts with > is of numbers, which are set to the right and never wrapped."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    cells = [list(map(_cell, row)) for row in rows]
    for place, heading in enumerate(headings):
        numeric, title = heading.startswith(">"), heading.removeprefix(">")
        texts = [title, *(str(row[place]) for row in cells if isinstance(row[place], str | Text))]
        longest = max((cell_len(word) for text in texts for word in ([text] if numeric else text.split())), default=1)
        drawn.add_column(title, justify="right" if numeric else "left", no_wrap=numeric, min_width=longest)
    for row in cells:
        drawn.add_row(*row)
    return drawn
