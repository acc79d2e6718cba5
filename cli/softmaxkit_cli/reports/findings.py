"""A comparison's record in words, for the terminal and the page alike."""

# On Python 3.15 a report that only lists its notes then starts sooner. Python 3.14 ignores this.
__lazy_modules__ = ["softmaxkit.verify.records", "softmaxkit.verify.wording"]

import math
import shlex
from collections.abc import Iterator

from softmaxkit.verify.records import Positions, spelt
from softmaxkit.verify.wording import contrasted, counted, times
from softmaxkit_cli.records import Record
from softmaxkit_cli.reports.plain import computation

Fact = tuple[str, str]
OPERANDS = {"dy": "gradient", "add_to": "added to"}
UNEXPECTED = {"nan": "NaN", "infinity": "infinite", "finite": "finite where NaN or inf is right", "zero": "zero"}
WORST_HEADINGS = ("worst entries", ">expected", ">observed", ">allowance used")
PERCENTILES = {"p50": "median", "p90": "90% within", "p99": "99% within", "max": "at most"}
MOST_NAMED, FEW_FLIPS = 10, 3


def share(value: float) -> str:
    return f"{value:.1%}" if value <= 1 else times(value) if value < math.inf else "inf"


def label(tensor: Record) -> str:
    return str(tensor["name"] or tensor.get("input", '""'))


def subject(record: Record) -> str:
    """What a page is about."""
    if "b" in record:
        return f"{record['b']} against {record['a']}"
    first, *others = record["tensors"]
    return str(record.get("model") or first["observed"] + f" and {len(others):,} more" * bool(others))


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


def diagnosis(tensor: Record, in_full: bool) -> Iterator[Fact]:
    """The causes or, for want of one, the pattern; then where it fails."""
    causes, pattern = tensor.get("causes", ()), tensor["pattern"]
    for place, cause in enumerate(causes):
        is_alternative = place and not cause["also"]
        yield "or" if is_alternative else "and" if place else "cause", f"{cause['id']}: {cause['summary']}"
        if in_full or not is_alternative:
            yield "fix", cause["fix"]
        if cause["accept_with"] and not cause["also"] and (in_full or not is_alternative):
            yield "accept with", shlex.join(cause["accept_with"])
    if tensor.get("accept_with"):
        yield (
            "if intended",
            f"for a model in another precision, judge the distributions: {shlex.join(tensor['accept_with'])}",
        )
    if pattern and (in_full or not causes):
        yield "pattern", f"{pattern['kind']}: {pattern['summary']}"
    if pattern and not (causes or tensor.get("accept_with")):
        yield "look at", pattern["look_at"]
    if pattern and pattern["where"]:
        yield "where", spelt([Positions(**one) for one in pattern["where"]])


def remarks(tensor: Record) -> Iterator[Fact]:
    """What belongs in even the shortest report."""
    yield from _distributions(tensor.get("distributions"))
    yield from (("note", note) for note in tensor["notes"])
    if tensor["status"] == "pass" and tensor.get("unexercised"):
        yield "not exercised", "; ".join(tensor["unexercised"])


def statistics(tensor: Record) -> Iterator[Fact]:
    if not (errors := tensor["errors"]):
        return
    if tensor.get("rule"):
        yield "rule", tensor["rule"]
    worst = (
        f"{share(errors['worst_share'])}{' of' * (errors['worst_share'] <= 1)} the"
        if errors["worst_share"] < math.inf
        else "beyond any"
    )
    yield "worst error", f"{worst} allowance"
    yield "furthest apart", f"by {errors['largest_error']:.3g}"
    rows = f"{errors['failing_rows']:,} of {counted(errors['rows'], 'row')}"
    yield "failing", f"{rows}, {errors['failing_entries']:,} of {counted(errors['entries'], 'entry')}"
    if kinds := [f"{count:,} {UNEXPECTED[kind]}" for kind, count in errors["unexpected"].items() if count]:
        yield "of those", ", ".join(kinds)
    if errors["skipped_rows"]:
        yield "left out", counted(errors["skipped_rows"], "row")
    yield "error in ULPs", _percentiles(errors["ulps"])
    yield "relative error", _percentiles(errors["relative"])
    if distributions := tensor.get("distributions"):
        yield "KL", _percentiles(distributions["kl"])
        yield "mass moved", _percentiles(distributions["total_variation"])
    if "a" not in tensor:
        yield from _rows(tensor)


