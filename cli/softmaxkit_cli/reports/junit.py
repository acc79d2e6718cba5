"""A batch's results as JUnit XML, for CI systems."""

import shutil
from collections import Counter
from typing import IO
from xml.etree import ElementTree

from softmaxkit_cli.records import Record
from softmaxkit_cli.reports.plain import printable, reason_for

ELEMENTS = {"fail": "failure", "error": "error"}


def case_for(record: Record) -> bytes:
    name, seconds = printable(f"line {record['line']}: {record['job']}"), f"{record['seconds']:.4f}"
    case = ElementTree.Element("testcase", name=name, classname=f"softmaxkit.{record['command']}", time=seconds)
    if record["status"] in ELEMENTS:
        kind, message, tensor, fix = reason_for(record)
        headline = printable(f"{tensor}: " * bool(tensor) + message + f". Fix: {fix}" * bool(fix))
        element = ElementTree.SubElement(case, ELEMENTS[record["status"]], type=kind, message=headline)
        element.text = "\n".join(
            map(printable, [record.get("summary") or message, *[fix] * bool(fix), *record["notes"]])
        )
    return bytes(ElementTree.tostring(case, "utf-8")) + b"\n"


def write(file: IO[bytes], counts: Counter[str], seconds: float, cases: IO[bytes]) -> None:
    """`cases` holds the output of `case_for`: the counts must come first, and are known last."""
    totals = f'tests="{counts.total()}" failures="{counts["fail"]}" errors="{counts["error"]}" time="{seconds:.3f}"'
    file.write(f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites><testsuite name="softmaxkit" {totals}>\n'.encode())
    cases.seek(0)
    shutil.copyfileobj(cases, file)
    file.write(b"</testsuite></testsuites>\n")
