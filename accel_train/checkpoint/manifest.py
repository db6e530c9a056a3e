"""What manifest.json says, as typed records. docs/checkpoints.md describes each entry."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from accel_train.config.describing import JsonObject
from accel_train.config.optimizers import MAIN

NEWEST_FORMAT = 3

# Absent from checkpoints that the Trainer did not write.
_TRAINERS_ENTRIES = ("best", "wandb_id", "owes_evaluation", "config", "settings", "frozen_by_load", "scheduled", "sums")
# Absent where they are empty. Format 1 may hold the first kind, as a release that ignores them still continues rightly.
_OPTIONAL = ("task", "optimizer", "converted", "former_best")
_OF_FORMAT_2 = (
    *("helpers", "compiled_phases", "data_state"),
    *("optimizers", "phases", "phase_sums", "ema", "progress", "left_out", "origin"),
)


@dataclass(frozen=True)
class FileRecord:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Best:
    """The best score so far, and the step whose weights had it. `mode` is "min" or "max".

    `data` is a fingerprint of the set that was scored.
    """

    metric: str
    mode: str
    step: int
    value: float
    data: str | None = None

    def compares_with(self, other: Best) -> bool:
        return (self.metric, self.mode, self.data) == (other.metric, other.mode, other.data)

    def beats(self, other: Best) -> bool:
        return self.value > other.value if self.mode == "max" else self.value < other.value


@dataclass(frozen=True)
class Tally:
    """The loss terms' sums since the last report, the skipped steps, and how many of the latest failed in a row."""

    sums: dict[str, list[list[float]]] = field(default_factory=dict)
    skipped: int = 0
    failures: int = 0


@dataclass(frozen=True)
class Cut:
    """At the evaluation of `step`, `plateau` multiplied the learning rate by `factor`."""

    step: int
    factor: float


@dataclass(frozen=True)
class Progress:
    """What `patience` and `plateau` remember. `stale` holds the steps of the evaluations since the `record`."""

    record: Best | None = None
    stale: list[int] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    has_stopped: bool = False


@dataclass(frozen=True)
class Origin:
    """The run and the step that this run was branched from, and the keys that the branch may change there."""

    run: str
    step: int
    changes: list[str]


@dataclass(frozen=True)
class SavedAverage:
    """How often the average in ema.safetensors has been updated.

    A tied tensor is in that file once. `aliases` gives, for each of its other names, the one that it has there.
    """

    updates: int
    aliases: dict[str, str]


@dataclass(frozen=True)
class SavedGroup:
    """The names of an optimizer group's parameters, and its other entries, encoded."""

    names: list[str]
    fields: JsonObject


