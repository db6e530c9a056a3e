"""Listing users' folders, and naming what is written for their files."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from accel_train.errors import InputError


def _natural(name: str) -> tuple[list[str | int], str]:
    runs = re.split(r"(\d+)", name)  # text and digits in turn
    return [int(run) if i % 2 else run for i, run in enumerate(runs)], name


def files_under(
    folder: Path, stop_at: Callable[[Path], object] | None = None, _above: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Every file at any depth, with 9 before 10. Links are followed, and hidden files and folders are left out.

    A folder for which `stop_at` holds is given in place of its files.
    """
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}. Check the path.")
    if (real := folder.resolve()) in _above:  # a link to a folder that contains it
        return
    if stop_at and stop_at(folder):
        yield folder
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: _natural(entry.name)):
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            yield from files_under(folder / entry.name, stop_at, _above | {real})
        else:
            yield folder / entry.name


def output_stems(sources: Sequence[Path]) -> list[str]:
    """The stem of each source, numbered from 2 where it repeats, so that no output replaces another."""
    stems: dict[str, str] = {}
    for source in sources:
        stem, number = source.stem, 1
        while stem.casefold() in stems:
            number += 1
            stem = f"{source.stem}-{number}"
        stems[stem.casefold()] = stem
    return list(stems.values())


def spare_inputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuse to write over an input."""
    for path in {path.resolve() for path in outputs} & {path.resolve() for path in inputs}:
        raise InputError(f"{path} is an input, and would be overwritten. Choose another folder with --out.")
