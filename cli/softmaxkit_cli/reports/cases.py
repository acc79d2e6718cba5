import shlex
from collections import Counter

from rich.console import Console

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports.terminal import facts


def draw(record: Record, console: Console) -> None:
    counts = Counter(case["feature"] for case in record["cases"])
    rows = [
        (
            "wrote",
            f"{counts.total():,} cases in {record['folder']}, {record['bytes'] / 1e6:.1f} MB, seed {record['seed']}",
        ),
        ("for", f"{' and '.join(record['ops'])} in {', '.join(record['dtypes'])}"),
        ("features", ", ".join(f"{feature} ({count})" for feature, count in counts.items())),
        *(("note", note) for note in record["notes"]),
        ("next", f"in each case's folder, have your kernel read {record['parameters']} and write {record['observed']}"),
        ("then", shlex.join(["softmaxkit", "batch", record["jobs"]])),
    ]
    console.print(facts(rows))
