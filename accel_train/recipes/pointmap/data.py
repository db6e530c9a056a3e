"""Pairs of views from recorded sequences."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from accel_train.errors import InputError, suggest
from accel_train.recipes.colors import jitter_colors
from accel_train.recipes.io.arrays import read_npz
from accel_train.recipes.io.images import read_depth, read_image
from accel_train.recipes.pointmap import frames, views
from accel_train.recipes.pointmap.frames import Frame, Shot
from accel_train.recipes.pointmap.views import View


class _Pairs(Dataset[tuple[View, View]]):
    """One sample for each frame: that frame, and a random other one at most `max_gap` frames away in its sequence."""

    layout: str

    def __init__(
        self,
        root: Path,
        sequences: Mapping[Path, Sequence[Frame]],
        size: tuple[int, int],
        max_gap: int,
        zoom: float,
        color_jitter: float,
        sizes: Sequence[tuple[int, int]],
    ) -> None:
        for each in (size, *sizes):
            views.check_size(each)
        self.sizes = list(sizes)
        if self.sizes:  # without the hook, a run is read and stored as it always was
            self.set_step = self._draw_size
        if max_gap < 1 or zoom < 1 or color_jitter < 0:
            raise InputError(
                f"max_gap and zoom start at 1 and color_jitter at 0: got {max_gap}, {zoom}, {color_jitter}"
            )
        self.root, self.size, self.max_gap, self.zoom, self.color_jitter = root, size, max_gap, zoom, color_jitter
        self.sequences = [(folder, items) for folder, items in sequences.items() if len(items) > 1]
        self.starts = np.cumsum([0] + [len(items) for _, items in self.sequences])
        if not self.sequences:
            raise InputError(f"{root} has no sequence of two or more frames. {self.layout}")

    def _draw_size(self, step: int) -> None:
        """The loader seeds this call by the step, so all processes, and all sources of a Mix, draw the same."""
        self.size = random.choice(self.sizes)

    def read(self, folder: Path, pair: Sequence[Frame]) -> Iterator[Shot]:
        raise NotImplementedError

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _locate(self, index: int) -> tuple[Path, Sequence[Frame], int]:
        index = range(len(self))[index]
        sequence = int(np.searchsorted(self.starts, index, "right")) - 1
        return *self.sequences[sequence], index - int(self.starts[sequence])

    def sample_name(self, index: int) -> str:
        folder, items, first = self._locate(index)
        return (folder / items[first].image).as_posix().removeprefix(f"{self.root.as_posix()}/")

    def __getitem__(self, index: int) -> tuple[View, View]:
        folder, items, first = self._locate(index)
        second = random.randrange(max(0, first - self.max_gap), min(len(items) - 1, first + self.max_gap))
        if second >= first:  # skip the frame itself
            second += 1
        pair = items[first], items[second]
        shot1, shot2 = self.read(folder, pair)
        return self._view(folder, pair[0], shot1), self._view(folder, pair[1], shot2)

    def _view(self, folder: Path, frame: Frame, shot: Shot) -> View:
        image, depth, pose, intrinsics, depth_intrinsics = shot
        if not (0 < intrinsics[0, 2] < image.width and 0 < intrinsics[1, 2] < image.height):
            raise InputError(f"the principal point lies outside {folder / frame.image}. Give that image's intrinsics.")
        if depth_intrinsics is None:
            if abs(depth.shape[1] * image.height / (depth.shape[0] * image.width) - 1) > 0.05:
                raise InputError(
                    f"{folder / frame.depth} is {depth.shape[1]}×{depth.shape[0]}, but its image is "
                    f"{image.width}×{image.height}. Align them, or give the depth's intrinsics in intrinsic_depth.txt."
                )
            depth_intrinsics = views.pixel_mapping((0, 0, *image.size), *depth.shape[::-1]) @ intrinsics
        pixels, intrinsics = views.crop(image, intrinsics, self.size, self.zoom)
        if self.color_jitter:
            pixels = jitter_colors(pixels, self.color_jitter)
        depth = views.resample_depth(depth, depth_intrinsics, intrinsics, pixels.shape)
        names = {"dataset": type(self).__name__, "label": folder.name, "instance": frame.image}
        return views.make_view(pixels, depth, intrinsics, pose, self.size) | names


class PosedFrames(_Pairs):
    """Folders of images with 16-bit depth and camera-to-world poses, as 7-Scenes and ScanNet keep them.

    Args:
        root: one sequence, or a folder with sequences at any depth.
        split: a text file that lists the subfolders to use, one per line. Default: all.
        size: [height, width] of the views. Frames of the other orientation are stored transposed.
        intrinsics: [fx, fy, cx, cy] of all images. Default: each sequence's intrinsics file.
        depth_scale: stored depth values per unit of the poses. 0 and 65535 mean unknown.
        max_gap: the two frames of a pair are at most this many frames apart.
        zoom: for training, the greatest random magnification.
        color_jitter: for training, the strength of random colour changes.
        sizes: for training, several [height, width] in place of `size`. Each step draws one for its whole batch.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from PIL import Image
        >>> from accel_train.recipes.pointmap import PosedFrames
        >>> Path("scan").mkdir()
        >>> for frame in ("scan/0", "scan/1"):
        ...     Image.new("RGB", (32, 24)).save(f"{frame}.color.png")
        ...     Image.new("I;16", (32, 24), 2000).save(f"{frame}.depth.png")
        ...     np.savetxt(f"{frame}.pose.txt", np.eye(4))
        >>> first, second = PosedFrames("scan", size=(16, 16), intrinsics=(30, 30, 16, 12))[0]
        >>> first["depthmap"].unique()
        tensor([2.])
    """

    layout = (
        "A frame is NAME.color.png, NAME.depth.png and NAME.pose.txt, or files of one name in color/, depth/ and pose/."
    )

    def __init__(
        self,
        root: Path,
        split: Path | None = None,
        size: tuple[int, int] = (224, 224),
        intrinsics: tuple[float, float, float, float] | None = None,
        depth_scale: float = 1000.0,
        max_gap: int = 30,
        zoom: float = 1.0,
        color_jitter: float = 0.0,
        sizes: Sequence[tuple[int, int]] = (),
    ) -> None:
        if not depth_scale > 0:
            raise InputError(f"depth_scale must be positive, not {depth_scale}")
        root = Path(root).absolute()
        sequences = frames.find_sequences(root, split and Path(split))
        super().__init__(root, sequences, size, max_gap, zoom, color_jitter, sizes)
        self.depth_scale = depth_scale
        self.cameras: dict[Path, tuple[np.ndarray, np.ndarray | None]] = {}  # of the images, and of the depth
        given = frames.as_intrinsics(np.array(intrinsics, float), "intrinsics") if intrinsics else None
        for folder, _ in self.sequences:
            camera = frames.find_intrinsics(folder, root, frames.INTRINSICS) if given is None else given
            if camera is None:
                raise InputError(
                    f"{folder} has no intrinsics. Put the 3×3 matrix in intrinsics.txt there, or set the dataset's "
                    "intrinsics to [fx, fy, cx, cy]. Those of 7-Scenes are [585, 585, 320, 240]."
                )
            self.cameras[folder] = camera, frames.find_intrinsics(folder, root, frames.DEPTH_INTRINSICS)

    def read(self, folder: Path, pair: Sequence[Frame]) -> Iterator[Shot]:
        for frame in pair:
            depth = read_depth(folder / frame.depth)
            depth[depth == 65535] = 0
            pose = frames.read_pose(folder / frame.pose)
            yield Shot(read_image(folder / frame.image), depth / self.depth_scale, pose, *self.cameras[folder])


class Co3D(_Pairs):
    """Co3D, as DUSt3R's preprocessing leaves it.

    Args:
        root: the folder of the categories.
        split: the sequences are those in selected_seqs_<split>.json.
        size: [height, width] of the views. Frames of the other orientation are stored transposed.
        mask_background: the probability that a pair's depth is kept on the object alone.
        max_gap: the two frames of a pair are at most this many frames apart.
        zoom: for training, the greatest random magnification.
        color_jitter: for training, the strength of random colour changes.
        sizes: for training, several [height, width] in place of `size`. Each step draws one for its whole batch.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from PIL import Image
        >>> from accel_train.recipes.pointmap import Co3D
        >>> for folder in ("images", "depths"):
        ...     Path("co3d/cup/1", folder).mkdir(parents=True)
        >>> _ = Path("co3d/selected_seqs_train.json").write_text('{"cup": {"1": [1, 2]}}')
        >>> camera = {"camera_pose": np.eye(4), "camera_intrinsics": [[30, 0, 16], [0, 30, 12], [0, 0, 1]]}
        >>> for frame in ("frame000001", "frame000002"):
        ...     Image.new("RGB", (32, 24)).save(f"co3d/cup/1/images/{frame}.jpg")
        ...     Image.new("I;16", (32, 24), 65535).save(f"co3d/cup/1/depths/{frame}.jpg.geometric.png")
        ...     np.savez(f"co3d/cup/1/images/{frame}.npz", **camera, maximum_depth=3.0)
        >>> first, second = Co3D("co3d", size=(16, 16), mask_background=0)[0]
        >>> first["depthmap"].unique()
        tensor([3.])
    """

    layout = "Its selected_seqs file must map each category to sequences, and each of those to frame numbers."

    def __init__(
        self,
        root: Path,
        split: str = "train",
        size: tuple[int, int] = (224, 224),
        mask_background: float = 1.0,
        max_gap: int = 30,
        zoom: float = 1.0,
        color_jitter: float = 0.0,
        sizes: Sequence[tuple[int, int]] = (),
    ) -> None:
        root = Path(root)
        path = root / f"selected_seqs_{split}.json"
        if not path.is_file():
            raise InputError(f"there is no {path}. {suggest(path.name, (file.name for file in root.glob('*.json')))}")
        try:
            sequences = {
                root / category / name: [_co3d_frame(number) for number in sorted(map(int, numbers))]
                for category, listed in json.loads(path.read_bytes()).items()
                for name, numbers in listed.items()
            }
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"cannot read {path}: {error}. {self.layout}") from error
        super().__init__(root, sequences, size, max_gap, zoom, color_jitter, sizes)
        self.mask_background = mask_background

    def read(self, folder: Path, pair: Sequence[Frame]) -> Iterator[Shot]:
        masked = random.random() < self.mask_background
        for frame in pair:
            pose, intrinsics, farthest = _co3d_camera(folder / frame.pose)
            depth = read_depth(folder / frame.depth) / 65535 * farthest
            if masked:
                mask = read_image(folder / "masks" / f"{Path(frame.image).stem}.png").getchannel(0)
                depth *= np.asarray(mask.resize(depth.shape[::-1])) / 255 > 0.1
            yield Shot(read_image(folder / frame.image), depth, pose, intrinsics)


def _co3d_camera(path: Path) -> tuple[np.ndarray, np.ndarray, float]:
    try:
        camera = read_npz(path, "camera_pose", "camera_intrinsics", "maximum_depth")
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. Replace it, or unlist the frame.") from error
    pose, intrinsics, farthest = camera["camera_pose"], camera["camera_intrinsics"], camera["maximum_depth"]
    if pose.shape != (4, 4) or not np.isfinite(pose).all():
        raise InputError(f"the camera_pose in {path} is not a finite 4×4 matrix. Correct it, or unlist the frame.")
    return pose, frames.as_intrinsics(intrinsics.ravel(), path), np.nan_to_num(farthest).item()


def _co3d_frame(number: int) -> Frame:
    name = f"frame{number:06}"
    return Frame(f"images/{name}.jpg", f"depths/{name}.jpg.geometric.png", f"images/{name}.npz")
