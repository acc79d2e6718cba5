"""The library's verdicts as records, and the page that is drawn from one."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from softmaxkit.verify import wording
from softmaxkit.verify.records import Comparison, Difference, Verdict
from softmaxkit_cli.errors import flags_for
from softmaxkit_cli.formats import writing
from softmaxkit_cli.records import Record

MOST_PICTURED = 8  # tensors on a page
OF_COLLECTIONS = ("first_divergence", "only_in_a", "only_in_b")
UNRECORDED = ("passed", "plots", "case", "maps", "failing_rows", "tensors", *OF_COLLECTIONS)


def plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = [plain(item) for item in value]
        return dict(zip(value._fields, items, strict=True)) if hasattr(value, "_fields") else items
    return value


def fields_of(comparison: Comparison, names: Sequence[str] = ()) -> Record:
    """By default, those of one tensor."""
    names = names or [field.name for field in dataclasses.fields(comparison) if field.name not in UNRECORDED]
    record = {"status": "pass" if comparison else "fail"} | {name: plain(getattr(comparison, name)) for name in names}
    if isinstance(comparison, Verdict):
        record["causes"] = [
            cause._asdict() | {"accept_with": flags_for(cause.accept_with)} for cause in comparison.causes
        ]
    if isinstance(comparison, Difference) and "accept_with" in record:
        record["accept_with"] = flags_for(comparison.accept_with)
    return record


def overall(tensors: Sequence[Record]) -> Record:
    """The status, summary and causes of several checks: those of the first that fails."""
    failing = [tensor for tensor in tensors if tensor["status"] == "fail"]
    leading = (failing or tensors)[0]
    summary = leading["summary"]
    if len(tensors) > 1 and failing:
        count = f"{len(failing):,} of {len(tensors):,} tensors fail{not_compared(tensors)}"
        summary = f"{count}, first {leading['name']}. {summary}"
    elif len(tensors) > 1:
        worst = max(tensor["errors"]["worst_share"] for tensor in tensors)
        precisions = " and ".join(sorted({tensor["precision"] for tensor in tensors}))
        summary = (
            f"All {len(tensors):,} tensors are within the allowance for {precisions}; the worst uses {worst:.1%} of it"
        )
        summary += f"{not_compared(tensors)}."
    return {"status": leading["status"], "summary": summary, "causes": leading["causes"], "pattern": leading["pattern"]}


def not_compared(tensors: Sequence[Record]) -> str:
    return wording.not_compared(*(sum(one["errors"][name] for one in tensors) for name in wording.UNCOMPARED))


class Page:
    """The HTML report, if one is wanted. It pictures the first tensors that fail or, if none does, the first."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._pictured: dict[bool, dict[int, Comparison]] = {False: {}, True: {}}  # by whether they pass
        if path:
            writing.require_writable(path)

    @property
    def wants_maps(self) -> bool:
        return self.path is not None and len(self._pictured[False]) < MOST_PICTURED

    def offer(self, number: int, comparison: Comparison) -> None:
        if comparison.maps and len(self._pictured[comparison.passed]) < MOST_PICTURED:
            self._pictured[comparison.passed][number] = comparison

    def write(self, command: str, record: Record, notes: list[str]) -> Record:
        if self.path:
            from softmaxkit_cli.reports.page import render

            text = render(record | {"command": command, "notes": notes}, self._pictured[False] or self._pictured[True])
            with writing.replacing(self.path) as file:
                file.write(text.encode())
        return record | {"report": self.path and str(self.path)}
