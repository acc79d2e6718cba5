"""A comparison's record in words, for the terminal and the page alike."""

import math
import shlex
from collections.abc import Iterator

from softmaxkit.verify.wording import counted, times
from softmaxkit_cli.records import Record
from softmaxkit_cli.reports.plain import computation

Fact = tuple[str, str]
OPERANDS = {"dy": "gradient", "add_to": "added to"}
UNEXPECTED = {"nan": "NaN", "infinity": "infinite", "finite": "finite where NaN or inf is right", "zero": "zero"}
WORST_HEADINGS = ("worst entries", ">expected", ">observed", ">allowance used")
MOST_NAMED = 10


def share(value: float) -> str:
    return f"{value:.1%}" if value <= 1 else times(value) if value < math.inf else "inf"


def label(tensor: Record) -> str:
    return str(tensor["name"] or tensor.get("input", '""'))


def inputs(tensor: Record) -> list[Fact]:
    operands = [(OPERANDS.get(operand, operand), name) for operand, name in tensor["operands"].items()]
    return [("input", f"{tensor['input']}  {tensor['dtype']} {tensor['shape']}"), *operands]


def identity(tensor: Record) -> list[Fact]:
    """What was compared."""
    if "a" in tensor:
        sides = ((side.upper(), tensor[side]) for side in "ab")
        return [(letter, f"{side['tensor']}  {side['dtype']} {side['shape']}") for letter, side in sides]
    return [
        *inputs(tensor),
        ("observed", f"{tensor['observed']}  {tensor['out_dtype']}"),
        ("checked as", f"{computation(tensor)}, computed in {tensor['compute']}"),
    ]


def causes(tensor: Record) -> Iterator[Fact]:
    for cause in tensor.get("causes", ()):
        yield "cause", f"{cause['id']}: {cause['summary']}"
        yield "fix", cause["fix"]
        if cause["accept_with"]:
            yield "accept with", shlex.join(cause["accept_with"])
    if (
        tensor["status"] == "fail"
        and tensor["errors"]
        and tensor["errors"]["failing_rows"]
        and not tensor.get("causes")
    ):
        if "causes" in tensor:
            yield "cause", "no known cause"
        yield "errors lie at", "; ".join(map(_cluster, tensor["errors"]["clusters"])) or "the only row"


def _cluster(cluster: Record) -> str:
    axis, first, last, length = (cluster[key] for key in ("axis", "first", "last", "length"))
    if cluster["fraction"] == 1:
        return f"axis {axis}: all"
    if first == last:
        return f"axis {axis}: only {first}"
    solid = cluster["fraction"] * length >= last - first + 0.5
    return f"axis {axis}: {first} to {last}" + ("" if solid else f" ({100 * cluster['fraction']:.2g}% of {length:,})")


def statistics(tensor: Record) -> Iterator[Fact]:
    if not (errors := tensor["errors"]):
        return
    if tensor.get("rule"):
        yield "rule", tensor["rule"]
    worst = f"{share(errors['worst_share'])} of the" if errors["worst_share"] < math.inf else "beyond any"
    yield "worst error", f"{worst} allowance; largest {errors['largest_error']:.3g}"
    rows = f"{errors['failing_rows']:,} of {counted(errors['rows'], 'row')}"
    yield "failing", f"{rows}, {errors['failing_entries']:,} of {counted(errors['entries'], 'entry')}"
    if kinds := [f"{count:,} {UNEXPECTED[kind]}" for kind, count in errors["unexpected"].items() if count]:
        yield "of those", ", ".join(kinds)
    if errors["skipped_rows"]:
        yield "left out", counted(errors["skipped_rows"], "row")
    yield "ULP error", _percentiles(errors["ulps"])
    yield "relative", _percentiles(errors["relative"])
    yield from _distributions(tensor["distributions"]) if "a" in tensor else _rows(tensor)


def _percentiles(values: Record) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in values.items())


