import csv
import re

from rich.console import Console
from rich.text import Text

from softmaxkit_cli.jobs.base import Record
from softmaxkit_cli.reports.plain import computation, duration, printable
from softmaxkit_cli.reports.terminal import facts, table

HEADINGS = ("backend", ">1st call", ">median", ">±", ">GB/s", ">ratio", ">of copy", ">err/eps")
BAR_CELLS = 9


def draw(record: Record, console: Console) -> None:
    {"table": _draw_table, "csv": _write_csv, "markdown": _write_markdown}[record["format"]](record, console)


def _cells(result: Record) -> list[str]:
    return [
        result["backend"] + "*" * (result["form"] == "adapted"),
        duration(result["first_call_seconds"]),
        duration(result["median_seconds"]),
        f"{result['uncertainty_seconds'] / result['median_seconds']:.0%}",
        f"{result['gigabytes_per_second']:.3g}",
        f"{result['ratio_to_fastest']:.2f}x",
        f"{result['share_of_copy']:.0%}",
        f"{result['error_eps']:.3g}",
    ]


def _title(case: Record) -> str:
    operands = [operand for operand in case["operands"] if operand != "dy"]
    return ", ".join([f"{case['dtype']} {case['shape']}", computation(case), *operands])


def _closing(record: Record) -> list[tuple[str, str]]:
    lines = [("machine", f"{record['processor']}, {record['threads']} thread{'s' * (record['threads'] > 1)}")]
    lines.append(("engines", "; ".join(record["versions"].values())))
    lines += [("note", note) for note in record["notes"]]
    if any(result["form"] == "adapted" for case in record["cases"] for result in case["results"]):
        lines.append(("*", "includes the NumPy adapter, as the engine alone can't do this work"))
    if summary := record["summary"]:
        several = f" (geometric mean); least {summary['least']:.2f}x, on {summary['least_case']}" * (
            len(record["cases"]) > 1
        )
        lines.append(("native", f"{summary['geometric_mean']:.2f}x the speed of the fastest peer{several}"))
    return lines


def _draw_table(record: Record, console: Console) -> None:
    full = "#" if console.options.ascii_only else "█"
    for case in record["cases"]:
        console.print(Text.assemble((printable(case["name"]), "bold"), f"  {_title(case)}"))
        bars = [full * max(1, round(BAR_CELLS / result["ratio_to_fastest"])) for result in case["results"]]
        rows = ([*_cells(result), bar] for result, bar in zip(case["results"], bars, strict=True))
        console.print(table((*HEADINGS, "speed"), rows))
        for engine, reason in case["refusals"].items():
            console.print(f"{engine}: {printable(reason)}", style="dim")
        console.print()
    console.print(facts(_closing(record)))


def _write_csv(record: Record, console: Console) -> None:
    rows = [
        {"case": _as_cell(case["name"]), "work": _title(case), "threads": record["threads"], **result}
        for case in record["cases"]
        for result in case["results"]
    ]
    writer = csv.DictWriter(console.file, list(rows[0]) if rows else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


def _as_cell(text: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return "'" * text.startswith(("=", "+", "-", "@")) + printable(text)


def _write_markdown(record: Record, console: Console) -> None:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", printable(text))

    rows = [
        ["case", *(heading.removeprefix(">") for heading in HEADINGS)],
        ["---", "---", *["---:"] * (len(HEADINGS) - 1)],
    ]
    rows += [
        list(map(escaped, [case["name"], *_cells(result)])) for case in record["cases"] for result in case["results"]
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    print(
        *lines,
        "",
        *(f"- {escaped(label)}: {escaped(text)}" for label, text in _closing(record)),
        sep="\n",
        file=console.file,
    )
