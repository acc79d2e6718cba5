"""The terminal report of `check`, `diff` and `run --check`."""

import sys
import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports import findings
from softmaxkit_cli.reports.plain import printable
from softmaxkit_cli.reports.terminal import facts, table

STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold red"}
BAR_CELLS = 30
FEW_ENTRIES = 3
GAP = ("", "")


def draw(record: Record, console: Console) -> None:
    """With several tensors: a row for each, then the first that fails in full."""
    tensors = record["tensors"]
    headline(record, console)
    if len(tensors) > 1 or "model" in record:
        overview(*findings.overview(tensors), console)
        tensors = [tensor for tensor in tensors if tensor["status"] == "fail"]
    close(record, tensors[0] if tensors else None, console)


def headline(record: Record, console: Console) -> None:
    status = record["status"]
    words = textwrap.fill(
        f"{status.upper()}  {printable(record['summary'])}",
        console.width if console.is_terminal else sys.maxsize,  # a script reads the verdict from the first line
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print(Text.assemble((words[: len(status)], STYLES[status]), words[len(status) :]), soft_wrap=True)


def overview(headings: Sequence[str], lines: Sequence[Sequence[str]], console: Console) -> None:
    styled = ([Text(cell, STYLES[cell.lower()]) if cell in ("PASS", "FAIL") else cell for cell in one] for one in lines)
    console.print("", table(headings, styled))


def close(record: Record, tensor: Record | None, console: Console) -> None:
    """What there is to say about one tensor, and then about the job."""
    rows = [*(_details(tensor, record, console) if tensor else []), *findings.closing(record)]
    if rows:
        console.print("", facts(rows))


def _details(tensor: Record, record: Record, console: Console) -> list[findings.Fact]:
    own = [("result", tensor["summary"])] * (tensor["summary"] not in record["summary"])
    worst = [
        ("" if place else "worst", f"{at} is {observed}, not {expected}")
        for place, (at, expected, observed, _) in enumerate(findings.worst_entries(tensor))
        if record["verbose"] or place < FEW_ENTRIES
    ]
    brief = [*own, *findings.diagnosis(tensor, record["verbose"]), *worst, *findings.remarks(tensor)]
    if not record["verbose"]:
        return brief
    full = "#" if console.options.ascii_only else "█"
    bars = [
        (label, f"{part:.1%} {full * max(part > 0, round(part * BAR_CELLS))}")
        for label, part in findings.histogram(tensor)
    ]
    groups = (brief, [*findings.statistics(tensor), *bars], findings.identity(tensor))
    return [fact for group in groups if group for fact in (GAP, *group)][1:]
