from rich.console import Console

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports.terminal import table


def draw(record: Record, console: Console) -> None:
    rows = (
        (one["name"], one["version"] or f"unavailable: {one['reason']}", one["abilities"]) for one in record["backends"]
    )
    console.print(table(("backend", "version", "does"), rows))
