"""What manifest.json says, as typed records. docs/checkpoints.md describes each entry."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from accel_train.config.describing import JsonObject

FORMAT_VERSION = 1

# Absent from checkpoints that the Trainer did not write.
_TRAINERS_ENTRIES = ("best", "wandb_id", "owes_evaluation", "config", "settings", "frozen_by_load", "scheduled", "sums")


@dataclass(frozen=True)
class FileRecord:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Best:
    """The best score so far, and the step whose weights had it. `mode` is "min" or "max"."""

    metric: str
    mode: str
    step: int
    value: float

    def beats(self, other: Best) -> bool:
        return self.value > other.value if self.mode == "max" else self.value < other.value


@dataclass(frozen=True)
class Tally:
    """The loss terms' sums since the last report, the skipped steps, and how many of the latest failed in a row."""

    sums: dict[str, list[list[float]]] = field(default_factory=dict)
    skipped: int = 0
    failures: int = 0


@dataclass(frozen=True)
class SavedGroup:
    """The names of an optimizer group's parameters, and its other entries, encoded."""

    names: list[str]
    fields: JsonObject


@dataclass(frozen=True)
class SavedOptimizer:
    """`kind` is the name of its class, and `state` the encoded state of each parameter, by name."""

    kind: str
    groups: list[SavedGroup]
    state: JsonObject

    def to_json(self) -> JsonObject:
        return {"class": self.kind, "groups": [asdict(group) for group in self.groups], "state": self.state}

    @classmethod
    def from_json(cls, entries: JsonObject) -> SavedOptimizer:
        return cls(entries["class"], [SavedGroup(**group) for group in entries["groups"]], entries["state"])


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    files: dict[str, FileRecord] = field(default_factory=dict)
    step: int
    extra: Any = None  # the user's, encoded
    module_state: JsonObject = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    task: JsonObject | None = None
    optimizer: SavedOptimizer | None = None
    scaler: JsonObject | None = None
    converted: JsonObject | None = None

    best: Best | None = None
    wandb_id: str | None = None
    owes_evaluation: bool = False
    config: JsonObject = field(default_factory=dict)
    settings: JsonObject = field(default_factory=dict)
    frozen_by_load: list[str] = field(default_factory=list)
    scheduled: dict[str, float] = field(default_factory=dict)
    sums: Tally = field(default_factory=Tally)

    def to_json(self) -> JsonObject:
        entries = vars(self) | {
            "files": {name: asdict(record) for name, record in self.files.items()},
            "optimizer": self.optimizer.to_json() if self.optimizer else None,
            "best": asdict(self.best) if self.best else None,
            "sums": asdict(self.sums),
        }
        absent = [name for name in ("task", "optimizer", "converted") if entries[name] is None]
        if not self.config:
            absent += _TRAINERS_ENTRIES
        if not self.config and not self.converted:
            absent.append("scaler")
        return {name: value for name, value in entries.items() if name not in absent}

    @classmethod
    def from_json(cls, entries: JsonObject) -> Manifest:
        given = {name: value for name, value in entries.items() if name in cls.__annotations__ and value is not None}
        given["files"] = {name: FileRecord(**record) for name, record in given["files"].items()}
        if "optimizer" in given:
            given["optimizer"] = SavedOptimizer.from_json(given["optimizer"])
        if "best" in given:
            given["best"] = Best(**given["best"])
        if "sums" in given:
            given["sums"] = Tally(**given["sums"])
        return cls(**given)
