"""Rows of numbers, as `savetxt`, printf, pandas and spreadsheets write them."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit_cli.formats.text.numerals import (
    EXPONENT,
    NUMBER,
    SPECIAL,
    Reading,
    TextError,
    line_at,
    no_number,
    parsed,
    replaced,
)

DELIMITERS = ";\t|, "  # The first of these that separates the first row's cells is taken.
INDEX_NAMES = ("", "id", "index", "row", "unnamed: 0")
MOST_TITLES, MOST_SPLIT = 1000, 1 << 16  # Lines before the first row, and characters of a line that are split.

# The ways to spell a cell, each with the changes that make a plain number of it.
POINT, COMMA, GROUPED = "decimal points", "decimal commas", "commas between thousands"
SPELLINGS: dict[str, tuple[str, dict[str, str]]] = {
    POINT: (NUMBER, {}),
    COMMA: (rf"[-+]?+(?:(?:0|[1-9][0-9]*+)(?:,[0-9]++)?+{EXPONENT}|{SPECIAL})", {",": "."}),
    GROUPED: (rf"(?:[-+]?+[1-9][0-9]{{0,2}}+(?:,[0-9]{{3}})++(?:\.[0-9]++)?+|{NUMBER})", {",": ""}),
}
_MISSING = r"n/?a|null|none|[-?]|#\S*"
_LIKE_A_NUMBER = re.compile(rf"[-+]?\.?[0-9].*|.*[0-9][.,][0-9].*|\w?\.[0-9]+|[-+]?(?:{SPECIAL})|{_MISSING}")


class Layout(NamedTuple):
    """How a table's cells are separated and spelt."""

    delimiter: str  # A space stands for any run of spaces and tabs.
    spelling: str
    width: int  # The numbers in a row.
    has_labels: bool = False  # Each row starts with a cell that is no part of the tensor.

    @property
    def row(self) -> str:
        """The pattern of one row. A delimiter may end it, as when printf writes one after each number."""
        number, delimiter = SPELLINGS[self.spelling][0], re.escape(self.delimiter)
        bare = NUMBER if self.delimiter == "," else number
        cell = rf'(?:{bare}|"{number}")'
        between = r"[ \t]++" if self.delimiter == " " else rf" *+{delimiter} *+"
        return rf"{self.label} *+{cell}(?:{between}{cell}){{{self.width - 1}}}+(?:{between})?+ *+"

    @property
    def label(self) -> str:
        if not self.has_labels:
            return r"[ \t]*+" if self.delimiter == " " else ""
        delimiter = re.escape(self.delimiter)
        return r" *+\S++[ \t]++" if self.delimiter == " " else rf'(?:"[^"\n]*+"|[^{delimiter}\n]*+){delimiter}'


class Counters(NamedTuple):
    """What a table's text says about whether its first row or column may be labels, and not values."""

    may_be_header: bool  # The first row has only whole numbers.
    may_count_from_1: bool  # Other rows have decimals, so 1,2,3 is a header as likely as 0,1,2 is.
    may_be_index: bool  # The first column starts with a whole number, and other cells have decimals.
    has_names: bool  # There is a header of words, so even a single row may have an index.
    seems_index: bool  # That header suggests an index, whatever the first column holds.


def read(text: str) -> list[Reading]:
    """Return every way to take the table. More than one, or one with a doubt, needs a shape to decide."""
    start, titles = _first_row(text)
    first = _line_from(text, start)
    delimiter = _delimiter_of(first)
    if not titles and _is_numbered_header(first, delimiter):
        titles, start = [first], start + len(first) + 1
        first = _line_from(text, start)
    header, line = _cells(titles[-1], delimiter) if titles else [], line_at(text, start)
    has_labels = bool(titles) and _has_index(titles[-1], first, delimiter)
    width = max(1, _count(first, delimiter) - has_labels)
    if delimiter != " " and len(header) > width + has_labels and header[-1] and first.rstrip().endswith(delimiter):
        raise no_number("", line)  # The header has a name for the empty last cell.
    _require_no_data(titles[:-1] if has_labels else titles, delimiter, width)

    layouts = [Layout(delimiter, spelling, width, has_labels) for spelling in (SPELLINGS if "," in text else [POINT])]
    if not has_labels and (delimiter, width) == (",", 2) and len(header) != 2 and ", " not in first:
        layouts += [Layout(";", spelling, 1) for spelling in (COMMA, GROUPED)]  # 0,25 may be one number.
    notes = [f"left out its title or header, from {title[:30]!r}" for title in titles[:1]]
    notes += ["left out its first column, as the rows' labels"] * has_labels
    if delimiter != " " and first.endswith(delimiter):
        notes.append(f"took the delimiter at the end of line {line} for printf's, and not for an empty cell")
    readings = [_reading(text, start, layout, notes) for layout in _fitting(text, start, layouts)]
    if len(readings) > 1:
        doubt = f"the comma in line {line} may separate two numbers, or be part of one"
        readings = [one._replace(doubt=(*one.doubt, doubt)) for one in readings]

    # pandas prints its own header and index as whole numbers, and doesn't separate whole numbers by spaces.
    may_be_header = not titles and (delimiter != " " or width == 1 or "." in text) and not re.search("[.e]", first)
    may_be_index = "." in text and "." not in "".join(_cells(first, delimiter)[has_labels : has_labels + 1])
    # R, and pandas with index_label=False, give the index no name. After reset_index() there are two indices.
    names = header[has_labels:] if delimiter != " " and width > 1 else []
    seems_index = (len(names) == width - 1 > 1) or (has_labels and names[:1] == ["index"])
    counters = Counters(may_be_header, delimiter != " " and "." in text, may_be_index, bool(names), seems_index)
    return [two for one in readings for two in _without_counters(one, line, counters)]


