"""metrics.jsonl: the run's own record, one JSON object per line."""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accel_train.errors import RunError
from accel_train.runtime.console import warn

Row = dict[str, Any]
"""A step, and numbers by key. A non-finite one is read back as None."""


def as_json(row: Mapping[str, float]) -> str:
    """Strict JSON, in which a non-finite value is null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()})


def append(path: Path, row: Mapping[str, float]) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(as_json(row) + "\n")
    except OSError as error:
        raise RunError(f"could not write {path}: {error}. Free some space, then run the same command again.") from error


def _row(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read(path: Path) -> list[Row]:
    """Every complete row. A last line that a kill cut short is passed over."""
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else (), 1):
        if row := _row(line):
            rows.append(row)
        elif line.strip() and line.endswith(b"\n"):
            warn(f"line {number} of {path} is not a row of metrics, and was passed over")
    return rows


def cut_after(path: Path, step: int) -> None:
    """Drop the rows of later steps, which are about to be run again. Only the file's end is read."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = data.rfind(b"\n") + 1
            while end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                if (row := _row(data[start:end])) and row["step"] <= step:
                    break
                end = start
        file.truncate(end)
