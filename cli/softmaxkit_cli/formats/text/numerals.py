"""What tables and bracketed lists have in common: how a number is spelt, and how checked text becomes an array."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array

# Quantifiers are possessive, so that matching a whole file takes linear time and no memory.
EXPONENT = r"(?:e[-+]?[0-9]++)?+"
SPECIAL = r"nan|inf(?:inity)?+"
# A whole number with a leading zero, such as 05, is nearly always the decimals of a number with a decimal comma.
NUMBER = rf"[-+]?+(?:(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?+|\.[0-9]++){EXPONENT}|{SPECIAL})"
PIECE_CHARACTERS = 1 << 20  # A substitution keeps an object for each match, so it is given this much at a time.
SAMPLED_WINDOWS, WINDOW_CHARACTERS = 32, 2048
LONGEST_WHOLE = 18  # Digits that always fit int64.

_SPELLINGS = {
    "\r\n": "\n",
    "\r": "\n",
    "\u2212": "-",
    "\u221e": "inf",
    "\xa0": " ",
    "\ufeff": "",
    "true": "1",
    "false": "0",
}


class TextError(Exception):
    """The text fits no grammar. The message names the line and the cause."""


class Reading(NamedTuple):
    """One way to take a text."""

    values: Array
    numerals: list[str]  # Some of the numbers as they were printed, from all over the text.
    notes: tuple[str, ...] = ()  # What was left out.
    doubt: tuple[str, ...] = ()  # Why it may be the wrong reading, in which case a shape must confirm it.
    meaning: str = ""  # What sets it apart from the other readings.
    dtype: str | None = None  # The one that the text names, as NumPy or PyTorch spells it.
    printer: str | None = None  # "pytorch" or "numpy", where the form shows it.


def normalised(text: str) -> str:
    """Return the text in lower case, with one spelling for each thing and no comments. Lines keep their numbers."""
    text = text.lower()
    for old, new in _SPELLINGS.items():
        text = text.replace(old, new)
    # A spreadsheet's errors, such as #N/A, start like comments, but stand for cells.
    text = replaced(text, "#", r"(?m)(?<!\S)#(?!div/0|n/a|num!|value!|ref!|name\?|null!|#+(?:[,;\t]|$)).*$", "")
    text = replaced(text, "//", r"//.*", "")
    text = replaced(text, "```", r"```\w*", "")
    return replaced(text, "nan(", r"nan\(\w*\)", "nan")  # Microsoft's printf writes -nan(ind).


def replaced(text: str, sign: str, pattern: str, replacement: str) -> str:
    """Return `re.sub` of a pattern that stays within a line, and can't occur without the plain text `sign`."""
    return "".join(re.sub(pattern, replacement, piece) for piece in _pieces(text)) if sign in text else text


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start + PIECE_CHARACTERS) + 1 or len(text)
        yield text[start:end]
        start = end


def parsed(numbers: str) -> tuple[Array, list[str]]:
    """Return the values of numbers that match `NUMBER` and are separated by white space, and a sample of them."""
    is_whole = not any(mark in numbers for mark in ".en") and not re.search(rf"[0-9]{{{LONGEST_WHOLE + 1}}}", numbers)
    values = np.fromstring(numbers, np.int64 if is_whole else np.float64, sep=" ")
    if np.count_nonzero(np.isinf(values)) != numbers.count("inf"):
        raise TextError("it holds a number too large for f64")
    if len(numbers) <= SAMPLED_WINDOWS * WINDOW_CHARACTERS:
        return values, numbers.split()
    starts = range(0, len(numbers), len(numbers) // SAMPLED_WINDOWS)
    return values, [word for start in starts for word in numbers[start : start + WINDOW_CHARACTERS].split()[1:-1]]


def line_at(text: str, position: int) -> int:
    """Return the number of the line that holds a position, from 1."""
    return text.count("\n", 0, position) + 1


def no_number(word: str, line: int) -> TextError:
    """Return the error for something that stands where a number should."""
    if "..." in word or "\u2026" in word:
        advice = "np.set_printoptions(threshold=sys.maxsize) or torch.set_printoptions(profile='full')"
        return TextError(f"line {line} was shortened with ... when it was printed; print it again after {advice}")
    if not word:
        return TextError(f"line {line} has an empty cell; if it means NaN, write nan (in pandas: na_rep='nan')")
    advice = "; if it means NaN, write nan" * (word.strip("#") in ("na", "n/a", "null", "none"))
    if re.fullmatch(r"0[0-9]+", word):
        advice = "; if the comma before it is a decimal mark, save the file with decimal points"
    return TextError(f"{word[:40]!r} in line {line} is no number{advice}")
