"""Text files, with any byte order mark and any line ending."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from accel_train.errors import InputError
from accel_train.recipes.io.files import reading

MAX_TEXT_BYTES = 256 * 2**20
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def plain_text(data: bytes, errors: str = "replace") -> str:
    """UTF-8, or what a byte order mark names, with "\\n" for every line ending.

    By default other bytes are replaced, as a file of numbers has them only in its comments.
    """
    encoding = next((name for marks, name in _ENCODINGS.items() if data.startswith(marks)), "utf-8")
    text = data.decode(encoding, errors).replace("\ufeff", "").rstrip("\0\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES, errors: str = "strict") -> str:
    with reading(path, max_bytes):
        try:
            text = plain_text(path.read_bytes(), errors)
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path} is not {error.encoding} text at byte {error.start:,}. Save it as UTF-8."
            ) from None
    if "\0" in text:
        raise InputError(f"{path} is binary, or UTF-16 without a byte order mark. Save it as UTF-8.")
    return text


def plain_numbers(text: str) -> str:
    """With ASCII minus signs, and with lines of numbers joined where a backslash continues them."""
    return re.sub(r"\\[ \t]*\n(?=[ \t]*[-+.\d])", " ", text).replace("\u2212", "-")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The number and the stripped text of each line that is not blank."""
    for number, line in enumerate(text.splitlines(), 1):
        if stripped := line.strip().strip("\x1a"):
            yield number, stripped
