"""Reading the small text files that people type or export: lists of names, matrices and tables of numbers."""

import re
from pathlib import Path

import numpy as np

from accel_train.errors import InputError
from accel_train.text import decode_text

MAX_BYTES = 256 * 2**20
_PLAIN = str.maketrans({"−": "-", "[": " ", "]": " ", '"': " "})


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each line's number and text, without blank lines and # comments."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is over {MAX_BYTES >> 20} MiB, the limit for text. Split it, or use a binary format."
            )
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    lines = (line.strip().strip("\ufeff\x1a") for line in text.splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]


def _fields(line: str) -> list[str]:
    line = line.partition("#")[0].translate(_PLAIN).strip()
    # Where something else separates the numbers, a comma between two digits is a decimal point.
    if "," in line and (";" in line or re.search(r"\d\s+[-+\d]", line)):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return line.replace(",", " ").replace(";", " ").split()


def _number(field: str) -> int | float:
    return int(field) if field.lstrip("-").isdecimal() else float(field)


def read_table(path: Path) -> tuple[list[str], list[np.ndarray]]:
    """The words of the header, if there is one, and the columns. Columns of integers keep all their digits."""
    header: list[str] = []
    rows: list[list[int | float]] = []
    for number, line in read_lines(path):
        if not (fields := _fields(line)):
            continue
        try:
            rows.append([_number(field) for field in fields])
        except ValueError:
            if rows or re.match(r"[-+.]?\d", fields[0]):
                raise InputError(
                    f"{path}, line {number}: expected only numbers, not {line[:80]!r}. Correct it."
                ) from None
            header = fields
        if rows and len(rows[-1]) != len(rows[0]):
            raise InputError(
                f"{path}, line {number}: expected {len(rows[0])} numbers, not {len(rows[-1])}. Correct it."
            )
    return header, [np.array(column) for column in zip(*rows, strict=True)]
