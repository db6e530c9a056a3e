"""What manifest.json says, as typed records. "Encoded" values are as encoding.py writes them.

Every entry is always written, and one that does not apply is null, false or empty. Non-finite numbers are as Python
writes them. One more entry, `sha256`, is the hash of `json.dumps(entries, sort_keys=True)` of all others.
"""

from __future__ import annotations

import functools
import types
import typing
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any

from accel_train.config.describing import JsonObject
from accel_train.config.optimizers import MAIN

FORMAT_VERSION = 3
_JSON_KEYS = {"kind": "class"}  # for a key that Python does not allow as a field's name


@dataclass(frozen=True)
class FileRecord:
    """The size and the hash of one tensor file."""

    bytes: int
    sha256: str


@dataclass(frozen=True)
class SavedShards:
    """`count` files hold rows of these tensors, whose full shapes go by the file that they belong to, and by name."""

    count: int
    shapes: dict[str, dict[str, list[int]]]


@dataclass(frozen=True)
class Best:
    """The best score so far, and the step whose weights had it. `mode` is "min" or "max".

    `data` is a fingerprint of the set that was scored, or None if none was stored.
    """

    metric: str
    mode: str
    step: int
    value: float
    data: str | None = None
    is_of_ema: bool | None = None  # whether the config's average scored it, if that was recorded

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
    """The run and the step that this run was branched from, and the keys that the branch may change there.

    A run that is no branch began at step 0, with a Task that the other had trained.
    """

    run: str
    step: int
    changes: list[str]
    is_branch: bool = True


@dataclass(frozen=True)
class SavedAverage:
    """How often the average in ema.safetensors has been updated.

    A tied tensor is in that file once. `aliases` gives, for each of its other names, the one that it has there.
    """

    updates: int
    aliases: dict[str, str]


@dataclass(frozen=True)
class Edits:
    """How what trains differs from what the config says, by the parameters' names."""

    switches: dict[str, bool] = field(default_factory=dict)  # of `requires_grad`
    held: list[str] = field(default_factory=list)  # which have joined the optimizers
    groups: JsonObject = field(default_factory=dict)  # the optimizer and fields that the user has given one
    by_loop: list[list[Any]] = field(default_factory=list)  # [step, switches or None] for each change between steps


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
    other_state: Any = None  # under keys that are no parameter
    # Of its state dict; all of them, if that is not laid out as torch's. A parameter as a key is "$parameter <name>".
    other_entries: Any = None
    attributes: Any = None  # numbers and tensors that it, and each optimizer inside it, keeps outside its state dict
    training_weights: Any = None  # by name, where the model's file holds their average


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The entries from `best` on are the Trainer's. Other writers leave them at their defaults."""

    format_version: int = FORMAT_VERSION  # of the file that this was read from
    files: dict[str, FileRecord] = field(default_factory=dict)
    shards: SavedShards | None = None
    step: int  # the number of finished steps
    extra: Any = None  # the user's, encoded
    extra_is_by_rank: bool = False  # then it is a list of each process's
    module_state: JsonObject = field(default_factory=dict)  # encoded: the state dict's other entries
    helpers: JsonObject = field(default_factory=dict)  # encoded: attributes with a state_dict that are no modules
    # Encoded, by rank: what differs from the Task as it was built. Each has a `name`, an `action` (set, delete, fill or
    # buffer), the `path` of an object, a `key` and a `value`. A number stands for the main process's entry there.
    attributes: list[Any] = field(default_factory=list)
    constants: dict[str, list[float]] = field(default_factory=dict)  # a few values of its other plain tensors
    # What training has changed: `parameters` (a shape and dtype, the name of a tie, or null) and `modules` (a class).
    outline: JsonObject = field(default_factory=dict)
    training: bool = True  # the mode that the module was in
    parameters: list[str] = field(default_factory=list)  # which of the state dict's names are parameters
    # {class_path, init_args}. An argument that was no plain value is {"object": name}, with hashes as `$contents`.
    task: JsonObject | None = None
    optimizer: SavedOptimizer | None = None
    optimizers: dict[str, SavedOptimizer] = field(default_factory=dict)  # all but the main one
    left_out: dict[str, str] = field(default_factory=dict)  # the hashes of tensors that are still as they were built
    task_seed: int | None = None  # from which it is built with them, if not the command line's
    scaler: JsonObject | None = None  # fp16's loss scale
    converted: JsonObject | None = None  # the file that `convert` read

    best: Best | None = None
    former_best: list[Best] = field(default_factory=list)  # under an earlier metric or val_data; they are kept too
    kept: list[list[Any]] = field(default_factory=list)  # [last step, keep, keep_every] of earlier starts and ends
    wandb_id: str | None = None
    owes_evaluation: bool = False  # the step was saved before its evaluation had finished
    config: JsonObject = field(default_factory=dict)
    settings: JsonObject = field(default_factory=dict)  # what a resume is compared with, with hashes for the data
    frozen_by_load: list[str] = field(default_factory=list)  # the names that `load_weights` froze
    held_norms: list[str] | None = None  # that the user left in eval mode; None where the run has yet to look
    compiled_phases: dict[str, bool] = field(default_factory=dict)  # whether each phase that has run can be compiled
    loss_routes: dict[str, list[Any]] = field(default_factory=dict)  # by phase: [route, traces predict, reason]
    # Encoded: `stretches` ([steps, batch size, micro-batch size] so far) and `lane_size`. Then the `unreadable` samples
    # and the `versions` of Parquet files, or a stream's `epoch`, `positions` and `generators`.
    data_state: JsonObject = field(default_factory=dict)
    scheduled: dict[str, float] = field(default_factory=dict)
    sums: Tally = field(default_factory=Tally)  # of the main phase
    phases: list[str] = field(default_factory=list)  # in their order, if there is any but the main one
    phase_sums: dict[str, Tally] = field(default_factory=dict)  # of the others
    edits: Edits = field(default_factory=Edits)
    ema: SavedAverage | None = None
    progress: Progress | None = None
    origin: Origin | None = None
    lr_scales: dict[str, float] = field(default_factory=dict)  # by name, in place of those that layer_decay now gives

    @property
    def every_optimizer(self) -> dict[str, SavedOptimizer]:
        return ({MAIN: self.optimizer} if self.optimizer else {}) | self.optimizers

    def sums_of(self, phase: str) -> Tally:
        return self.sums if phase == MAIN else self.phase_sums.get(phase, Tally())

    def to_json(self) -> JsonObject:
        """Every entry, in today's format."""
        entries = asdict(self, dict_factory=lambda pairs: {_JSON_KEYS.get(name, name): value for name, value in pairs})
        return entries | {"format_version": FORMAT_VERSION}

    @classmethod
    def from_json(cls, entries: JsonObject) -> Manifest:
        return _parse(entries, cls)


_field_types = functools.cache(typing.get_type_hints)


def _parse(value: Any, hint: Any) -> Any:
    """JSON as the annotated type. A record takes its defaults for the entries that are absent."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if value is None:
        return None
    if origin is types.UnionType:  # with None
        return _parse(value, arguments[0])
    if origin is list:
        return [_parse(item, arguments[0]) for item in value]
    if origin is dict:
        return {key: _parse(item, arguments[1]) for key, item in value.items()}
    if isinstance(hint, type) and is_dataclass(hint):
        hints = _field_types(hint)
        keys = {name: _JSON_KEYS.get(name, name) for name in hints}
        return hint(**{name: _parse(value[key], hints[name]) for name, key in keys.items() if key in value})
    return value
