"""Samples that are a few files each, and their layout in FlyingChairs2."""

import random
import re
from collections import defaultdict
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch.utils.data import Dataset

from accel_train.errors import InputError
from accel_train.recipes.colors import jitter_colors
from accel_train.recipes.flow import samples
from accel_train.recipes.flow.events import simulate, voxelize
from accel_train.recipes.io import events as event_files
from accel_train.recipes.io import flow as flow_files
from accel_train.recipes.io.events import read_events
from accel_train.recipes.io.flow import read_flow
from accel_train.recipes.io.folders import files_under
from accel_train.recipes.io.images import SUFFIXES, read_image

_KINDS = {
    "img_0": SUFFIXES,
    "img_1": SUFFIXES,
    "flow_01": flow_files.READERS,
    "flow_10": flow_files.READERS,
    "event": event_files.READERS,
}
_NAME = re.compile(rf"(?P<sample>.+)-(?P<kind>{'|'.join(_KINDS)})")


def _files_by_sample(folders: list[Path]) -> dict[str, dict[str, Path]]:
    """Each sample's files, by their kind."""
    found: dict[str, dict[str, Path]] = defaultdict(dict)
    for folder in folders:
        for path in files_under(folder):
            match = _NAME.fullmatch(path.relative_to(folder).with_suffix("").as_posix())
            if match and path.suffix.lower() in _KINDS[match["kind"]]:
                found[match["sample"]].setdefault(match["kind"], path)  # a .flo comes before a picture of it
    return found


class FilePairs(Dataset[samples.Sample]):
    """Reads, crops and augments. `files` has each sample's paths by their kind."""

    def __init__(
        self, files: dict[str, dict[str, Path]], crop: tuple[int, int] | None, augment: bool, color_jitter: float
    ) -> None:
        if color_jitter < 0 or (crop and min(crop) < 1):
            raise InputError(f"color_jitter starts at 0 and crop at 1: got {color_jitter}, {crop}")
        self.items = list(files.items())
        self.crop, self.augment, self.color_jitter = crop, augment, color_jitter
        self.directions, self.events, self.threshold = ["flow_01"], "none", 0.0

    def __len__(self) -> int:
        return len(self.items)

    def sample_name(self, index: int) -> str:
        return self.items[index][0]

    def __getitem__(self, index: int) -> samples.Sample:
        _, files = self.items[index]
        frames = [np.asarray(read_image(files[name]), np.float32) for name in ("img_0", "img_1")]
        flows = [read_flow(files[name]) for name in self.directions]
        height, width = frames[0].shape[:2]
        for name, array in zip(("img_1", *self.directions), (frames[1], *(valid for _, valid in flows)), strict=True):
            if array.shape[:2] != (height, width):
                raise InputError(
                    f"{files[name]} must be {width}×{height} like its image, not {array.shape[1]}×{array.shape[0]}"
                )
        if self.crop and (self.crop[0] > height or self.crop[1] > width):
            raise InputError(
                f"{files['img_0']} is too small for the crop {list(self.crop)}. Set at most [{height}, {width}]."
            )

        images, voxels = np.stack(frames), None
        if self.events == "files":
            voxels = voxelize(read_events(files["event"], height, width), height, width)
        elif self.events == "simulate":
            voxels = voxelize(simulate(images, flows[0][0], self.threshold), height, width)
        if self.augment and self.color_jitter:
            images = jitter_colors(images, self.color_jitter)
        sample = samples.make_sample(images, flows, voxels)
        if self.crop:
            sample = samples.crop(sample, self.crop, self.augment)
        for component, probability in enumerate((0.5, 0.1)):
            if self.augment and random.random() < probability:
                sample = samples.mirror(sample, component)
        if voxels is not None:
            sample[samples.SIMULATED] = torch.tensor(float(self.events == "simulate"))
        return sample


class FlyingChairs2(FilePairs):
    """`<split>/<id>-img_0.png`, `-img_1.png`, `-flow_01.flo` and, for bidirectional training, `-flow_10.flo`.

    Images may have any usual format, and flow may be .pfm or KITTI .png too.

    Args:
        root: the folder that holds the splits.
        split: the subfolder to read.
        events: `files` reads `events_<split>/<id>-event.hdf5`; `simulate` makes them from the frames and the flow;
            `none` is for RAFT. `auto` is `files`.
        threshold: for simulated events, the change of log brightness that makes one.
        crop: [height, width] of a window, which lies at random with `augment` and otherwise in the middle.
        augment: for training: flips (half the time sideways, a tenth upside down) and colour jitter.
        color_jitter: the strength of that jitter.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from PIL import Image
        >>> from accel_train.recipes.flow import FlyingChairs2
        >>> from accel_train.recipes.io.flow import write_flo
        >>> Path("chairs/train").mkdir(parents=True)
        >>> for frame in ("img_0", "img_1"):
        ...     Image.new("RGB", (24, 16)).save(f"chairs/train/0001-{frame}.png")
        >>> write_flo(Path("chairs/train/0001-flow_01.flo"), np.full((2, 16, 24), 1.5))
        >>> FlyingChairs2("chairs", events="none")[0]["flow_gt"][:, 0, 0]
        tensor([1.5000, 1.5000])
    """

    def __init__(
        self,
        root: Path,
        split: str = "train",
        events: Literal["auto", "files", "simulate", "none"] = "auto",
        threshold: float = 0.2,
        crop: tuple[int, int] | None = None,
        augment: bool = False,
        color_jitter: float = 0.3,
    ) -> None:
        if not threshold >= 0.01:
            raise InputError(f"threshold starts at 0.01: got {threshold}")
        folder, event_folder = Path(root) / split, Path(root) / f"events_{split}"
        found = _files_by_sample([folder, event_folder] if event_folder.is_dir() else [folder])
        with_frames = {name: files for name, files in found.items() if files.keys() != {"event"}}
        super().__init__(with_frames, crop, augment, color_jitter)
        if not self.items:
            raise InputError(f"{folder} has no samples. Name their files <id>-img_0.png, -img_1.png and -flow_01.flo.")
        present = {kind for files in found.values() for kind in files}
        events = "files" if events == "auto" else events
        if events == "files" and "event" not in present:
            raise InputError(
                f"there are no events in {event_folder}. Put them there, or set events: `none` for RAFT, or `simulate` "
                "to make them from the true flow, which flatters the scores."
            )
        self.directions = ["flow_01", "flow_10"] if "flow_10" in present else ["flow_01"]
        needed = dict.fromkeys(["img_0", "img_1", *self.directions], folder)
        if events == "files":
            needed["event"] = event_folder
        for name, files in self.items:
            for kind, place in needed.items():
                if kind not in files:
                    raise InputError(
                        f"{place / name}-{kind}.* is missing. Add it, or remove that sample's other files."
                    )
        self.events, self.threshold = events, threshold
