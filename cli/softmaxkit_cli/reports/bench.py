import csv
import re

from rich.console import Console
from rich.table import Table
from rich.text import Text

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports.plain import computation, duration, printable
from softmaxkit_cli.reports.terminal import facts, table

HEADINGS = ("backend", ">1st call", ">median", ">±", ">GB/s", ">ratio", ">of copy", ">err/eps")
SERIES_HEADINGS = ("series", ">entries", ">arrays", ">tensors", ">PyTorch", ">on arrays", ">on tensors")
BAR_CELLS, COLUMN_GAP = 9, 2
GPU_NOTE = "device events around kernels alone, from a cold cache; transfers are not included"


def draw(record: Record, console: Console) -> None:
    {"table": _draw_table, "csv": _write_csv, "markdown": _write_markdown}[record["format"]](record, console)


def _cells(result: Record) -> list[str]:
    return [
        result["backend"] + "*" * (result["form"] == "adapted"),
        duration(result["first_call_seconds"]),
        duration(result["median_seconds"]),
        f"{result['uncertainty_seconds'] / result['median_seconds']:.0%}",
        _speed(result["gigabytes_per_second"]),
        f"{result['ratio_to_fastest']:.2f}x",
        f"{result['share_of_copy']:.0%}",
        f"{result['error_eps']:.3g}",
    ]


def _series_rows(record: Record) -> list[list[str]]:
    """The time of a call, and PyTorch's over ours."""
    return [
        [
            one["name"],
            f"{one['mean_entries']:,.0f}",
            *(duration(one["seconds"][caller]) for caller in ("arrays", "tensors", "torch")),
        ]
        + [f"{one['seconds']['torch'] / one['seconds'][caller]:.2f}x" for caller in ("arrays", "tensors")]
        for one in record["series"]
    ]


def _speed(gigabytes_per_second: float) -> str:
    return format(gigabytes_per_second, ".3g" if gigabytes_per_second < 100 else ".0f")


def _gpu_facts(case: Record) -> str:
    there, back = (duration(case["transfer_seconds"][way]) for way in ("to_device", "to_host"))
    return f"device copy {_speed(case['copy_gigabytes_per_second'])} GB/s; transfer {there} to the GPU, {back} back"


def _title(case: Record) -> str:
    operands = [operand for operand in case["operands"] if operand != "dy"]
    return ", ".join([f"{case['dtype']} {case['shape']}", computation(case), *operands])


def _closing(record: Record) -> list[tuple[str, str]]:
    lines = [("machine", f"{record['processor']}, {record['threads']} thread{'s' * (record['threads'] > 1)}")]
    lines.append(("engines", "; ".join(record["versions"].values())))
    lines += [("note", note) for note in record["notes"]]
    if any(result["form"] == "adapted" for case in record["cases"] for result in case["results"]):
        lines.append(("*", "includes the NumPy adapter, as the engine lacks this type"))
    several = len({case["name"] for case in record["cases"]}) > 1
    lines += [(one["name"], one["calls"]) for one in record["series"]]
    if summary := record["summary"]:
        lines.append(("native", _comparison(summary, "the fastest peer", several)))
    if summaries := record["gpu_summary"]:
        lines.append(("GPU times", GPU_NOTE))
        others = {"a device copy" if name == "copy" else name: summary for name, summary in summaries.items()}
        lines += [("cuda", _comparison(summary, other, several)) for other, summary in others.items() if summary]
    return lines


def _comparison(summary: Record, other: str, several: bool) -> str:
    spread = f" (geometric mean); least {summary['least']:.2f}x, on {summary['least_case']}"
    return f"{summary['geometric_mean']:.2f}x the speed of {other}{spread * several}"


def _results_table(results: list[Record], console: Console) -> Table:
    """Bars get the room that the numbers leave, if that is enough for their heading."""
    bare = table(HEADINGS, map(_cells, results))
    cells = min(BAR_CELLS, console.width - console.measure(bare).maximum - COLUMN_GAP)
    if cells < len("speed"):
        return bare
    full = "#" if console.options.ascii_only else "█"
    rows = ([*_cells(result), full * max(1, round(cells / result["ratio_to_fastest"]))] for result in results)
    return table((*HEADINGS, "speed"), rows)


def _draw_table(record: Record, console: Console) -> None:
    for case in record["cases"]:
        place = ", on the GPU" * (case["device"] == "gpu")
        console.print(Text.assemble((printable(case["name"]), "bold"), f"  {_title(case)}{place}"))
        console.print(_results_table(case["results"], console))
        if case["transfer_seconds"]:
            console.print(_gpu_facts(case))
        for engine, reason in case["refusals"].items():
            console.print(f"{engine}: {printable(reason)}", style="dim")
        console.print()
    if record["series"]:
        console.print(table(SERIES_HEADINGS, _series_rows(record)), "")
    console.print(facts(_closing(record)))


def _write_csv(record: Record, console: Console) -> None:
    rows = [
        {"case": _as_cell(case["name"]), "work": _title(case), "threads": record["threads"], **result}
        | {f"{way}_seconds": seconds for way, seconds in (case["transfer_seconds"] or {}).items()}
        for case in record["cases"]
        for result in case["results"]
    ]
    rows += [
        {"case": one["name"], "work": one["calls"], "threads": record["threads"]}
        | {f"{caller}_seconds": seconds for caller, seconds in one["seconds"].items()}
        for one in record["series"]
    ]
    columns = dict.fromkeys(column for row in rows for column in row)
    writer = csv.DictWriter(console.file, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


def _as_cell(text: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return "'" * text.startswith(("=", "+", "-", "@")) + printable(text)


def _write_markdown(record: Record, console: Console) -> None:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", printable(text))

    headings = SERIES_HEADINGS if record["series"] else ("case", *HEADINGS)
    rows = [[one.removeprefix(">") for one in headings], ["---" + ":" * one.startswith(">") for one in headings]]
    rows += [list(map(escaped, row)) for row in _series_rows(record)]
    rows += [
        list(map(escaped, [case["name"], *_cells(result)])) for case in record["cases"] for result in case["results"]
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    notes = [(case["name"], _gpu_facts(case)) for case in record["cases"] if case["transfer_seconds"]]
    print(
        *lines,
        "",
        *(f"- {escaped(label)}: {escaped(text)}" for label, text in notes + _closing(record)),
        sep="\n",
        file=console.file,
    )
