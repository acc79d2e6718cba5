from rich.console import Console
from rich.text import Text

from softmaxkit_cli.records import EXIT_STATUS, Record
from softmaxkit_cli.reports.plain import duration
from softmaxkit_cli.reports.terminal import facts

OUTCOMES = {"ok": "done", "pass": "passed", "fail": "failed", "error": "could not be done"}


def draw(record: Record, console: Console) -> None:
    counts = ", ".join(f"{count:,} {OUTCOMES[status]}" for status, count in record["counts"].items() if count)
    reused = f"; {record['reused']:,} kept from before" if record["reused"] else ""
    verdict = (record["status"].upper(), "bold red" if EXIT_STATUS[record["status"]] else "bold green")
    jobs = f"{record['jobs']:,} job{'s' * (record['jobs'] > 1)}"
    console.print(Text.assemble(verdict, f"  {jobs} in {duration(record['seconds'])}: {counts}{reused}"))
    if record["groups"]:
        console.print(facts(fact for group in record["groups"] for fact in described(group, _lines(group))))


def _lines(group: Record) -> str:
    lines = ", ".join(map(str, group["lines"])) + ", ..." * (group["jobs"] > len(group["lines"]))
    return f"{group['jobs']:,} jobs, on lines {lines}" if group["jobs"] > 1 else f"line {lines}"


def described(group: Record, which: str) -> list[tuple[str, str]]:
    first = "the first: " * (group["jobs"] > 1) + (f"{group['case']}: " if group["case"] else "") + group["first"]
    return [("", ""), (group["cause"], which), ("", first), *[("", f"fix: {group['fix']}")] * bool(group["fix"])]
