"""The records of many jobs, counted and grouped by cause."""

from collections import Counter
from typing import IO

from softmaxkit_cli.records import EXIT_STATUS, Record
from softmaxkit_cli.reports import junit
from softmaxkit_cli.reports.plain import reason_for

ERRORS_APART = 5  # the first ones get a group for each message
LINES_LISTED = 10  # for each cause


class Outcomes:
    def __init__(self, junit_cases: IO[bytes] | None) -> None:
        self.junit_cases, self.counts = junit_cases, Counter[str]()
        self.groups: dict[str, Record] = {}

    def add(self, record: Record) -> None:
        self.counts[record["status"]] += 1
        if self.junit_cases:
            self.junit_cases.write(junit.case_for(record))
        if EXIT_STATUS[record["status"]]:
            cause, message, case, fix = reason_for(record)
            key = f"{cause} {fix}"  # which sets patterns apart
            if cause == "error":
                listed = message in self.groups or self.counts["error"] <= ERRORS_APART
                key, cause = (message, cause) if listed else ("other errors",) * 2
            first = {"first": message, "case": case or None, "fix": fix or None}
            group = self.groups.setdefault(key, {"cause": cause, "jobs": 0, "lines": []} | first)
            group["jobs"] += 1
            if len(group["lines"]) < LINES_LISTED:
                group["lines"].append(record["line"])

    def summary(self) -> Record:
        return {
            "status": next(status for status in ("error", "fail", "pass", "ok") if self.counts[status]),
            "jobs": self.counts.total(),
            "counts": {status: self.counts[status] for status in EXIT_STATUS},
            "groups": sorted(self.groups.values(), key=lambda group: -group["jobs"]),
        }
