"""MVSEC (Zhu et al., 2018), cut into samples and given its truth as DCEIFlow's evaluation does."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from accel_train.errors import InputError, suggest
from accel_train.recipes.flow import samples
from accel_train.recipes.flow.events import voxelize
from accel_train.recipes.io.events import events_in_rows, hdf5_arrays
from accel_train.recipes.io.flow import where_known
from accel_train.recipes.io.folders import files_under

_FRAMES = {
    "indoor_flying1": (314, 2199),
    "indoor_flying2": (314, 2199),
    "indoor_flying3": (314, 2199),
    "outdoor_day1": (245, 3000),
    "outdoor_day2": (4375, 7002),
}
_CROP = (256, 256)
_OUTDOOR_ROWS = 190  # of the crop; below them is the car's bonnet
_CAMERA = "davis/left"


class _Leg(NamedTuple):
    """A part of a pixel's way: this share of one stored map."""

    number: int
    share: float


def _legs(times: np.ndarray, start: float, end: float) -> list[_Leg]:
    """Map j leads from times[j] to times[j + 1]."""
    first, last = (int(index) - 1 for index in np.searchsorted(times, [start, end], "right"))
    first_span, last_span = times[first + 1] - times[first], times[last + 1] - times[last]
    if first == last or (times[first] < start and end == times[first + 1]):
        return [_Leg(first, (end - start) / first_span)]
    between = [_Leg(index, 1.0) for index in range(first + 1, last)]
    return [_Leg(first, (times[first + 1] - start) / first_span), *between, _Leg(last, (end - times[last]) / last_span)]


def _followed(maps: Any, legs: list[_Leg]) -> np.ndarray:
    """Each pixel's whole shift [2, H, W]. A component that ever reads 0, as it does outside the image, stays 0."""
    if len(legs) == 1:
        return maps[legs[0].number] * legs[0].share
    height, width = maps.shape[2:]
    origin = np.indices((height, width), np.float32)[::-1]
    position, lost = origin.copy(), np.zeros(origin.shape, bool)
    for leg in legs:
        x, y = np.rint(position)
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        rows, columns = (np.where(inside, axis, 0).astype(np.int64) for axis in (y, x))
        shift = np.where(inside, maps[leg.number][:, rows, columns], 0)
        position += shift * leg.share
        lost |= shift == 0
    return np.where(lost, 0, position - origin)