def _percentiles(values: Record) -> str:
    return ", ".join(f"{PERCENTILES[name]} {value:.3g}" for name, value in values.items())


def _distributions(found: Record | None) -> Iterator[Fact]:
    if not found:
        return
    yield "KL", f"mean {found['mean_kl']:.3g}, median {found['kl']['p50']:.3g}, at most {found['kl']['max']:.3g}"
    yield "agreement", f"top-1 {found['top_1']:.2%}, top-{found['k']} {found['top_k']:.2%}"
    if count := found["flipped_rows"]:
        shown = [f"{flip['a']} to {flip['b']} at {flip['row']}" for flip in found["flips"][:FEW_FLIPS]]
        yield "top choice", f"flips in {counted(count, 'row')}: {', '.join([*shown, *['...'] * (count > len(shown))])}"
    if found["perplexities"]:
        a, b = found["perplexities"]
        yield "perplexity", f"A {a:.5g}, B {b:.5g} ({b / a - 1:+.2%})"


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
    if tensor["lse"]:
        yield "log-sum-exp", f"its worst error uses {share(tensor['lse']['worst_share'])} of its allowance"
    if tensor["nan_rows"]:
        yield "NaN rows", f"{tensor['nan_rows']:,}, from NaN or +inf in the input"


def worst_entries(tensor: Record) -> list[list[str]]:
    spots = tensor["errors"]["worst"] if tensor["errors"] and tensor["status"] == "fail" else []
    shown = [spot for spot in spots if spot["share"] > 1] or spots
    return [[str(one["at"]), *contrasted(one["expected"], one["observed"]), share(one["share"])] for one in shown]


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
    if "kind" in tensors[0]:
        lines = [[label(one), one["kind"], *outcome(one), finding(one)] for one in tensors]
        return ["site", "kind", "result", ">allowance", "cause"], lines
    by_kl = any(one.get("distributions") for one in tensors)
    headings = [
        "tensor",
        "result",
        ">allowance",
        *[">worst KL"] * by_kl,
        "cause" if "causes" in tensors[0] else "pattern",
    ]
    return headings, [[label(one), *outcome(one), *[_worst_kl(one)] * by_kl, finding(one)] for one in tensors]


def outcome(tensor: Record) -> list[str]:
    return [tensor["status"].upper(), share(tensor["errors"]["worst_share"]) if tensor["errors"] else ""]


def _worst_kl(tensor: Record) -> str:
    return f"{tensor['distributions']['kl']['max']:.3g}" if tensor.get("distributions") else ""


def finding(tensor: Record) -> str:
    """The cause or else the pattern, in a word."""
    if not tensor["errors"]:
        return "transposed" if tensor["transpose"] else "shape"
    return str(
        tensor["causes"][0]["id"] if tensor.get("causes") else tensor["pattern"]["kind"] if tensor["pattern"] else ""
    )


def notes(record: Record) -> list[Fact]:
    left_out = [("left out", f"{one['name']}: {one['error']}") for one in record["left_out"][:MOST_NAMED]]
    return left_out + [("note", note) for note in record["notes"]]


def _of_model(record: Record) -> Iterator[Fact]:
    for label, key in (("hazard", "summary"), ("not checked", "reason")):
        sites: dict[str, list[str]] = {}
        for one in record["hazards" if label == "hazard" else "unchecked"]:
            sites.setdefault(f"{one['id']}: {one[key]}" if "id" in one else one[key], []).append(one["site"])
        for text, (first, *others) in sites.items():
            yield label, f"{first}{f' and {len(others):,} more' * bool(others)}: {text}"
    yield "engine", record["backend_version"] + f", computing in {record['compute']}" * bool(record["compute"])
    moved = f"moved the final outputs by up to {record['moved']:.2g} of their size"
    yield "tapping", moved if record["moved"] else "left the final outputs as they were"
    if record["saved"]:
        yield "saved", shlex.join(["softmaxkit", "batch", record["saved"]])


def closing(record: Record) -> Iterator[Fact]:
    for side in "ab":
        if names := record.get(f"only_in_{side}"):
            more = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
            yield f"only in {side.upper()}", ", ".join(names[:MOST_NAMED]) + more
    yield from _of_model(record) if "model" in record else ()
    yield from notes(record)
    if record.get("repro"):
        yield "reproduce", shlex.join(["sh", record["repro"]["script"]])
    if record.get("report"):
        yield "report", record["report"]
