"""Numbers as C, NumPy, PyTorch and spreadsheets print them: in rows, or in nested brackets."""

import io
import re
from collections import Counter
from dataclasses import replace
from typing import IO

import numpy as np

from softmaxkit import dtypes
from softmaxkit.dtypes import F32, Array, DType
from softmaxkit.sources import Shape, everything
from softmaxkit.verify.precision import Precision, of_digits, of_steps
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.stored import Catalogue, Member, Stored, file_size, read_bytes
from softmaxkit_cli.formats.workspace import Workspace

FORMAT = "text"
LARGEST = 256 << 20
MOST_OBJECTS = 10_000_000  # of what is parsed one at a time: lists, and the values in a JSON object
SAMPLED = 100_000  # characters at either end, whose digits are counted
F32_DIGITS = 9
MISSING = ("na", "n/a", "null", "none")

_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.ASCII)
_PARTS = re.compile(r"(\d*)\.?(\d*)(e[-+]?\d+)?", re.ASCII)
_PLAIN = str.maketrans(
    {"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u200b": "", "\ufeff": "", '"': "", "'": "", "{": "[", "}": "]"}
)
# What printers put around numbers, in lower case, by a piece of text without which it can't occur.
_REWRITES = (
    ("#", r"1\.#inf0*", "inf"),
    ("#", r"1\.#(?:ind|qnan)0*", "nan"),
    ("#", r"(?m)(?<!\S)#(?!div/|n/a|num!|value!|ref!|name\?).*$", ""),
    ("```", r"```\w*", ""),
    ("//", r"(?m)//.*$", ""),
    ("nan(", r"nan\(\w*\)", "nan"),
    ("np.", r"np\.\w{1,12}\(([^()\[\]]*)\)", r"\1"),
    ("=", r",\s*(?:dtype|device|grad_fn|requires_grad|shape|size)=[^\[\]]*\)", ")"),
    ("=", r"(?m)^[^=\n]{1,200}=(?=\s*[\w.(]{0,20}\s*\[)", ""),
    ("f", r"(?<=[\d.])f\b", ""),
    ("true", "true", "1"),
    ("false", "false", "0"),
)


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    stored = parsed(files, label, decoded(label, file))
    return Catalogue(FORMAT, {"": Member.opened_by(lambda: stored)})


def decoded(label: str, file: IO[bytes]) -> str:
    if file_size(file) > LARGEST:
        raise CommandError(
            f"{label} is over the limit of {LARGEST >> 20} MiB for text; save it as .npy, or as raw bytes"
        )
    content = read_bytes(file, 0, LARGEST)
    if b"\0" in content:
        raise CommandError(f"{label} is UTF-16 or binary; save text as UTF-8, and give a raw dump the extension .bin")
    return content.decode("utf-8-sig", "replace")


def require_few(label: str, what: str, count: int) -> None:
    if count > MOST_OBJECTS:
        raise CommandError(f"{label} has more than {MOST_OBJECTS:,} {what}; save them as .npy or .safetensors")


def parsed(files: Workspace, label: str, text: str) -> Stored:
    require_few(label, "lists", sum(map(text.count, "[{")))
    text = text.replace("\r\n", "\n").replace("\r", "\n").translate(_PLAIN).lower()
    for sign, pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text) if sign in text else text
    if re.search(r"(?:\.\.\.|\u2026)[ ,]*(?:\n\s*)?(?:[-\d\[]|nan|inf)", text[max(0, _first_number(text)) :]):
        advice = "np.set_printoptions(threshold=sys.maxsize), or torch.set_printoptions(profile='full')"
        raise CommandError(f"{label} was shortened with ... when it was printed; print all of it, after {advice}")
    opening = re.search(r"(?m)^(?:[^\[\n]{0,200}[:(])?[ \t]*\[[\s\[]*(?:[-+.\d]|nan|inf|null|n/a)", text)
    text, shape = _nested(label, text[opening.start() :]) if opening else (_table(files, label, text), None)
    values = _values(label, text)
    values = values.reshape(shape or (values.shape if min(values.shape) > 1 else -1))
    printed, digits = _printed(text[:SAMPLED].split()[:-1] + text[-SAMPLED:].split()[len(text) > SAMPLED :])
    if not re.search("[.en]", text) and np.abs(values).max() < 2**53:
        return files.store(label, values.astype(np.int64))
    with np.errstate(over="ignore"):
        narrow = values.astype(F32)
    is_exact = np.allclose(narrow, values, 10.0 ** (1 - digits) if digits > F32_DIGITS else 1e-6, 1e-45, equal_nan=True)
    return replace(files.store(label, narrow if is_exact else values), printed=printed)


def converted(files: Workspace, stored: Stored, dtype: DType) -> Stored:
    """Text has no bytes to read as another type, so its values are rounded to it."""
    values = stored.read(everything(stored.shape))
    with np.errstate(all="ignore"):
        rounded = values.astype(dtype)
    if not dtypes.is_float(dtype) and (rounded != values).any():
        raise CommandError(f"{stored.label} holds {values[rounded != values][0]}, which is no {dtypes.name_of(dtype)}")
    return replace(files.store(stored.label, rounded), printed=stored.printed)


def _first_number(text: str) -> int:
    """Where the data starts, after any title."""
    found = re.search(r"(?m)(?:^|\[)[ \t]*[-+]?\.?\d", text)
    return found.start() if found else -1


