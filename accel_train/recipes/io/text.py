"""Text, however it was saved."""

import re
from collections.abc import Iterator
from pathlib import Path

from accel_train.config.text import decode_text
from accel_train.recipes.io.files import reading

MAX_TEXT_BYTES = 256 * 2**20


def plain_text(data: bytes) -> str:
    """`decode_text`, with "\\n" for every line ending."""
    text = decode_text(data).replace("\ufeff", "").rstrip("\0\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    with reading(path, max_bytes):
        return plain_text(path.read_bytes())


def plain_numbers(text: str) -> str:
    """With ASCII minus signs, and with lines of numbers joined where a backslash continues them."""
    return re.sub(r"\\[ \t]*\n(?=[ \t]*[-+.\d])", " ", text).replace("\u2212", "-")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The number and the stripped text of each line that is not blank."""
    for number, line in enumerate(text.splitlines(), 1):
        if stripped := line.strip().strip("\x1a"):
            yield number, stripped
