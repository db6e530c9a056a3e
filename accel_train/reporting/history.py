"""metrics.jsonl: the run's own record, one JSON object per line."""

from __future__ import annotations

import functools
import itertools
import json
import math
import mmap
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from accel_train.checkpoint.pieces import pieces_beside
from accel_train.runtime.console import warn
from accel_train.runtime.files import naming_failure

Row = dict[str, Any]
"""A step, and numbers by key. A non-finite one is read back as None."""


def as_json(row: Mapping[str, float]) -> str:
    """Strict JSON, in which a non-finite value is null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()})


def append(path: Path, row: Mapping[str, float]) -> None:
    """A row that does not fit on the disk is taken out again."""
    with naming_failure(path):
        size = path.stat().st_size if path.exists() else 0
        file = path.open("a", encoding="utf-8")
        try:
            with file:
                file.write(as_json(row) + "\n")
        except OSError:
            os.truncate(path, size)
            raise


def _row(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read(path: Path, containing: bytes = b"") -> Iterator[Row]:
    """Every complete row, or those whose line holds some text. A last line that a kill cut short is passed over."""
    if not path.exists():
        return
    with path.open("rb") as file:
        later_lines = (line for piece in pieces_beside(path) for line in piece.splitlines(keepends=True))
        for number, line in enumerate(itertools.chain(file, later_lines), 1):
            if containing not in line:
                continue
            if row := _row(line):
                yield row
            elif line.strip() and line.endswith(b"\n"):
                warn(f"line {number} of {path} is not a row of metrics, and was passed over")


def curves(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """The steps and values of some keys, as [2, N]. A step's last value counts, and is NaN if it was not finite."""
    found: dict[str, array[float]] = defaultdict(lambda: array("d"))
    wanted_among = functools.cache(lambda keys: list(filter(is_wanted, keys)))
    for row in read(path):
        for key in wanted_among(tuple(row)):
            if (points := found[key]) and points[-2] == row["step"]:
                del points[-2:]
            points.extend((row["step"], math.nan if row[key] is None else row[key]))
    return {key: np.frombuffer(points).reshape(-1, 2).T for key, points in found.items()}


def latest(path: Path) -> Row:
    """The last value of every key."""
    return {key: row[key] for key, row in latest_rows(path).items()}


def latest_rows(path: Path) -> dict[str, Row]:
    """The last row that has each key."""
    return {key: row for row in read(path) for key in row}


def last_step(path: Path) -> int | None:
    """The step of the last row, if there is one."""
    return latest(path).get("step")


def cut_after(path: Path, step: int, with_its_scores: bool = False) -> None:
    """Drop the rows of later steps, and this step's evaluation if asked: they are about to be run again."""

    def stays(row: Row) -> bool:
        is_evaluation = not any(key.startswith(("train/", "perf/")) for key in row)
        return row["step"] < step or (row["step"] == step and not (with_its_scores and is_evaluation))

    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cut = end = data.rfind(b"\n") + 1
            while end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                row = _row(data[start:end])
                if row and row["step"] < step:
                    break
                is_torn_tail = row is None and cut == end
                if is_torn_tail or (row and not stays(row)):
                    cut = start  # with what follows, as a run that stops early logs its last step after its scores
                end = start
        file.truncate(cut)