def _distributions(found: Record | None) -> Iterator[Fact]:
    if found:
        yield "KL", _percentiles(found["kl"])
        yield "variation", _percentiles(found["total_variation"])
        yield "agreement", f"top-1 {found['top_1']:.2%}, top-{found['k']} {found['top_k']:.2%}"


def _rows(tensor: Record) -> Iterator[Fact]:
    sums, empty = tensor["row_sums"], tensor["empty_rows"]
    if sums and sums["least"] is not None:
        wrong = f"; wrong in {counted(sums['failing_rows'], 'row')}" * bool(sums["failing_rows"])
        yield "row sums", f"{sums['least']:.8g} to {sums['most']:.8g}{wrong}"
    if sums and sums["dropped_mass"] is not None:
        yield "dropped mass", f"up to {sums['dropped_mass']:.3g} in a row" if sums["dropped_mass"] else "none"
    if empty["rows"]:
        yield (
            "empty rows",
            f"{empty['rows']:,}" + f", of which {empty['uniform']:,} accepted as uniform" * bool(empty["uniform"]),
        )
    if tensor["nan_rows"]:
        yield "NaN rows", f"{tensor['nan_rows']:,}, from NaN or +inf in the input"
    if tensor["status"] == "pass" and tensor["unexercised"]:
        yield "not exercised", "; ".join(tensor["unexercised"])


def worst_entries(tensor: Record) -> list[list[str]]:
    spots = tensor["errors"]["worst"] if tensor["errors"] and tensor["status"] == "fail" else []
    shown = [spot for spot in spots if spot["share"] > 1] or spots
    return [[str(one["at"]), f"{one['expected']:.8g}", f"{one['observed']:.8g}", share(one["share"])] for one in shown]


def histogram(tensor: Record) -> list[tuple[str, float]]:
    """Each bin's label, and its part of the sample. Empty bins at either end are left out."""
    bins = tensor["errors"]["histogram"] if tensor["errors"] else []
    filled = [number for number, one in enumerate(bins) if one["entries"]]
    if not filled:
        return []
    labels = [f"<= {one['up_to_ulps']:g} ULP" for one in bins[:-1]] + [f"> {bins[-2]['up_to_ulps']:g} ULP"]
    return [(labels[at], bins[at]["entries"] / tensor["errors"]["sampled"]) for at in range(filled[0], filled[-1] + 1)]


def overview(tensors: list[Record]) -> tuple[list[str], list[list[str]]]:
    """The headings of a table with a row for each tensor, and those rows."""
    last = "cause" if "causes" in tensors[0] else ">max KL" if any(one["distributions"] for one in tensors) else "shape"
    return ["tensor", "result", ">allowance", ">max error", ">failing", last], [_line(one, last) for one in tensors]


def _line(tensor: Record, last: str) -> list[str]:
    errors, start = tensor["errors"], [label(tensor), tensor["status"].upper()]
    if not errors:
        return [*start, "", "", "transposed" if tensor["transpose"] else "shape", ""]
    if last == "cause":
        ending = tensor["causes"][0]["id"] if tensor["causes"] else ""
    else:
        ending = (
            str(tensor["a"]["shape"]).replace(" ", "")
            if last == "shape"
            else f"{tensor['distributions']['kl']['max']:.3g}"
        )
    return [
        *start,
        share(errors["worst_share"]),
        f"{errors['largest_error']:.3g}",
        f"{errors['failing_entries']:,}",
        ending,
    ]


def notes(record: Record) -> list[Fact]:
    left_out = [("left out", f"{one['name']}: {one['error']}") for one in record["left_out"][:MOST_NAMED]]
    return left_out + [("note", note) for note in record["notes"]]


def closing(record: Record) -> Iterator[Fact]:
    for side in "ab":
        if names := record.get(f"only_in_{side}"):
            more = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
            yield f"only in {side.upper()}", ", ".join(names[:MOST_NAMED]) + more
    yield from notes(record)
    if record.get("repro"):
        yield "reproduce", shlex.join(["sh", record["repro"]["script"]])
    if record.get("report"):
        yield "report", record["report"]