def _delimiter_of(row: str) -> str:
    row = replaced(row, '"', r'"[^"]*"', "x").strip(" ")
    delimiter = next((one for one in DELIMITERS if one in row), " ")
    return " " if delimiter == "," and re.search(r"[0-9] +[-+0-9]", row) else delimiter  # as in 0,25 1,5


def _line_from(text: str, start: int) -> str:
    end = text.find("\n", start)
    return text[start : None if end < 0 else end]


def _cells(line: str, delimiter: str) -> list[str]:
    """Return the first cells of a line. All of a very long one would take more memory than its numbers."""
    if delimiter == " ":
        return [cell.strip('"') for cell in line[:MOST_SPLIT].split()]
    return [cell.strip() for cell in next(csv.reader([line[:MOST_SPLIT]], delimiter=delimiter, skipinitialspace=True))]


def _count(line: str, delimiter: str) -> int:
    """Return the number of cells in a line, without an empty one at its end."""
    if delimiter == " ":
        return sum(1 for _ in re.finditer(r"\S+", line))
    line = replaced(line, '"', r'"[^"]*"', "x").rstrip(" ")
    return line.count(delimiter) + (not line.endswith(delimiter))


def _first_row(text: str) -> tuple[int, list[str]]:
    """Return where the first line starts that could be a row of numbers, and the lines of text before it."""
    titles: list[str] = []
    for found in itertools.islice(re.finditer(r"(?m)^[ \t]*+\S.*", text), MOST_TITLES):
        line = found[0][:MOST_SPLIT]
        words = re.findall(r'[^\s,;|"]+', line)
        is_labelled = bool(titles) and re.match(rf"(?:{'|'.join(INDEX_NAMES)})[,;\t]\w", titles[-1].replace('"', ""))
        if line.rstrip().endswith("*") and len(words) == 2 and re.fullmatch(NUMBER, words[0]):
            advice = "save the array with writematrix, or print it after format long g"
            raise TextError(f"line {line_at(text, found.start())} is MATLAB's common factor; {advice}")
        if (words and _LIKE_A_NUMBER.fullmatch(words[0])) or is_labelled or line.strip() == '""':
            return found.start(), titles
        titles.append(line)
    raise TextError("it has no line that starts with a number; remove any labels from its rows")


def _is_numbered_header(line: str, delimiter: str) -> bool:
    """Whether it is pandas' header of unnamed columns, after the empty name of its index."""
    cells = _cells(line, delimiter)[:100]
    return delimiter != " " and len(cells) > 1 and cells == ["", *map(str, range(len(cells) - 1))]


def _has_index(title: str, first: str, delimiter: str) -> bool:
    """Whether the line before the first row is a header that shows the first column to be an index."""
    header = _cells(title, delimiter)
    if delimiter == " ":  # A printed data frame indents its header past the index.
        return title.startswith(" ") and len(header) == _count(first, " ") - 1 and first.split()[0].isdigit()
    return len(header) > 1 and header[0] in INDEX_NAMES and any(header[1:])


def _require_no_data(titles: list[str], delimiter: str, width: int) -> None:
    """A line that is left out must not be a row with a label or a mistake in it."""
    for title in titles:
        words = re.findall(r'[^\s,;|"]+', title)
        numbers = [bool(_LIKE_A_NUMBER.fullmatch(word)) for word in words]
        if (
            2 * sum(numbers) >= width
            or numbers[-2:] == [True, True]
            or (not words and delimiter in title and title is titles[-1])
        ):
            advice = "remove any label from it or, if it is a title, start it with #"
            raise TextError(f"the line {title[:50]!r} has cells that are no number, but may be a row; {advice}")


