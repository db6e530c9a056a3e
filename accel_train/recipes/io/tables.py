"""Tables of numbers that people type or export: matrices, point clouds and event streams."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accel_train.errors import InputError
from accel_train.recipes.io.text import MAX_TEXT_BYTES, numbered_lines, plain_numbers, read_text

Cell = int | float | str

_COMMENT = re.compile(r"^(//|%)|#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #DIV/0!
_SPACED_DECIMAL_COMMAS = re.compile(r"[^\s,.]+(,\d\S*)?(\s+[^\s,]+(,\d\S*)?){2,}")  # 1,5 2 3,25
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([\s,]\d{3})+([.,]\d+)?")  # 1 234,5 or 1,234.5
_NO_BREAK_THOUSANDS = re.compile(r"\d[\xa0\u202f]\d{3}")
_FAILED_NUMBER = re.compile(r"[(\[ ]*[-+]?\.?\d|#|(n/?a|null|none)$", re.IGNORECASE)
_BRACKETS_AND_QUOTES = str.maketrans('[]"', "   ")


class Table(NamedTuple):
    """What `read_table` found."""

    columns: list[np.ndarray]  # none if there are no rows. Columns of integers keep all their digits.
    is_named: bool  # whether a header said which columns to take
    width: int  # how many columns hold anything, taken or not


class _Row(NamedTuple):
    line: int
    cells: list[Cell]


class _Header(NamedTuple):
    """One way to read a line above the numbers as the names of columns."""

    names: list[str]
    may_be_partial: bool  # If not, it counts only with a name for every column, since it may well be prose.


def read_table(
    path: Path, names: Sequence[str] = (), aliases: Mapping[str, str] | None = None, max_bytes: int = MAX_TEXT_BYTES
) -> Table:
    """Columns of numbers. Comments, empty rows and columns, and titles or a count above the numbers are passed over.

    Args:
        names: the columns to take, in lower case. If no header has these names, they are the first columns.
            Other columns may hold anything. Default: take all.
        aliases: other words that a header may use, each with its name.
        max_bytes: the largest file to read.
    """
    headers, rows = _parse(path, plain_numbers(read_text(path, max_bytes, errors="replace")), names, aliases or {})
    if not rows:
        return Table([], is_named=False, width=0)
    _make_rectangular(rows, path)
    filled = [index for index in range(len(rows[0].cells)) if any(row.cells[index] != "" for row in rows)]
    named = _named_columns(names, headers, rows, filled, path)
    taken = named or filled[: len(names) or None]
    if len(taken) < len(names) or max(taken) >= len(rows[0].cells):
        raise InputError(f"{path}, line {rows[0].line}: too few columns to hold {', '.join(names)}. Correct it.")
    for row in rows:
        for index in taken:
            if isinstance(cell := row.cells[index], str):
                raise InputError(f"{path}, line {row.line}: expected a number, not {cell[:60]!r}. Correct it.")
    columns = [np.array([row.cells[index] for row in rows]) for index in taken]
    return Table(columns, is_named=bool(named), width=len(filled))


def _parse(path: Path, text: str, names: Sequence[str], aliases: Mapping[str, str]) -> tuple[list[_Header], list[_Row]]:
    """The headers that have all of `names`, and the rows."""
    headers: list[_Header] = []
    above: list[_Row] = []
    rows: list[_Row] = []
    header_line = math.inf
    for number, line in numbered_lines(text):
        comment = _COMMENT.search(line)
        data = line[: comment.start()].strip() if comment else line
        row = _Row(number, _cells(data))
        is_empty = all(cell == "" for cell in row.cells)
        if rows or _starts_the_rows(row.cells, names, headers):
            if not is_empty:
                rows.append(row)
            continue
        if comment and is_empty:
            remark = re.sub(r"^[\w ]*:\s", "", line[comment.end() :]).strip()  # without a label, such as "Columns:"
            readings = _as_headers(remark, aliases, may_be_partial=comment[0] == "//")  # as CloudCompare writes it
        else:
            readings = _as_headers(data, aliases, may_be_partial=True)
        if fitting := [header for header in readings if names and set(names) <= set(header.names)]:
            headers += fitting
            header_line = number
        if not is_empty:
            above.append(row)

    if not rows:  # a single column, or numbers in a form that will be refused by its line
        start = next((i for i, row in enumerate(above) if _is_meant_as_number(row.cells[0])), len(above))
        return headers, above[start:]
    width = len(rows[0].cells)
    damaged = []
    for row in above:
        if len(row.cells) == width and (isinstance(row.cells[0], float) or all(map(_is_meant_as_number, row.cells))):
            damaged.append(row)  # to be refused by its line
        elif row.line != header_line and _may_be_data(row.cells, width, is_below_header=row.line > header_line):
            raise InputError(
                f"{path}, line {row.line} may be a title or a damaged row. Start it with #, or correct it."
            )
    return headers, damaged + rows


def _may_be_data(cells: list[Cell], width: int, is_below_header: bool) -> bool:
    """Whether a line above the numbers could be a damaged row as well as a title."""
    filled = [cell for cell in cells if cell != ""]
    if len(filled) == 1 and isinstance(filled[0], int):  # a count of rows
        return False
    has_number = not all(isinstance(cell, str) for cell in filled)
    return not isinstance(filled[0], str) or (len(filled) == width and (has_number or is_below_header))


def _split(line: str) -> list[str]:
    """A line's cells, with empty ones kept in their places."""
    if ";" in line or "|" in line:
        delimiter = ";" if ";" in line else "|"
    elif "\t" in line and _NO_BREAK_THOUSANDS.search(line):
        delimiter = "\t"
    elif "," in line and not _SPACED_DECIMAL_COMMAS.fullmatch(line):
        delimiter = ","
    else:
        return [word.strip("\"'") for word in line.split()]
    is_quoted = '"' in line and len(line) < csv.field_size_limit()
    words = next(csv.reader([line], delimiter=delimiter)) if is_quoted else line.split(delimiter)
    return [word.strip().strip("\"'") for word in words]


