"""W&B and TensorBoard, through Accelerate's trackers."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import netrc
import os
import secrets
from pathlib import Path
from urllib.parse import urlparse

from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker, WandBTracker

from accel_train.checkpoint.format import EMA, MODEL
from accel_train.checkpoint.manifest import Best
from accel_train.config.describing import JsonObject
from accel_train.config.settings import WandbOptions
from accel_train.errors import require
from accel_train.evaluation.scores import Evaluation
from accel_train.evaluation.tables import GroupTable, SampleTable
from accel_train.mesh import Mesh, as_array
from accel_train.reporting import history
from accel_train.reporting.history import Row
from accel_train.reporting.previews import as_pixels, as_rgb
from accel_train.runtime.console import say, warn
from accel_train.runtime.files import write_file

MAX_TABLE_ROWS = 10_000


class Ending(enum.Enum):
    """How a start of the run ended. FINISHED includes a stop that the user's config or loop asked for."""

    FINISHED = enum.auto()
    PREEMPTED = enum.auto()
    FAILED = enum.auto()


def wandb_run_id(run_dir: Path, saved: str | None) -> str:
    """The id of the W&B run that this folder continues. A file keeps it too, for a crash before the first save."""
    note = run_dir / "wandb-id"
    noted = note.read_text().strip() if note.exists() else None
    run_id = saved or noted or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)
    if not noted:
        write_file(note, f"{run_id}\n")
    return run_id


def _has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    settings = wandb.setup().settings
    path = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
    host = urlparse(settings.base_url).netloc
    return bool(settings.api_key or (path.exists() and netrc.netrc(str(path)).hosts.get(host)))


class Tracker:
    """Where numbers go besides metrics.jsonl. A subclass takes what it has a use for."""

    def log(self, row: Row) -> None:
        """One step's numbers, with the axes `step`, `epoch` and `samples`."""

    def log_media(self, axes: Row, evaluation: Evaluation, files: dict[str, Path]) -> None:
        """An evaluation's tables and previews. `files` says where each preview was written."""

    def log_best(self, best: Best) -> None:
        """The best score so far."""

    def upload(self, checkpoint: Path, best: Best) -> None:
        """The best weights of a finished run."""

    def finish(self, ending: Ending) -> None:
        """The run has stopped."""


def _start_wandb(
    options: WandbOptions, run_dir: Path, run_id: str, config: JsonObject, mode: str | None
) -> WandBTracker:
    tracker = WandBTracker(
        options.project or os.environ.get("WANDB_PROJECT") or "accel-train",
        id=run_id,
        name=options.name or os.environ.get("WANDB_NAME") or run_dir.name,
        dir=os.environ.get("WANDB_DIR") or run_dir,
        mode=mode,
        resume="allow" if mode in (None, "online") else None,
        config=config,
        allow_val_change=True,
        reinit="create_new",  # a run that the user has open is theirs
        **{key: value for key in ("entity", "group", "tags") if (value := getattr(options, key))},
    )
    tracker.start()
    return tracker


