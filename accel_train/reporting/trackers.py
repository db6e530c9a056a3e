"""What a tracker is, and those that go through Accelerate: TensorBoard, and the user's own."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker

from accel_train.checkpoint.manifest import Best
from accel_train.errors import require
from accel_train.evaluation.scores import Evaluation
from accel_train.mesh import Mesh, as_array
from accel_train.reporting.history import Row
from accel_train.reporting.previews import as_pixels, as_rgb


class Ending(enum.Enum):
    """How a start of the run ended. FINISHED includes a stop that the user's config or loop asked for."""

    FINISHED = enum.auto()
    PREEMPTED = enum.auto()
    FAILED = enum.auto()


class Tracker:
    """Where numbers go besides metrics.jsonl. A subclass takes what it has a use for."""

    def advance(self) -> None:
        """A step is done."""

    def log(self, row: Row) -> None:
        """One step's numbers, with the axes `step`, `epoch` and `samples`."""

    def log_media(self, axes: Row, media: Mapping[str, Any], files: Mapping[str, Path]) -> None:
        """Pictures, meshes and text. `files` says where each was written."""

    def log_tables(self, axes: Row, evaluation: Evaluation) -> None:
        """An evaluation's scores by sample and by group."""

    def log_best(self, best: Best) -> None:
        """The best score so far."""

    def upload(self, checkpoint: Path, best: Best) -> None:
        """The best weights of a finished run."""

    def finish(self, ending: Ending) -> None:
        """The run has stopped."""


class AcceleratorTrackers(Tracker):
    """The trackers that the user started on their own Accelerator. They get numbers and pictures, and stay open."""

    def __init__(self, accelerator: Accelerator, without: object) -> None:
        """`without` is a W&B run that gets everything already."""
        self.trackers = [each for each in accelerator.trackers if without is None or each.tracker is not without]

    def log(self, row: Row) -> None:
        for tracker in self.trackers:
            tracker.log(row, step=row["step"])

    def log_media(self, axes: Row, media: Mapping[str, Any], files: Mapping[str, Path]) -> None:
        pictures = {name: as_rgb(item)[None] for name, item in media.items() if not isinstance(item, Mesh | str)}
        for tracker in self.trackers:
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

    def log_media(self, axes: Row, media: Mapping[str, Any], files: Mapping[str, Path]) -> None:
        writer, step = self.tracker.tracker, axes["step"]
        for name, item in media.items():
            if isinstance(item, str):
                writer.add_text(name, item, step)
            elif not isinstance(item, Mesh):
                writer.add_image(name, as_pixels(item), step, dataformats="HWC")
            elif len(item.faces):
                vertices, faces = (as_array(part).reshape(1, -1, 3) for part in item)
                writer.add_mesh(name, vertices, faces=faces, global_step=step)
        writer.flush()

    def finish(self, ending: Ending) -> None:
        self.tracker.finish()
