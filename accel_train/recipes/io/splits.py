"""Split lists: text files with the name of one sample or folder on each line."""

import re
from pathlib import Path
from typing import NamedTuple

from accel_train.recipes.io.text import MAX_TEXT_BYTES, numbered_lines, read_text


class Listed(NamedTuple):
    """One entry of a split list. Its paths have forward slashes."""

    line: int
    name: str  # without a comment after it, or a spreadsheet's quotes and empty cells
    verbatim: str  # with them, for the rare folder that is called "take # 2"


def read_split(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[Listed]:
    """The entries in order, repeats included. A comment starts with # at the start of a line, or with " # "."""
    entries = []
    for number, line in numbered_lines(read_text(path, max_bytes)):
        line = line.replace("\\", "/")
        name = re.sub(r"^#.*|\s#\s.*", "", line).strip('",;\t ')
        if name:
            entries.append(Listed(number, name, line.strip('"')))
    return entries
