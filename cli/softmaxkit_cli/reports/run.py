# On Python 3.15 a run without --check then starts sooner. Python 3.14 ignores this.
__lazy_modules__ = ["softmaxkit_cli.reports.comparison"]

from rich.console import Console

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports import findings
from softmaxkit_cli.reports.comparison import draw as draw_comparison
from softmaxkit_cli.reports.plain import computation, duration
from softmaxkit_cli.reports.terminal import facts, table


def draw(record: Record, console: Console) -> None:
    tensors = record["tensors"]
    rows: list[tuple[str, object]] = [("computed", computation(tensors[0]))]
    rows += _files(tensors[0]) if len(tensors) == 1 else []
    rows += findings.notes(record)
    rows.append(("backend", f"{record['backend']}: {record['backend_version']}"))
    rows.append(
        (
            "time",
            ", ".join(f"{name} {duration(seconds)}" for name, seconds in record["timings"].items() if seconds),
        )
    )
    if record["gigabytes_per_second"]:
        rows.append(("kernel", f"{record['gigabytes_per_second']:.3g} GB/s{_tiling(tensors)}"))
    console.print(facts(rows))
    if len(tensors) > 1:
        lines = ((one["input"], f"{one['dtype']} {one['shape']}", one["output"] or "not saved") for one in tensors)
        console.print("", table(("input", "type", "output"), lines))
    elif tensors[0]["preview"]:
        console.print("", _preview(tensors[0]["preview"], console.width), "Not saved: add -o FILE.")
    if "summary" in record:
        console.print()
        draw_comparison(record | {"notes": [], "left_out": []}, console)


def _files(tensor: Record) -> list[tuple[str, object]]:
    return [*findings.inputs(tensor), ("output", f"{tensor['output'] or 'preview'}  {tensor['out_dtype']}")]


def _tiling(tensors: list[Record]) -> str:
    count, passes = sum(one["tiles"] for one in tensors), max(one["passes"] for one in tensors)
    return (f", {count:,} tiles" if count > len(tensors) else "") + (f", {passes} passes" if passes > 1 else "")


def _preview(rows: list[Record], width: int) -> object:
    labels = ["[" + ",".join(":" if index is None else str(index) for index in row["index"]) + "]" for row in rows]
    count = max(1, min(len(rows[0]["values"]), (width - len(labels[-1])) // 12))
    lines = (
        [label, *(f"{value:.4g}" for value in row["values"][:count])] for label, row in zip(labels, rows, strict=True)
    )
    return table(["row", *(f">{position}" for position in range(count))], lines)
