"""The W&B run that a job logs to: the one that the user has open, or one of our own."""

from __future__ import annotations

import dataclasses
import itertools
import math
import netrc
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import EMA, MODEL
from accel_train.checkpoint.manifest import Best
from accel_train.config.changes import MATHEMATICS
from accel_train.config.describing import JsonObject
from accel_train.config.files import read_config
from accel_train.config.settings import TrainConfig, WandbOptions
from accel_train.evaluation.scores import Evaluation
from accel_train.evaluation.tables import GroupTable, SampleTable
from accel_train.reporting import history
from accel_train.reporting.history import Row
from accel_train.reporting.trackers import Ending, Tracker
from accel_train.reporting.wandb_history import Sent, sent_earlier
from accel_train.runtime.console import say, warn
from accel_train.runtime.files import write_file

MAX_TABLE_ROWS = 10_000
_ID_FILE = "wandb-id"
_AXES = ("step", "epoch", "samples")
_opened: set[str] = set()  # the ids of the open runs that Trainers have started


class Wandb(Tracker):
    """Building one opens the run.

    All that a step logs is one row, which stays open until the next step ends. W&B's own step therefore never runs
    ahead of ours, which would have it drop the user's `wandb.log(values, step=step)`.
    """

    def __init__(
        self, config: TrainConfig, folder: RunFolder, described: JsonObject, saved_id: str | None, first_step: int
    ) -> None:
        import wandb

        self.wandb, self._folder, self._options = wandb, folder, _options_of(config)
        options, note = self._options, folder.path / _ID_FILE
        earlier = (note.read_text().strip() if note.exists() else None) or saved_id
        home = Path(options.dir or os.environ.get("WANDB_DIR") or folder.path)
        files = sorted(home.glob(f"wandb/*run-*/run-{earlier}.wandb"))
        is_forked = bool(earlier) and _would_contradict(folder, files, described, first_step)

        self.run: Any
        open_run = wandb.run
        self._is_ours = open_run is None or open_run.id in _opened or options.reinit not in (None, False, "default")
        if self._is_ours:
            if is_forked:
                say(f"W&B: run {earlier} has later steps with other settings, so a new run takes the log from here")
            given = earlier or options.id or os.environ.get("WANDB_RUN_ID")
            self.run = self._start(given if given and not is_forked else secrets.token_hex(4), home, described)
            _opened.add(self.run.id)
        else:
            self.run = open_run
            self.run.config.setdefaults(described)
        if options.config is not None:
            self.run.config.update(options.config, allow_val_change=True)

        self._sent = Sent(is_known=True)
        if self.run.id == earlier and not is_forked:  # online, the server knows what has arrived from online starts
            self._sent = sent_earlier([file for file in files if self.run.offline or "offline" in file.parent.name])
            self._sent.note({key: self.run.summary[key] for key in self.run.summary.keys()})  # noqa: SIM118 (no dict)
        if self.run.offline and self._sent.free_step and self._sent.free_step > self.run.step:  # it begins at 0 again
            self.run.log({}, step=self._sent.free_step)
        if self._sent.step >= first_step:
            say(f"W&B: run {self.run.id} already has the steps up to {self._sent.step}, and gets only later ones")
        self._has_open_row = False
        self._charted: set[str] = set(_AXES[:1])
        self._extremes: dict[str, float] = {}

    def _start(self, run_id: str, home: Path, described: JsonObject) -> Any:
        options = self._options
        given = {k: v for k, v in vars(options).items() if v is not None and k not in ("upload_best", "config")}
        defaults = {
            "project": os.environ.get("WANDB_PROJECT") or "accel-train",
            "name": os.environ.get("WANDB_NAME") or self._folder.path.name,
            "resume": None if options.resume_from or options.fork_from else "allow",  # which `wandb sync` obeys too
            "allow_val_change": True,
            "reinit": "create_new" if self.wandb.run else None,  # another Trainer's run stays open
        }
        arguments: Any = defaults | given | {"id": run_id, "dir": home, "config": described}
        mode = os.environ.get("WANDB_MODE")
        if mode not in ("offline", "disabled", "dryrun"):  # the variable can only keep a run off the network
            mode = options.mode or mode
        if mode in (None, "online") and not _has_credentials():  # settled now, or the client would prompt
            mode = "offline"
            say("W&B: no API key was found, so the run is logged offline. Upload it later with `wandb sync`.")
        try:
            return self.wandb.init(**arguments | {"mode": mode})
        except self.wandb.Error as error:
            if mode not in (None, "online"):
                raise
            warn(f"W&B could not start online ({error}), so the run is logged offline. Upload it with `wandb sync`.")
            return self.wandb.init(**arguments | {"mode": "offline"})

    def note_id(self) -> str:
        """A file keeps it too, for a crash before the next save."""
        write_file(self._folder.path / _ID_FILE, f"{self.run.id}\n")
        return self.run.id

    def catch_up(self, axes: Callable[[int], Row]) -> None:
        """Send the rows of metrics.jsonl that W&B is known to lack."""
        for row in history.read(self._folder.metrics_file):
            row = {key: value for key, value in row.items() if value is not None}
            if self._sent.is_known and row["step"] >= self._sent.step:
                self.log(axes(row["step"]) | row)
                self.advance()
            else:
                self._note_extremes(row)

    def advance(self) -> None:
        if self._has_open_row:
            self._has_open_row = False
            self.run.log({}, commit=True)

    def log(self, row: Row) -> None:
        self._send(row)
        if self._note_extremes(row):
            self.run.summary.update(self._extremes)

    def _send(self, row: Row) -> None:
        new = {key: value for key, value in row.items() if not self._sent.has(row["step"], key, value)}
        if not new.keys() - _AXES:
            return
        for key in row.keys() - self._charted:  # one by one, as the user's own keys keep their axis
            self.run.define_metric(key, step_metric="step")
            self._charted.add(key)
        self.run.log(new | {key: row[key] for key in _AXES if key in row}, commit=False)
        self._has_open_row = True

    def _note_extremes(self, row: Row) -> bool:
        """Both ends of each score, as only the user knows which is the better."""
        scores = {key: value for key, value in row.items() if key.startswith("val/") and not math.isnan(value)}
        for key, value in scores.items():
            for pick in (min, max):
                name = f"{pick.__name__}/{key}"
                self._extremes[name] = pick(value, self._extremes.get(name, value))
        return bool(scores)

    def log_media(self, axes: Row, media: Mapping[str, Any], files: Mapping[str, Path]) -> None:
        kinds = {".png": self.wandb.Image, ".obj": self.wandb.Object3D}
        shown = {name: kinds[path.suffix](str(path)) for name, path in files.items() if path.suffix in kinds}
        self._send(axes | dict(media) | shown)

    def log_tables(self, axes: Row, evaluation: Evaluation) -> None:
        tables: dict[str, SampleTable | GroupTable] = {}
        tables |= {f"{prefix}/per_sample": table for prefix, table in evaluation.tables.items() if table.columns}
        tables |= {f"{prefix}/by_{groups.by}": groups for prefix, groups in evaluation.groups.items()}
        row = dict(axes)
        for key, table in tables.items():
            rows = list(itertools.islice(table.rows(), MAX_TABLE_ROWS if isinstance(table, SampleTable) else None))
            is_taken = key in evaluation.previews or key in evaluation.metrics
            row[f"trainer/{key}" if is_taken else key] = self.wandb.Table(columns=list(table.header), data=rows)
        self._send(row)

    def log_best(self, best: Best) -> None:
        self.run.summary.update({f"best/{best.metric}": best.value, "best/step": best.step})

    def upload(self, checkpoint: Path, best: Best) -> None:
        if self._options.upload_best:
            artifact = self.wandb.Artifact(f"best-{self.run.id}", type="model", metadata=dataclasses.asdict(best))
            for name in (MODEL, EMA):
                if (checkpoint / name).exists():
                    artifact.add_file(str(checkpoint / name))
            self.run.log_artifact(artifact, aliases=["best"])

    def finish(self, ending: Ending) -> None:
        if not self._is_ours:
            self.advance()
            return
        _opened.discard(self.run.id)
        if ending is Ending.PREEMPTED:  # which W&B shows only with an exit code that is not 0
            self.run.mark_preempting()
        self.run.finish(exit_code=int(ending is not Ending.FINISHED))


def _options_of(config: TrainConfig) -> WandbOptions:
    if isinstance(config.wandb, WandbOptions):
        return config.wandb
    return WandbOptions(project=config.wandb if isinstance(config.wandb, str) else None)


def _would_contradict(folder: RunFolder, files: list[Path], now: JsonObject, first_step: int) -> bool:
    """Whether steps that W&B has are about to be taken again with other settings."""
    before = read_config(str(folder.config_file)) if folder.config_file.exists() else {}
    if all(before[key] == now[key] for key in (*MATHEMATICS, "task") if key in before):
        return False
    return max(sent_earlier(files).step, history.last_step(folder.metrics_file) or -1) >= first_step


def _has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    settings = wandb.setup().settings
    path = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
    host = urlparse(settings.base_url).netloc
    return bool(settings.api_key or (path.exists() and netrc.netrc(str(path)).hosts.get(host)))