@dataclass(frozen=True)
class SavedOptimizer:
    """`kind` is the name of its class. All state is encoded."""

    kind: str
    groups: list[SavedGroup]
    state: JsonObject  # of each parameter, by name
    # Format 2:
    other_state: Any = None  # under keys that are no parameter
    other_entries: Any = None  # of its state dict; all of them, if that is not laid out as torch's
    attributes: Any = None  # numbers and tensors that it, and each optimizer inside it, keeps outside its state dict
    training_weights: Any = None  # by name, where the model's file holds their average

    def to_json(self) -> JsonObject:
        entries = vars(self) | {"groups": [vars(group) for group in self.groups]}
        return {"class": entries.pop("kind")} | {name: value for name, value in entries.items() if value is not None}

    @classmethod
    def from_json(cls, entries: JsonObject) -> SavedOptimizer:
        given: JsonObject = entries | {"groups": [SavedGroup(**group) for group in entries["groups"]]}
        return cls(given.pop("class"), **given)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    files: dict[str, FileRecord] = field(default_factory=dict)
    step: int
    extra: Any = None  # the user's, encoded
    module_state: JsonObject = field(default_factory=dict)
    helpers: JsonObject = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    task: JsonObject | None = None
    optimizer: SavedOptimizer | None = None
    optimizers: dict[str, SavedOptimizer] = field(default_factory=dict)  # all but the main one
    left_out: dict[str, str] = field(default_factory=dict)  # the hashes of tensors that are still as they were built
    scaler: JsonObject | None = None
    converted: JsonObject | None = None

    best: Best | None = None
    former_best: list[Best] = field(default_factory=list)
    wandb_id: str | None = None
    owes_evaluation: bool = False
    config: JsonObject = field(default_factory=dict)
    settings: JsonObject = field(default_factory=dict)
    frozen_by_load: list[str] = field(default_factory=list)
    held_norms: list[str] | None = None  # None where the run has yet to choose them
    compiled_phases: dict[str, bool] = field(default_factory=dict)  # whether each phase that has run can be compiled
    data_state: JsonObject = field(default_factory=dict)  # encoded: a stream's place, or the unreadable samples
    scheduled: dict[str, float] = field(default_factory=dict)
    sums: Tally = field(default_factory=Tally)  # of the main phase
    phases: list[str] = field(default_factory=list)  # in their order, if there is any but the main one
    phase_sums: dict[str, Tally] = field(default_factory=dict)  # of the others
    ema: SavedAverage | None = None
    progress: Progress | None = None
    origin: Origin | None = None

    @property
    def every_optimizer(self) -> dict[str, SavedOptimizer]:
        return ({MAIN: self.optimizer} if self.optimizer else {}) | self.optimizers

    def sums_of(self, phase: str) -> Tally:
        return self.sums if phase == MAIN else self.phase_sums.get(phase, Tally())

    @property
    def format_version(self) -> int:
        return NEWEST_FORMAT

    def to_json(self) -> JsonObject:
        entries = {"format_version": self.format_version} | vars(self)
        entries |= {
            "files": {name: asdict(record) for name, record in self.files.items()},
            "optimizer": self.optimizer.to_json() if self.optimizer else None,
            "best": asdict(self.best) if self.best else None,
            "former_best": [asdict(best) for best in self.former_best],
            "sums": asdict(self.sums),
            "optimizers": {name: optimizer.to_json() for name, optimizer in self.optimizers.items()},
            "phase_sums": {phase: asdict(tally) for phase, tally in self.phase_sums.items()},
            "origin": asdict(self.origin) if self.origin else None,
            "ema": asdict(self.ema) if self.ema else None,
            "progress": asdict(self.progress) if self.progress else None,
        }
        absent = [name for name in _OPTIONAL + _OF_FORMAT_2 if not entries[name]]
        if not self.config:
            absent += _TRAINERS_ENTRIES
        if not self.config and not self.converted:
            absent.append("scaler")
        return {name: value for name, value in entries.items() if name not in absent}

    @classmethod
    def from_json(cls, entries: JsonObject) -> Manifest:
        given = {name: value for name, value in entries.items() if name in cls.__annotations__ and value is not None}
        if entries.get("reading", 1) > 1:
            given.setdefault("held_norms", [])
        given["files"] = {name: FileRecord(**record) for name, record in given["files"].items()}
        if "optimizer" in given:
            given["optimizer"] = SavedOptimizer.from_json(given["optimizer"])
        if "best" in given:
            given["best"] = Best(**given["best"])
        given["former_best"] = [Best(**best) for best in given.get("former_best", [])]
        if "sums" in given:
            given["sums"] = Tally(**given["sums"])
        given["optimizers"] = {n: SavedOptimizer.from_json(each) for n, each in given.get("optimizers", {}).items()}
        given["phase_sums"] = {phase: Tally(**tally) for phase, tally in given.get("phase_sums", {}).items()}
        if "ema" in given:
            given["ema"] = SavedAverage(**given["ema"])
        if progress := given.get("progress"):
            record, cuts = progress["record"] and Best(**progress["record"]), [Cut(**cut) for cut in progress["cuts"]]
            given["progress"] = Progress(**progress | {"record": record, "cuts": cuts})
        if "origin" in given:
            given["origin"] = Origin(**given["origin"])
        return cls(**given)
