"""What a W&B run already has, so that a resumed job sends each step once and leaves none out."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The files are LevelDB logs after a header of their own. The client has no public reader, and offline no server to ask.
_HEADER_BYTES, _BLOCK_BYTES = 7, 32_768
_FRAGMENT = struct.Struct("<IHB")  # checksum, length, kind
_ENDS_A_RECORD = (1, 4)


@dataclass
class Sent:
    """The last of our steps that W&B has, with values of that step, and the first of its own steps that is free."""

    is_known: bool = False  # as against a run whose earlier starts left their files on another machine
    step: int = -1
    values: dict[str, Any] = field(default_factory=dict)
    free_step: int = 0

    def note(self, row: Mapping[str, Any]) -> None:
        """Take in a row of its history, or its summary."""
        self.free_step = max(self.free_step, row.get("_step", -1) + 1)
        if isinstance(step := row.get("step"), int) and step >= self.step:
            self.is_known = True
            self.step, self.values = step, (self.values if step == self.step else {}) | dict(row)

    def has(self, step: int, key: str, value: object) -> bool:
        if step != self.step:
            return step < self.step
        is_a_score = key.startswith("val/") and isinstance(value, int | float)  # a summary may have an earlier step's
        return key in self.values and not (is_a_score and self.values[key] != value)


def sent_earlier(paths: Sequence[Path]) -> Sent:
    """What the files of a run's earlier starts hold. A kill loses the rows that the client had yet to write out."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    sent = Sent(is_known=bool(paths))
    for path in paths:
        for record in map(Record.FromString, _records(path)):
            sent.note({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
    return sent


def _records(path: Path) -> Iterator[bytes]:
    """Those before any place where a kill has torn the file."""
    with path.open("rb") as file:
        pending, position = b"", _HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while position + _FRAGMENT.size <= len(block):
                checksum, length, kind = _FRAGMENT.unpack_from(block, position)
                position += _FRAGMENT.size + length
                data = block[position - length : position]
                if zlib.crc32(bytes([kind]) + data) != checksum:
                    return
                pending += data
                if kind in _ENDS_A_RECORD:
                    yield pending
                    pending = b""
            position = 0