class MVSEC(Dataset[samples.Sample]):
    """One sequence's central 256×256 pixels. Its samples ask for scores that are averaged frame by frame.

    Args:
        root: a folder that holds `<sequence>_data.hdf5` and `<sequence>_gt.hdf5`, at any depth.
        sequence: such as `indoor_flying1` or `outdoor_day1`.
        dt: how many frames a sample spans.
        overlap: start a sample at every frame, and not at every `dt`-th.
        frames: [first, last] of the range that samples are cut from. Default: DCEIFlow's, for its five sequences.

    Example:
        >>> import h5py, numpy as np
        >>> from accel_train.recipes.flow import MVSEC
        >>> with h5py.File("walk_data.hdf5", "w") as data, h5py.File("walk_gt.hdf5", "w") as truth:
        ...     camera = data.create_group("davis/left")
        ...     camera.update(events=np.ones((4, 4)), image_raw=np.zeros((4, 260, 346), np.uint8))
        ...     camera.update(image_raw_ts=np.arange(4.0), image_raw_event_inds=np.arange(4))
        ...     truth.create_group("davis/left").update(flow_dist=np.ones((2, 2, 260, 346)), flow_dist_ts=[0, 4.0])
        >>> MVSEC(".", "walk", frames=(0, 3))[0]["flow_gt"][:, 0, 0]
        tensor([0.2500, 0.2500])
    """

    def __init__(
        self, root: Path, sequence: str, dt: int = 1, overlap: bool = False, frames: tuple[int, int] | None = None
    ) -> None:
        self.sequence, self.dt = sequence, dt
        self._data_file, self._truth_file = (_find(Path(root), f"{sequence}_{kind}.hdf5") for kind in ("data", "gt"))
        if frames is None and sequence not in _FRAMES:
            raise InputError(f"DCEIFlow has no range of frames for {sequence}. Set frames to [first, last].")
        first, last = frames or _FRAMES[sequence]
        if dt < 1 or first < 0:
            raise InputError(f"dt starts at 1 and frames at 0: got {dt} and {[first, last]}")
        self._starts = range(first, last - dt) if overlap else range(first, last - 2 * dt, dt)
        if not self._starts:
            raise InputError(f"frames {first} to {last} are too few for a dt of {dt}. Widen frames.")

        names = "image_raw", "image_raw_ts", "image_raw_event_inds", "events"
        with hdf5_arrays(self._data_file, _CAMERA, *names, verify=True) as (images, times, event_rows, events):
            self._times, self._event_rows = times[()].ravel(), event_rows[()].ravel().astype(np.int64)
            count, size, event_count = min(map(len, (images, times, event_rows))), images.shape[1:], len(events)
        with hdf5_arrays(self._truth_file, _CAMERA, "flow_dist", "flow_dist_ts", verify=True) as (maps, times):
            self._map_times = times[()].ravel()
            if len(size) != 2 or min(size) < max(_CROP) or maps.shape[1:] != (2, *size) or len(maps) < len(times) - 1:
                raise ValueError(f"{len(times)} times and maps of {maps.shape} do not fit grey frames of {size}")
            if len(times) < 2 or not (np.diff(self._map_times) > 0).all():
                raise ValueError("its flow_dist_ts do not rise")
        self._check_range(first, self._starts[-1] + dt, count, event_count)

    def _check_range(self, first: int, last: int, count: int, event_count: int) -> None:
        if last >= count:
            raise InputError(f"{self._data_file} has {count} frames, and frame {last} is needed. Narrow frames.")
        times, rows = self._times[first : last + 1], self._event_rows[first : last + 1]
        if not ((np.diff(times) > 0).all() and (np.diff(rows, prepend=0, append=event_count) >= 0).all()):
            raise InputError(
                f"from frame {first} to {last} of {self._data_file}, the times or the rows of events are out of order "
                "or out of range. Narrow frames, or download the file again."
            )
        if times[0] < self._map_times[0] or times[-1] >= self._map_times[-1]:
            begin, end = np.searchsorted(self._times, self._map_times[[0, -1]])
            raise InputError(
                f"{self._truth_file} has flow for frames {begin} to {end - 1}, and {first} to {last} are needed. "
                "Narrow frames."
            )

    def __len__(self) -> int:
        return len(self._starts)

    def sample_name(self, index: int) -> str:
        return f"{self.sequence}/{self._starts[index]}"

    def __getitem__(self, index: int) -> samples.Sample:
        pair = [self._starts[index], self._starts[index] + self.dt]
        with hdf5_arrays(self._data_file, _CAMERA, "image_raw", "events") as (frames, rows):
            images = np.stack([frames[number] for number in pair])[..., None].repeat(3, -1)
            events = events_in_rows(rows[slice(*self._event_rows[pair])], *images.shape[1:3])
        with hdf5_arrays(self._truth_file, _CAMERA, "flow_dist") as (maps,):
            flow, valid = where_known(_followed(maps, _legs(self._map_times, *self._times[pair])))
        sample = samples.make_sample(images, [(flow, valid & flow.any(0))], voxelize(events, *images.shape[1:3]))
        sample = samples.crop(sample, _CROP, at_random=False)
        if self.sequence.startswith("outdoor"):
            sample["flow_valid"][:, _OUTDOOR_ROWS:] = 0
        return sample | {samples.BY_FRAME: torch.tensor(True)}


def _find(root: Path, name: str) -> Path:
    files = [path for path in files_under(root) if path.suffix == ".hdf5"]
    found = [path for path in files if path.name == name]
    if not found:
        raise InputError(f"there is no {name} under {root}. {suggest(name, (path.name for path in files))}")
    if len(found) > 1:
        raise InputError(f"both {found[0]} and {found[1]} fit. Set root to the folder of one.")
    return found[0]