class Wandb(Tracker):
    def __init__(self, options: WandbOptions, run_dir: Path, run_id: str, config: JsonObject) -> None:
        import wandb

        self.wandb, self.upload_best = wandb, options.upload_best
        mode = os.environ.get("WANDB_MODE")
        if mode not in ("offline", "disabled", "dryrun"):  # the variable can only keep a run off the network
            mode = options.mode or mode
        if mode in (None, "online") and not _has_credentials():  # settled now, or the client would prompt
            mode = "offline"
            say("W&B: no API key was found, so the run is logged offline. Upload it later with `wandb sync`.")
        try:
            self.tracker = _start_wandb(options, run_dir, run_id, config, mode)
        except wandb.Error as error:
            if mode not in (None, "online"):
                raise
            warn(f"W&B could not start online ({error}), so the run is logged offline. Upload it with `wandb sync`.")
            self.tracker = _start_wandb(options, run_dir, run_id, config, "offline")
        self.run = self.tracker.tracker
        # W&B drops a row whose own step is lower than the last, as replayed steps' are. So we bring our own axis.
        self.run.define_metric("*", step_metric="step")
        self._extremes: dict[str, float] = {}
        for row in history.read(run_dir / "metrics.jsonl", containing=b'"val/'):
            self._note_extremes(row)

    def log(self, row: Row) -> None:
        self.tracker.log(row)
        if self._note_extremes(row):
            self.run.summary.update(self._extremes)

    def _note_extremes(self, row: Row) -> bool:
        """Both ends of each score, as only the user knows which is the better."""
        scores = {k: v for k, v in row.items() if k.startswith("val/") and v is not None and not math.isnan(v)}
        for key, value in scores.items():
            for pick in (min, max):
                name = f"{pick.__name__}/{key}"
                self._extremes[name] = pick(value, self._extremes.get(name, value))
        return bool(scores)

    def log_media(self, axes: Row, evaluation: Evaluation, files: dict[str, Path]) -> None:
        media: dict[str, object] = {}
        for name, path in files.items():
            media[name] = (self.wandb.Object3D if path.suffix == ".obj" else self.wandb.Image)(str(path))
        tables: dict[str, SampleTable | GroupTable] = {}
        tables |= {f"{prefix}/per_sample": table for prefix, table in evaluation.tables.items() if table.columns}
        tables |= {f"{prefix}/by_{groups.by}": groups for prefix, groups in evaluation.groups.items()}
        for key, table in tables.items():
            rows = list(itertools.islice(table.rows(), MAX_TABLE_ROWS if isinstance(table, SampleTable) else None))
            is_taken = key in media or key in evaluation.metrics
            media[f"trainer/{key}" if is_taken else key] = self.wandb.Table(columns=list(table.header), data=rows)
        if media:
            self.tracker.log(axes | media)

    def log_best(self, best: Best) -> None:
        self.run.summary.update({f"best/{best.metric}": best.value, "best/step": best.step})

    def upload(self, checkpoint: Path, best: Best) -> None:
        if self.upload_best:
            artifact = self.wandb.Artifact(f"best-{self.run.id}", type="model", metadata=dataclasses.asdict(best))
            for name in (MODEL, EMA):
                if (checkpoint / name).exists():
                    artifact.add_file(str(checkpoint / name))
            self.run.log_artifact(artifact, aliases=["best"])

    def finish(self, ending: Ending) -> None:
        if ending is Ending.PREEMPTED:  # which W&B shows only with an exit code that is not 0
            self.run.mark_preempting()
        self.run.finish(exit_code=int(ending is not Ending.FINISHED))


class AcceleratorTrackers(Tracker):
    """The trackers that the user started on their own Accelerator. They get numbers and pictures, and stay open."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator

    def log(self, row: Row) -> None:
        self.accelerator.log(row, step=row["step"])

    def log_media(self, axes: Row, evaluation: Evaluation, files: dict[str, Path]) -> None:
        pictures = {n: as_rgb(item)[None] for n, item in evaluation.previews.items() if not isinstance(item, Mesh)}
        for tracker in self.accelerator.trackers:
            if pictures and hasattr(tracker, "log_images"):
                layout = {"dataformats": "NHWC"} if isinstance(tracker, TensorBoardTracker) else {}
                tracker.log_images(pictures, step=axes["step"], **layout)


class TensorBoard(Tracker):
    def __init__(self, run_dir: Path, first_step: int) -> None:
        require("tensorboard", "tensorboard")
        self.tracker = TensorBoardTracker("tensorboard", run_dir, purge_step=first_step)
        self.tracker.start()

    def log(self, row: Row) -> None:
        self.tracker.log({key: value for key, value in row.items() if key != "step"}, step=row["step"])

    def log_media(self, axes: Row, evaluation: Evaluation, files: dict[str, Path]) -> None:
        writer, step = self.tracker.tracker, axes["step"]
        for name, item in evaluation.previews.items():
            if not isinstance(item, Mesh):
                writer.add_image(name, as_pixels(item), step, dataformats="HWC")
            elif len(item.faces):
                vertices, faces = (as_array(part).reshape(1, -1, 3) for part in item)
                writer.add_mesh(name, vertices, faces=faces, global_step=step)
        writer.flush()

    def finish(self, ending: Ending) -> None:
        self.tracker.finish()