def _nested(label: str, text: str) -> tuple[str, Shape]:
    """A line for each innermost bracket, and the shape."""
    text, rest = text[text.index("[") : text.rfind("]") + 1], text[text.rfind("]") + 1 :]
    lengths: dict[int, set[int]] = {}
    counts = [0]
    for bracket in re.findall(r"[\[\]]", text):
        counts[-1] += bracket == "["
        if bracket == "[":
            counts.append(0)
        elif len(counts) > 1:
            lengths.setdefault(len(counts) - 1, set()).add(counts.pop())
        else:
            raise CommandError(f"{label} closes a bracket that it never opened")
    if len(counts) > 1 or not text or re.search(r"(?m)^[ \t,]*[-+.]?\d", rest):
        raise CommandError(
            f"{label} has a bracket that is not closed, or numbers outside its brackets; it may be cut off"
        )
    if any(len(own) > 1 for own in lengths.values()):
        raise CommandError(f"{label} has lists of different lengths, so it is no tensor")
    outer = [*counts[: counts[0] > 1], *(min(lengths[depth]) for depth in sorted(lengths)[:-1])]
    return re.sub(r"\b(?:tensor|array)\(", "", text).translate(str.maketrans("\n,;[()]", "      \n")), (*outer, -1)


def _table(files: Workspace, label: str, text: str) -> str:
    """Its rows of numbers, with spaces between them."""
    if "," in text and "." not in text[max(0, _first_number(text)) :] and re.search(r"\d,\d[-+e\d]*[;\t ]+-?\d", text):
        text = text.replace(",", ".")
        files.note(f"{label}: commas were read as decimal marks")
    lines = [line for line in text.split("\n") if line.strip(" \t,;|-")]
    start = next((number for number, line in enumerate(lines) if _is_numbers(line)), len(lines))
    titles, lines = lines[:start], lines[start:]
    if not lines:
        raise CommandError(f"{label} has no line of numbers alone; remove any labels from its rows")
    for title in titles:
        cells = _cells(title)
        if len(cells) >= len(_cells(lines[0])) > 1 and 2 * sum(
            cell in MISSING or _is_numbers(cell) for cell in cells
        ) > len(cells):
            raise CommandError(f"{label} has a row with something that is no number: {title[:60]!r}")
    names = (titles or lines)[-1 if titles else 0]
    is_indexed = len(lines) > 1 and bool(re.match(r"(?:id|index|row)?[,;\t]\S", names))  # pandas' has no name
    is_counting = _cells(lines[0]) == [str(column) for column in range(len(_cells(lines[0])))] and not titles
    if is_counting and not is_indexed and "," in lines[0] and "." in text:
        advice = "if pandas wrote it, save it with header=False; if those are values, write them as 0.0, 1.0"
        raise CommandError(f"{label} starts with the line {lines[0][:20]}, which may be a header; {advice}")
    if is_indexed and (titles or is_counting):
        lines = [re.split("[,;\t]", line, maxsplit=1)[-1] for line in lines[is_counting:]]
        files.note(f"{label}: its header and its first column were left out as labels")
    elif titles:
        files.note(f"{label}: left out its first {len(titles)} line{'s' * (len(titles) > 1)}, from {titles[0][:30]!r}")
    text = "\n".join(lines)
    if gap := re.search(r"(?m)(?:^|[,;]) *[,;] *[^\s,;]", text):
        raise CommandError(
            f"{label} has an empty cell in row {text.count(chr(10), 0, gap.start()) + 1}; write nan if that is meant"
        )
    if "." not in text and re.search(r"(?m)^-?\d+,(?:0\d|\d{4})", text) and len(_cells(lines[0])) == 2:
        raise CommandError(f"{label} may have decimal commas, or two columns; write its numbers with decimal points")
    return text.translate(str.maketrans(",;|", "   "))


def _cells(line: str) -> list[str]:
    return re.findall(r"[^\s,;|]+", line)


def _is_numbers(line: str) -> bool:
    return all(map(_NUMBER.fullmatch, _cells(line)))


def _values(label: str, text: str) -> Array:
    try:
        return np.loadtxt(io.StringIO(text), comments=None, ndmin=2)
    except ValueError:
        rows = [line.split() for line in text.split("\n") if line.strip()]
    for number, row in enumerate(rows, 1):
        if word := next((word for word in row if not _NUMBER.fullmatch(word)), None):
            raise CommandError(f"{label}: {word[:40]!r} in row {number} is no number")
        if len(row) != len(rows[0]):
            raise CommandError(f"{label}: row {number} has {len(row)} numbers, but the first has {len(rows[0])}")
    raise CommandError(f"{label} holds no rows of numbers")


def _printed(words: list[str]) -> tuple[Precision | None, int]:
    """A count of decimals or of significant digits, whichever more of the numbers use up; and the most digits."""
    parts = [
        found for word in words if (found := _PARTS.fullmatch(word.lstrip("+-"))) and (found[1] + found[2]).strip("0")
    ]
    digits = Counter(len((found[1] + found[2]).lstrip("0")) for found in parts)
    decimals = Counter(len(found[2]) for found in parts if not found[3])
    most_digits, most_decimals = max(digits, default=0), max(decimals, default=0)
    if decimals.total() == len(parts) and most_decimals and decimals[most_decimals] >= digits[most_digits]:
        return of_steps(10.0**-most_decimals) if most_decimals < 16 else None, most_digits
    return of_digits(max(most_digits, 3)) if 0 < most_digits < 16 and most_digits not in (
        8,
        F32_DIGITS,
    ) else None, most_digits
