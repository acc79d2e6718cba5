from rich.console import Console
from rich.text import Text

from softmaxkit_cli.records import EXIT_STATUS, Record
from softmaxkit_cli.reports.plain import duration
from softmaxkit_cli.reports.terminal import table

OUTCOMES = {"ok": "done", "pass": "passed", "fail": "failed", "error": "could not be done"}


def draw(record: Record, console: Console) -> None:
    counts = ", ".join(f"{count:,} {OUTCOMES[status]}" for status, count in record["counts"].items() if count)
    reused = f"; {record['reused']:,} kept from before" if record["reused"] else ""
    verdict = (record["status"].upper(), "bold red" if EXIT_STATUS[record["status"]] else "bold green")
    jobs = f"{record['jobs']:,} job{'s' * (record['jobs'] > 1)}"
    console.print(Text.assemble(verdict, f"  {jobs} in {duration(record['seconds'])}: {counts}{reused}"))
    rows = ((group["cause"], f"{group['jobs']:,}", _lines(group), group["first"]) for group in record["groups"])
    if record["groups"]:
        console.print("", table(("cause", ">jobs", "lines", "the first"), rows))


def _lines(group: Record) -> str:
    return ", ".join(map(str, group["lines"])) + (", ..." if group["jobs"] > len(group["lines"]) else "")
