"""The record that every job ends in, and from which every report is drawn."""

from typing import Any

Record = dict[str, Any]  # plain JSON data, except that floats may be NaN or infinite
SCHEMA = 1
EXIT_STATUS = {"ok": 0, "pass": 0, "fail": 1, "error": 2}
INTERRUPTED = 130


def new_record(command: str | None, **fields: object) -> Record:
    empty: Record = {"schema": SCHEMA, "command": command, "status": "ok", "error": None, "notes": [], "seconds": 0.0}
    return (
        empty | ({"causes": [], "pattern": None} if command in ("check", "check-attention", "audit") else {}) | fields
    )
