"""Split lists: text files with the name of one sample or folder on each line."""

import re
from pathlib import Path
from typing import NamedTuple

from accel_train.errors import InputError
from accel_train.recipes.io.text import MAX_TEXT_BYTES, numbered_lines, read_text
from accel_train.runtime.console import warn


class Listed(NamedTuple):
    """One entry of a split list. Its paths have forward slashes."""

    line: int
    name: str  # without a comment after it, or a spreadsheet's quotes and empty cells
    verbatim: str  # with them, for the rare folder that is called "take # 2"


def find_split(path: Path, root: Path) -> Path:
    """A split list as given, or else under the dataset's `root`."""
    path = path.expanduser()
    if path.is_file():
        return path
    # A config makes its paths absolute, and a run stores them so. What was typed is then one of the path's endings.
    starts = range(1, len(path.parts)) if path.is_absolute() else [0]
    for start in starts:
        if (found := root.joinpath(*path.parts[start:])).is_file():
            if start and Path(*path.parts[:start]) != Path.cwd():
                warn(f"there is no split list {path}, so {found} is read")
            return found
    raise InputError(f"there is no split list {path}, nor one of that name under {root}. Check the path.")


def read_split(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[Listed]:
    """The entries in order, repeats included. A comment starts with # at the start of a line, or with " # "."""
    entries = []
    for number, line in numbered_lines(read_text(path, max_bytes)):
        line = line.replace("\\", "/")
        name = re.sub(r"^#.*|\s#\s.*", "", line).strip('",;\t ')
        if name:
            entries.append(Listed(number, name, line.strip('"')))
    return entries
