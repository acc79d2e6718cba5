from rich.console import Console

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports import findings
from softmaxkit_cli.reports.terminal import facts, table


def draw(record: Record, console: Console) -> None:
    tensors = record["tensors"]
    rows = [("file", f"{record['file']}  {record['format']}, {len(tensors):,} tensor{'s' * (len(tensors) != 1)}")]
    rows += [("metadata", f"{key}: {value}") for key, value in record["metadata"].items()]
    console.print(facts([*rows, *findings.notes(record)]))
    with_stats = any(tensor["stats"] for tensor in tensors)
    lines = (
        [one["name"] or "-", one["dtype"], str(one["shape"]).replace(" ", ""), *_values(one["stats"])]
        for one in tensors
    )
    if tensors:
        console.print("", table(["name", "dtype", "shape", *["values", "looks like"] * with_stats], lines))


def _values(stats: Record | None) -> list[str]:
    if not stats:
        return []
    parts = [] if stats["min"] is None else [f"{stats['min']:.4g} to {stats['max']:.4g}", f"mean {stats['mean']:.4g}"]
    counts = (("nan", "NaN"), ("positive_inf", "+inf"), ("negative_inf", "-inf"))
    parts += [f"{stats[key]:,} {label}" for key, label in counts if stats[key]]
    along = f" along axis {' and '.join(map(str, stats['axes']))}" if stats["axes"] else ""
    return [", ".join(parts), stats["looks_like"] + along]
