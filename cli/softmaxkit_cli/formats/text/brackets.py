"""Nested lists of numbers, as NumPy, PyTorch, Python, JSON and C's initialisers write them."""

import re

from softmaxkit.binding import MOST_AXES
from softmaxkit.sources import Shape
from softmaxkit_cli.formats.text.numerals import NUMBER, Reading, TextError, line_at, no_number, parsed, replaced

MOST_LISTS = 10_000_000
# A name, an assignment or a call such as tensor( may precede the first bracket on its line.
_OPENING = re.compile(
    rf"(?m)^(?:[^\[{{\n]{{0,200}}[:(]|[^=\n]{{0,200}}=[\w.( ]{{0,40}})?[ \t]*+(?=[\[{{][\s\[{{]*+"
    rf"(?:np\.\w+\(|array\(|tensor\(|[\"']?{NUMBER}|null|none|[\]}}]))"
)
_KEYWORD = r",\s*+(?:dtype|device|grad_fn|requires_grad|shape|size)=(?:\([^()]*\)|[^,()]*+)"
_BETWEEN_ROWS = r"(?:\s*+,?+\s*+\])*+\s*+,?+(?:\s*+\[)*+"


def holds_lists(text: str) -> bool:
    return ("[" in text or "{" in text) and _OPENING.search(text) is not None


def read(text: str, is_json: bool) -> Reading:
    """Return the tensor in a text of which `holds_lists` is true."""
    opening = re.match(r"\s*", text) if is_json else _OPENING.search(text)
    assert opening is not None
    if text.count("[") > MOST_LISTS:
        raise TextError(f"it has more than {MOST_LISTS:,} lists; save it as .npy or .safetensors")
    if stray := re.search(rf"(?m)^[ \t]*{NUMBER}(?:[\s,;]|$)", text[: opening.start()]):
        raise TextError(f"line {line_at(text, stray.start())} has numbers outside the brackets")
    titles = text[: opening.start()].strip().splitlines()
    named = re.search(r"dtype=(?:torch\.|np\.)?(\w+)", text)
    printer = None if is_json else "pytorch" if "tensor(" in text else "numpy"
    # Blank lines take the titles' place, so that the others keep their numbers.
    body = _without_calls("\n" * text.count("\n", 0, opening.end()) + text[opening.end() :])
    shape = _shape_of(body)
    if "." not in body and (comma := re.search(r"[0-9],[0-9]", body)) and re.search(r"[0-9], [-0-9]", body):
        raise TextError(f"line {line_at(body, comma.start())} seems to have decimal commas; use decimal points")
    values, numerals = parsed(body.translate(str.maketrans("[],", "   ")))
    notes = (f"left out the title {titles[0][:40]!r}",) if titles else ()
    return Reading(values.reshape(shape), numerals, notes, dtype=named and named[1], printer=printer)


def _without_calls(body: str) -> str:
    """Leave only brackets, commas and numbers of what is known to stand around them."""
    body = body.replace("{", "[").replace("}", "]")
    body = replaced(body, "np.", r"np\.\w{1,12}\(([^()\[\]]*)\)", r"\1")  # NumPy 2 prints its scalars so.
    body = replaced(body, ".", r"(?<=[0-9.])f\b", "") if re.search(r"f(?<=[0-9.]f)", body) else body  # C's 0.5f
    body = replaced(body, '"', r'"([-+]?(?:nan|inf(?:inity)?))"', r"\1")  # JSON has no such numbers.
    body = re.sub(_KEYWORD, lambda found: "\n" * found[0].count("\n"), body) if "=" in body else body
    body = replaced(body, "(", r"\b(?:tensor|array)\((?=\[)", "")
    return body.replace("])", "]").rstrip(") \t\n;")


def _shape_of(body: str) -> Shape:
    """Return the shape, once every row has proved to hold numbers and every list to be as long as its siblings."""
    if body.count("[") != body.count("]"):
        raise TextError(f"its brackets don't pair up by line {line_at(body, len(body))}; it may be cut off")
    end = body.index("]")
    start = body.rindex("[", 0, end)
    # Commas separate all of the numbers or none, so that 0,25 1,5 is never four of them.
    separator = r"\s*+,\s*+" if "," in body[start:end].rstrip(", \t\n") else r"\s++"
    length = sum(1 for _ in re.finditer(NUMBER, body[start:end]))
    row = rf"(?<=\[)\s*+{NUMBER}(?:{separator}{NUMBER}){{{max(length - 1, 0)}}}+\s*+,?+\s*+\]"
    matched = re.match(rf"(?:\s*+\[)*+(?:{row if length else r'(?<=\[)\]'}{_BETWEEN_ROWS})*+", body)
    if matched and matched.end() < len(body):
        raise _explained(body, matched.end(), length)
    # What is left to check are the lengths of the outer lists, which the brackets alone show.
    skeleton = body.encode().translate(None, bytes(set(range(256)) - set(b"[]")))
    depth = skeleton.index(b"]")
    if depth > MOST_AXES:
        raise TextError(f"it has {depth:,} axes, more than the limit of {MOST_AXES}")
    shape, block = [length], b"[]"
    for level in range(2, depth + 1):
        count = (skeleton.find(b"]" * level) + level - (depth - level) - 2) // len(block)
        shape, block = [count, *shape], b"[" + block * count + b"]"
    if skeleton != block * (count := len(skeleton) // len(block)):
        raise TextError("it has lists of different lengths, so it is no tensor")
    return (count, *shape) if count > 1 else tuple(shape)  # A list on each line has no brackets around them all.


def _explained(body: str, start: int, length: int) -> TextError:
    """Return the error for the row that starts at `start`."""
    end = re.compile(r"[\[\]]|\Z").search(body, start)
    row, line = body[start : end.start() if end else None], line_at(body, start)
    if ";" in row:
        return TextError(f"line {line} has semicolons inside brackets, which may end rows or numbers; use commas")
    count = 0
    for word in re.finditer(r"[^\s,]+|(?<=,)(?=\s*,)|^(?=\s*,)", row):
        if not re.fullmatch(NUMBER, word[0]):
            return no_number(word[0], line_at(body, start + word.start()))
        count += 1
    if not body[:start].rstrip().endswith("["):
        return TextError(f"line {line} has numbers outside the innermost brackets")
    if count != length:
        return TextError(
            f"the list in line {line} has {count:,} number{'s' * (count != 1)}, but the first has {length:,}"
        )
    return TextError(f"line {line} separates some numbers by commas and some by spaces; it may have decimal commas")