def _split_loosely(line: str) -> list[str]:
    """The words of a line that has brackets or several separators, such as `[1 0; 0 1]`."""
    line = line.translate(_BRACKETS_AND_QUOTES)
    # Where something else separates the numbers, a comma between two digits is a decimal point.
    if ";" in line or re.search(r"\d\s+[-+\d]", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return line.replace(",", " ").replace(";", " ").split()


def _cell(word: str) -> Cell:
    """The number that a word spells, or else the word."""
    try:
        return int(word) if word.lstrip("-").isdecimal() else float(word.replace(",", "."))
    except ValueError:
        return word


def _cells(line: str) -> list[Cell]:
    words = _split(line)
    cells = [_cell(word) for word in words]
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    if not texts:
        return cells
    is_delimited = sum(map(bool, words)) > 1 and "[" not in line
    if is_delimited and any(map(_THOUSANDS.fullmatch, texts)):
        return cells  # A loose split would make two numbers of one.
    loose = [_cell(word) for word in _split_loosely(line)]
    return cells if any(isinstance(cell, str) for cell in loose) else loose


def _is_meant_as_number(cell: Cell) -> bool:
    return not isinstance(cell, str) or bool(_FAILED_NUMBER.match(cell))


def _starts_the_rows(cells: list[Cell], names: Sequence[str], headers: list[_Header]) -> bool:
    """Whether a line is data, and not a title, a header or a count."""
    numbers = {index for index, cell in enumerate(cells) if not isinstance(cell, str)}
    if len(numbers) < 2:
        return False
    if any({header.names.index(name) for name in names} <= numbers for header in headers):
        return True
    meant = [_is_meant_as_number(cell) for cell in cells if cell != ""]
    return meant[0] or 2 * sum(meant) > len(meant)


def _as_headers(line: str, aliases: Mapping[str, str], may_be_partial: bool) -> list[_Header]:
    """The ways to read a line as names without their units, the likeliest last."""

    def names(words: list[str]) -> list[str]:
        bare = [re.sub(r"\s*[(\[].*", "", word).lower() for word in words if not word.startswith(("(", "["))]
        return [aliases.get(name, name) for name in bare]

    return [
        _Header(names(_split_loosely(line)), may_be_partial=False),
        _Header(names(line.split("\t")), may_be_partial=False),
        _Header(names(_split(line)), may_be_partial),
    ]


def _make_rectangular(rows: list[_Row], path: Path) -> None:
    """Give every row the length of the first. They may differ only by separators at their ends."""
    first = rows[0].cells
    for line, cells in rows:
        if len(cells) != len(first):
            if any(cell != "" for cell in cells[len(first) :] + first[len(cells) :]):
                raise InputError(f"{path}, line {line}: {len(cells)} columns, but {len(first)} above. Correct it.")
            cells[:] = cells[: len(first)] + first[len(cells) :]


def _named_columns(
    names: Sequence[str], headers: list[_Header], rows: list[_Row], filled: list[int], path: Path
) -> list[int]:
    """Where the nearest header that fits the rows puts `names`. Empty if there is none."""
    width = len(rows[0].cells)
    for header in reversed(headers):
        if len(header.names) == width:
            return [header.names.index(name) for name in names]
        given = [name for name in header.names if name]
        if len(given) == len(filled):
            return [filled[given.index(name)] for name in names]
    for header in reversed(headers):
        places = [header.names.index(name) for name in names]
        is_title = max(places) >= width and " ".join(names) in " ".join(header.names)  # as in "Points x y z"
        if header.may_be_partial and not is_title:
            if len(header.names) == width - 1 and _is_numbered(rows):
                raise InputError(
                    f"{path}, line {rows[0].line}: the first column seems to number the rows, but the header is one "
                    "name short. Give every column a name."
                )
            return places
    return []


def _is_numbered(rows: list[_Row]) -> bool:
    """Whether the first column counts from 0 or 1, as the index that pandas and R write does."""
    first = [row.cells[0] for row in rows]
    if len(first) < 2 or not all(isinstance(cell, int) for cell in first):
        return False
    return first in (list(range(len(first))), list(range(1, len(first) + 1)))
