import shlex
from collections import Counter

from rich.console import Console

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports.batch import described
from softmaxkit_cli.reports.comparison import headline
from softmaxkit_cli.reports.terminal import facts


def draw(record: Record, console: Console) -> None:
    if "results" in record:
        return _draw_trial(record, console)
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
    return console.print(facts(rows))


def _draw_trial(record: Record, console: Console) -> None:
    counts, tried = record["counts"], len(record["results"])
    kinds = f"{' and '.join(record['ops'])} in {', '.join(record['dtypes'])}"
    summary = f"{record['backend']} passes {counts['pass']:,} of {tried:,} cases of {kinds}"
    if untaken := len(record["cases"]) - tried:
        summary += f"; it can't take {untaken:,} more"
    if record["features_not_run"]:
        summary += f"; not run: {', '.join(record['features_not_run'])}"
    headline(record | {"summary": f"{summary}."}, console)
    rows = [fact for group in record["groups"] for fact in described(group, f"{group['jobs']:,} of them")]
    console.print(facts([*rows, ("", ""), *(("note", note) for note in record["notes"]), ("files", record["folder"])]))
