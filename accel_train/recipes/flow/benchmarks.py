"""The folders of Sintel and KITTI, which have two frames and their flow, for RAFT."""

import re
from pathlib import Path
from typing import Literal

from torch.utils.data import default_collate

from accel_train.errors import InputError, suggest
from accel_train.recipes.flow.data import FilePairs
from accel_train.recipes.flow.samples import Sample
from accel_train.recipes.io.folders import files_under
from accel_train.recipes.io.splits import read_split

Files = dict[str, dict[str, Path]]


def _training_folder(root: Path, *inside: str) -> Path:
    """`root` is the unpacked archive, or its `training` folder."""
    for folder in (Path(root, "training"), Path(root)):
        if any((folder / name).is_dir() for name in inside):
            return folder
    raise InputError(f"{root} has no training/{inside[0]}. Give the unpacked archive: only training has true flow.")


def _chosen(files: Files, split: Path | None, folder: Path) -> Files:
    """The samples whose names, up to a slash, the text file `split` lists. All their files must be there."""
    if split is not None:
        known, listed = {name.partition("/")[0] for name in files}, read_split(Path(split))
        for entry in listed:
            if entry.name not in known:
                raise InputError(
                    f"{split}, line {entry.line}: {folder} has no {entry.name!r}. {suggest(entry.name, sorted(known))}"
                )
        wanted = {entry.name for entry in listed}
        files = {name: paths for name, paths in files.items() if name.partition("/")[0] in wanted}
    if not files:
        raise InputError(f"{split or folder} gives no samples. Check it against the dataset's archive.")
    for path in (path for paths in files.values() for path in paths.values()):
        if not path.is_file():
            raise InputError(f"{path} is missing. Unpack it again, or leave it out with a split.")
    return files


def _matching(folder: Path, pattern: str) -> list[re.Match[str]]:
    names = (path.relative_to(folder).as_posix() for path in files_under(folder))
    return [match for name in names if (match := re.fullmatch(pattern, name))]


class Sintel(FilePairs):
    """MPI Sintel (Butler et al., 2012): `training/<render>/<scene>/frame_0001.png`, and likewise `flow` and `.flo`.

    Args:
        root: the folder that holds `training`.
        render: which of the two renderings to read.
        split: a text file that lists the scenes to use, one per line. Default: all.
        crop, augment, color_jitter: as for `FlyingChairs2`.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from PIL import Image
        >>> from accel_train.recipes.flow import Sintel
        >>> from accel_train.recipes.io.flow import write_flo
        >>> for kind in ("clean", "flow"):
        ...     Path("sintel/training", kind, "alley_1").mkdir(parents=True)
        >>> for frame in (1, 2):
        ...     Image.new("RGB", (24, 16)).save(f"sintel/training/clean/alley_1/frame_000{frame}.png")
        >>> write_flo(Path("sintel/training/flow/alley_1/frame_0001.flo"), np.ones((2, 16, 24)))
        >>> Sintel("sintel").sample_name(0)
        'alley_1/frame_0001'
    """

    def __init__(
        self,
        root: Path,
        render: Literal["clean", "final"] = "clean",
        split: Path | None = None,
        crop: tuple[int, int] | None = None,
        augment: bool = False,
        color_jitter: float = 0.3,
    ) -> None:
        folder = _training_folder(root, "flow")
        frames, flows = (
            [(match[1], int(match[2])) for match in _matching(folder / kind, rf"(.+)/frame_(\d{{4}})\.{suffix}")]
            for kind, suffix in ((render, "png"), ("flow", "flo"))
        )
        last = dict(frames)  # each scene's final frame, which has no flow
        files = {
            f"{scene}/frame_{number:04}": {
                "img_0": folder / render / scene / f"frame_{number:04}.png",
                "img_1": folder / render / scene / f"frame_{number + 1:04}.png",
                "flow_01": folder / "flow" / scene / f"frame_{number:04}.flo",
            }
            for scene, number in sorted({*frames} - {*last.items()} | {*flows})
        }
        super().__init__(_chosen(files, split, folder), crop, augment, color_jitter)


class KITTI(FilePairs):
    """KITTI 2015 (Menze and Geiger) or 2012: `training/image_2/<id>_10.png` and `_11.png`, and `flow_occ/<id>_10.png`.

    Args:
        root: the folder that holds `training`. The frames of 2012 are read from `colored_0`.
        occluded: whether the truth includes pixels that the second frame does not show. If not, it is `flow_noc`.
        split: a text file that lists the ids to use, such as 000007, one per line. Default: all.
        crop, augment, color_jitter: as for `FlyingChairs2`.

    Example:
        >>> from pathlib import Path
        >>> from accel_train.recipes.flow import KITTI
        >>> for name in ("image_2/000000_10.png", "image_2/000000_11.png", "flow_occ/000000_10.png"):
        ...     Path("kitti/training", name).parent.mkdir(parents=True, exist_ok=True)
        ...     Path("kitti/training", name).touch()
        >>> KITTI("kitti").sample_name(0)
        '000000'
    """

    def __init__(
        self,
        root: Path,
        occluded: bool = True,
        split: Path | None = None,
        crop: tuple[int, int] | None = None,
        augment: bool = False,
        color_jitter: float = 0.3,
    ) -> None:
        folder = _training_folder(root, "flow_occ", "flow_noc")
        frames = folder / ("colored_0" if (folder / "colored_0").is_dir() else "image_2")
        flows = folder / ("flow_occ" if occluded else "flow_noc")
        names = {match[1] for place in (frames, flows) for match in _matching(place, r"(\d+)_1[01]\.png")}
        files = {
            name: {
                "img_0": frames / f"{name}_10.png",
                "img_1": frames / f"{name}_11.png",
                "flow_01": flows / f"{name}_10.png",
            }
            for name in sorted(names)
        }
        super().__init__(_chosen(files, split, folder), crop, augment, color_jitter)

    @staticmethod
    def collate(samples: list[Sample]) -> Sample:
        if len({sample["image1"].shape for sample in samples}) > 1:
            raise InputError("KITTI's frames differ in size. Set eval_batch_size to 1, or for training set its crop.")
        return default_collate(samples)
