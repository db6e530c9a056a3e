"""The log in a store that cannot append: metrics.jsonl, and while a job runs, the pieces that follow it.

A piece is named by the length and checksum of all that comes before it, so one that a kill left behind is never joined
to a log that it does not continue.
"""

from __future__ import annotations

import functools
import io
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from accel_train.runtime.files import naming_failure, staged, writing
from accel_train.runtime.stores import Store

LOG = "metrics.jsonl"
PIECES = "metrics-continued"
SMALL_BYTES = 2**14
"""A piece below this size is sent again with the new rows."""


class _Place(NamedTuple):
    offset: int = 0
    checksum: int = 0

    def after(self, data: bytes) -> _Place:
        return _Place(self.offset + len(data), zlib.crc32(data, self.checksum))

    @property
    def name(self) -> str:
        """That of the piece which starts here."""
        return f"{PIECES}/{self.offset:012d}-{self.checksum:08x}.jsonl" if self.offset else LOG


class LogSender:
    """A piece is merged with what follows once that is as long. So pieces are few, and no row is sent often."""

    def __init__(self, log: Path, store: Store, check_owner: Callable[[], None]) -> None:
        self._log, self._store, self._check_owner = log, store, check_owner
        self._places = [_Place()]  # where each piece in the store starts, and where the last one ends
        self._has_leftovers = True

    def send(self, whole: bool = False) -> None:
        """Bring the store up to date with the rows that are complete. `whole` leaves them in one file."""
        if not self._log.exists():
            return
        with self._log.open("rb") as file:
            places = self._still_true(file)
            size = file.seek(0, io.SEEK_END)
            is_unchanged = places == self._places and size == places[-1].offset
            if not is_unchanged or (whole and len(places) > 2):
                while len(places) > 1 and (whole or _is_outgrown(places[-2], places[-1], size)):
                    places.pop()
                file.seek(places[-1].offset)
                data = file.read()
                self._send_piece(places, data[: data.rfind(b"\n") + 1])
        if self._has_leftovers or whole:
            self._check_owner()
            self._store.delete_folder(PIECES, sparing=[place.name for place in self._places[1:-1]])
            self._has_leftovers = False

    def _still_true(self, file: IO[bytes]) -> list[_Place]:
        """A resume cuts the log back."""
        places = list(self._places)
        while len(places) > 1:
            start, end = places[-2:]
            file.seek(start.offset)
            if start.after(file.read(end.offset - start.offset)) == end:
                break
            places.pop()
        return places

    def _send_piece(self, places: list[_Place], data: bytes) -> None:
        self._has_leftovers |= len(places) < len(self._places) - 1
        self._places = places  # as an upload that fails may have arrived all the same
        self._store.upload(places[-1].name, io.BytesIO(data), may_go_on=self._check_owner)
        self._places = [*places, places[-1].after(data)] if data else places


def _is_outgrown(start: _Place, end: _Place, size: int) -> bool:
    return end.offset - start.offset <= max(size - end.offset, SMALL_BYTES)


def _following(log: Path, read: Callable[[str], bytes | None]) -> Iterator[bytes]:
    with log.open("rb") as file:
        place = functools.reduce(_Place.after, iter(lambda: file.read(2**20), b""), _Place())
    while piece := read(place.name):
        yield piece
        place = place.after(piece)


def download_log(store: Store, target: Path) -> None:
    """As one file, or none if the store has none."""
    if LOG not in store.names():
        target.unlink(missing_ok=True)
        return
    with staged(target) as staging:
        store.download(LOG, staging)
        for piece in _following(staging, store.read):
            with naming_failure(target), staging.open("ab") as file:
                file.write(piece)


def pieces_beside(log: Path) -> Iterator[bytes]:
    """A plain copy of the store has some, if its job was running or had been killed."""
    if log.with_name(PIECES).is_dir() and log.exists():
        yield from _following(log, lambda name: path.read_bytes() if (path := log.parent / name).exists() else None)


def copy_log(log: Path, target: Path) -> None:
    """As one file, with the pieces beside it."""
    with writing(target) as staging:
        shutil.copyfile(log, staging)
        with staging.open("ab") as file:
            file.writelines(pieces_beside(log))


def join_pieces(log: Path) -> None:
    """Make the log of such a copy one file, so that it can be appended to."""
    if log.with_name(PIECES).is_dir() and log.exists():
        copy_log(log, log)
        shutil.rmtree(log.with_name(PIECES))
