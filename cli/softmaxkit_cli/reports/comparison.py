"""The terminal report of `check`, `diff` and `run --check`."""

from rich.console import Console
from rich.text import Text

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports import findings
from softmaxkit_cli.reports.plain import printable
from softmaxkit_cli.reports.terminal import facts, table

STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold red"}
BAR_CELLS = 30
GAP = ("", "")


def draw(record: Record, console: Console) -> None:
    """With several tensors: a row for each, then the first that fails in full."""
    tensors, status = record["tensors"], record["status"]
    verdict = Text.assemble((status.upper(), STYLES[status]), "  ", printable(record["summary"]), "\n")
    console.print(verdict, soft_wrap=not console.is_terminal)
    if len(tensors) > 1:
        headings, lines = findings.overview(tensors)
        styled = ([name, Text(result, STYLES[result.lower()]), *rest] for name, result, *rest in lines)
        console.print(table(headings, styled))
        tensors = [tensor for tensor in tensors if tensor["status"] == "fail"]
    if len(record["tensors"]) > 1 and (tensors or any(findings.closing(record))):
        console.print()
    console.print(facts([*(_details(tensors[0], record, console) if tensors else []), *findings.closing(record)]))
    if tensors and (worst := findings.worst_entries(tensors[0])):
        console.print("", table(findings.WORST_HEADINGS, worst))


def _details(tensor: Record, record: Record, console: Console) -> list[findings.Fact]:
    full = "#" if console.options.ascii_only else "█"
    bars = [
        (label, f"{part:6.1%} {full * max(part > 0, round(part * BAR_CELLS))}")
        for label, part in findings.histogram(tensor)
    ]
    own = [("result", tensor["summary"])] * (tensor["summary"] not in record["summary"])
    groups = ([*own, *findings.causes(tensor)], [*findings.statistics(tensor), *bars], findings.identity(tensor))
    return [fact for group in groups if group for fact in (GAP, *group)][1:]
