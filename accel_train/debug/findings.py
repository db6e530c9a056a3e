"""What `check` found, as a table."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from accel_train.runtime.console import Rows, Tabular


class Outcome(enum.StrEnum):
    OK = "ok"
    NOTE = "note"
    """The promise does not reach this far, or it could not be tried."""
    FAILED = "FAILED"


class Finding(NamedTuple):
    check: str
    outcome: Outcome
    details: str


@dataclass(repr=False)
class Findings(Tabular):
    """True unless a check has failed."""

    rows: list[Finding]

    @property
    def failed(self) -> list[str]:
        return [row.check for row in self.rows if row.outcome is Outcome.FAILED]

    def __bool__(self) -> bool:
        return not self.failed

    def _table(self) -> tuple[list[str], Rows]:
        return ["check", "result", "details"], self.rows


def described(error: Exception) -> str:
    return " ".join(" ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]).split())
