"""Reading the small text files that people type or export: lists of names, matrices and tables of numbers."""

import re
from pathlib import Path

import numpy as np

from accel_train.config.text import decode_text
from accel_train.errors import InputError

MAX_BYTES = 256 * 2**20
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #DIV/0!
_PLAIN = str.maketrans({"−": "-", "[": " ", "]": " ", '"': " "})


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The number and the stripped text of each line that is not blank."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for text. Use a binary format.")
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    lines = (line.strip().strip("\ufeff\x1a") for line in text.splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def _fields(line: str) -> list[str]:
    line = line.translate(_PLAIN)
    # Where something else separates the numbers, a comma between two digits is a decimal point.
    if "," in line and (";" in line or re.search(r"\d\s+[-+\d]", line)):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return line.replace(",", " ").replace(";", " ").split()


def _number(field: str) -> int | float | None:
    try:
        return int(field) if field.lstrip("-").isdecimal() else float(field)
    except ValueError:
        return None


def read_table(path: Path) -> tuple[list[list[str]], list[np.ndarray]]:
    """The words of each line above the numbers, and the columns. Columns of integers keep all their digits."""
    headers: list[list[str]] = []
    rows: list[list[int | float | None]] = []
    for number, line in read_lines(path):
        data, *comment = _COMMENT.split(line, maxsplit=1)
        fields = _fields(data)
        row = [_number(field) for field in fields]
        if not rows and (not row or (2 * row.count(None) >= len(row) and not fields[0][0].isdigit())):
            headers.append(fields or _fields("".join(comment)))
        elif None in row:
            raise InputError(f"{path}, line {number}: expected only numbers, not {line[:80]!r}. Correct it.")
        elif row and rows and len(row) != len(rows[0]):
            raise InputError(f"{path}, line {number}: {len(row)} numbers, but {len(rows[0])} above. Correct it.")
        elif row:
            rows.append(row)
    return headers, [np.array(column) for column in zip(*rows, strict=True)]
