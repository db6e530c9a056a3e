"""Telling quickly, at every step, that some modules still hold the very same members."""

from __future__ import annotations

import operator
from typing import Any

from accel_train.runtime.compat import listed


class Listing:
    """What some of torch's live tables of parameters, buffers or submodules held when this was built."""

    def __init__(self, tables: list[dict[str, Any]]) -> None:
        self._empty = [table for table in tables if not table]  # as most are, and these are the quickest to look at
        self._filled = [table for table in tables if table]
        self.members = listed(self._filled)

    def is_current(self) -> bool:
        if any(self._empty):
            return False
        now = listed(self._filled) if self._filled else []
        return len(now) == len(self.members) and all(map(operator.is_, now, self.members))
