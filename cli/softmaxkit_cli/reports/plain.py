"""Records as strict JSON, and text that is safe to print. Needs no Rich, so that --json starts sooner."""

import json
import math
from typing import NamedTuple

from softmaxkit_cli.records import Record


def to_json(record: Record) -> str:
    """One line. JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    return json.dumps(_strict(record), allow_nan=False)


def _strict(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list | tuple) else value


def printable(text: object) -> str:
    """With control characters spelt out, so that a name can't move the cursor or start a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.{2 if seconds < 10 * scale else 1 if seconds < 100 * scale else 0}f} {unit}"
    return f"{seconds * 1e6:.{1 if seconds < 1e-4 else 0}f} µs"


def computation(tensor: Record) -> str:
    """A problem's record in one phrase."""
    words = [tensor["op"] + (" backward" if tensor["direction"] == "backward" else "")]
    words[0] += (
        f" with scores {tensor['scores']}"
        if "scores" in tensor
        else f" along axis {','.join(map(str, tensor['axis']))}"
    )
    for name, value in tensor["options"].items():
        words.append(
            name.replace("_", " ")
            + ("" if value is True else f" {value:g}" if isinstance(value, float) else f" {value}")
        )
    return ", ".join(words)


class Reason(NamedTuple):
    """Why a job didn't pass."""

    label: str  # to group by
    message: str
    case: str = ""  # the tensor that fails first
    fix: str = ""


def reason_for(record: Record) -> Reason:
    if record["error"]:
        return Reason("error", record["error"])
    tensor: Record = next((one for one in record.get("tensors", ()) if one.get("status") == "fail"), {})
    case = (
        tensor["b"]["tensor"]
        if "b" in tensor
        else tensor.get("input" if record["command"] == "run" else "observed", "")
    )
    if causes := record.get("causes"):
        return Reason(causes[0]["id"], causes[0]["summary"], case, causes[0]["fix"])
    label = "no known cause" if "causes" in record else "mismatch"
    if pattern := tensor.get("pattern"):
        return Reason(label, f"{pattern['kind']}: {pattern['summary']}", case, f"Look at {pattern['look_at']}.")
    return Reason(label, record.get("summary") or "the result is wrong", case)