def _fitting(text: str, start: int, layouts: list[Layout]) -> list[Layout]:
    """Return the layouts that every line fits, but only one of those that give the same values."""
    ends = {}
    for layout in layouts:
        blank = rf"[ \t{re.escape(layout.delimiter)}]*+"
        lines = re.compile(rf"(?:(?:{layout.row}|{blank})(?:\n|\Z))*+").match(text, start)
        ends[layout] = lines.end() if lines else start
    fitting = [layout for layout, end in ends.items() if end == len(text)]
    if not fitting:
        layout = max(ends, key=ends.__getitem__)
        raise _explained(_line_from(text, ends[layout]), line_at(text, ends[layout]), layout)
    # Where plain numbers fit, the commas lie outside the cells, and the other spellings change nothing.
    plain = {layout.delimiter for layout in fitting if layout.spelling == POINT}
    fitting = [layout for layout in fitting if layout.spelling == POINT or layout.delimiter not in plain]
    if fitting[0].delimiter == ";" and fitting[0].width > 1:
        return fitting[:1]  # Semicolons are what spreadsheets use where the comma is the decimal mark.
    if {COMMA, GROUPED} <= {layout.spelling for layout in fitting} and fitting[0].spelling != POINT:
        advice = "save it with decimal points, and without separators between thousands"
        line = line_at(text, text.index(",", start))
        raise TextError(f"the comma in line {line} may be a decimal mark, or stand between thousands; {advice}")
    return fitting


def _explained(line: str, number: int, layout: Layout) -> TextError:
    """Return the error for a line that doesn't fit."""
    spelling = SPELLINGS[layout.spelling][0]
    cells = _cells(line.rstrip(" ").removesuffix(layout.delimiter), layout.delimiter) or [""]
    for cell in cells[layout.has_labels : -1 if len(line) > MOST_SPLIT else None]:
        if not re.fullmatch(spelling, cell):
            return no_number(cell, number)
    count = _count(line, layout.delimiter) - layout.has_labels
    if count == layout.width - 1 and line.rstrip(" ").endswith(layout.delimiter):
        return no_number("", number)
    if count == layout.width:
        return TextError(f"line {number} holds something that is no number")
    return TextError(f"line {number} has {count:,} number{'s' * (count != 1)}, but the first row has {layout.width:,}")


def _reading(text: str, start: int, layout: Layout, notes: list[str]) -> Reading:
    body = text[start:].rstrip(" \n")
    # pandas writes a row of NaN as delimiters alone, as a spreadsheet does a blank row. One column has none.
    delimiter = re.escape(layout.delimiter)
    gap = None if layout.delimiter == " " else re.search(rf"(?m)^ *+{delimiter}[ \t{delimiter}]*+$", body)
    gap = gap or (re.search(r"(?<=\n)[ \t]*\n", body) if layout.width == 1 else None)
    doubt = (f"line {line_at(text, start + gap.start())} is empty, and may stand for missing values",) if gap else ()
    body = replaced(body, "", rf"(?m)^{layout.label}", "") if layout.has_labels else body
    if layout.spelling != POINT and layout.delimiter == ",":  # The commas within cells are those between quotes.
        body = replaced(body, '"', r'("[^"]*")|,', r"\1 ")
    changes = {layout.delimiter: " ", '"': " "} | SPELLINGS[layout.spelling][1]
    values, numerals = parsed(body.translate(str.maketrans(changes)))
    spelt = [f"read with {layout.spelling}"] * (layout.spelling != POINT) + ["left out its empty rows"] * bool(gap)
    meaning = f"for {'two columns' if layout.width == 2 else layout.spelling}" if "," in body else ""
    table = values.reshape(-1, layout.width)
    return Reading(table, numerals, (*notes, *spelt), doubt, "without the empty rows" if gap else meaning)


def _without_counters(reading: Reading, line: int, signs: Counters) -> Iterator[Reading]:
    """Yield the table as it is and, if its first row or column counts up like pandas' header or index, without that."""
    table = reading.values
    rows, width = table.shape

    def counts_up(values: Array, starts: tuple[int, ...]) -> bool:
        return values[0] in starts and np.array_equal(values, values[0] + np.arange(len(values)))

    starts = (0, 1) if signs.may_count_from_1 and width > 2 else (0,)
    has_header = signs.may_be_header and rows > 1 and counts_up(table[0], starts)
    counts_rows = signs.may_be_index and (rows > 1 or signs.has_names) and width > 1 and counts_up(table[:, 0], (0, 1))
    has_index = counts_rows or signs.seems_index
    doubt = [f"line {line} counts from {table[0, 0]:g}, and may be a header or values"] * has_header
    sign = "counts the rows" if counts_rows else "has no name of its own"
    doubt += [f"its first column {sign}, and may be an index or values"] * has_index
    ways = {"": table} | ({"its first line": table[1:]} if has_header else {})
    ways |= {"its first column": table[:, 1:]} if has_index else {}
    for without, values in ways.items():
        yield reading._replace(
            values=values.reshape(values.shape if min(values.shape) > 1 else -1),
            notes=(*reading.notes, *[f"left out {without}, as labels"] * bool(without)),
            doubt=(*reading.doubt, *doubt),
            meaning=f"without {without}" if without else reading.meaning or "for all of it",
        )
