"""From a stored or generated shape to a sample: queries, surface points, a scan, views and augmentation."""

import hashlib
import zlib
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from accel_train.errors import InputError
from accel_train.recipes.io.arrays import read_npy
from accel_train.recipes.triplane.categories import category_code
from accel_train.recipes.triplane.geometry import choose, partial_scan, pick
from accel_train.recipes.triplane.label import MAX_POINTS
from accel_train.recipes.triplane.leaks import refuse_leaks
from accel_train.recipes.triplane.vae import TriplaneVAE, fingerprint, load_vae
from accel_train.runtime.cache import cache_folder
from accel_train.runtime.files import writing

_SCANNED_POINTS = 32_768  # a simulated scan is cut from at most this many surface points


class Shape(NamedTuple):
    """All the points of a shape, as float32 [N, 3] in the frame where it spans [-1, 1], with boolean labels."""

    points: np.ndarray
    labels: np.ndarray
    near_points: np.ndarray
    near_labels: np.ndarray
    surface: np.ndarray
    category: str
    normals: np.ndarray = np.empty((0, 3), np.float32)  # at the surface points, where they are known
    folder: str = ""  # only if LASA's table has merged it into the category, since a Task may name either


def shape_seed(labels: np.ndarray) -> int:
    """A seed that is the same under any name, at any position and in any layout, since labels are never rounded."""
    return zlib.crc32(np.packbits(labels > 0.5).tobytes())


def category_id(name: str) -> int:
    """A number that depends on no list's order. LASA's real `arkit_chair` is a `chair`."""
    return zlib.crc32(name.removeprefix("arkit_").encode(errors="replace"))


@dataclass(eq=False)
class ShapeSamples(Dataset[dict[str, Tensor]]):
    """The options and the samples of `Shapes` and `GeneratedShapes`.

    Args:
        training: draw afresh on every read. Otherwise a sample is a function of its shape alone.
        queries: volume queries. Default: 2,048 in training; else all that a shape has, up to 100,000.
        near_queries: queries near the surface.
        surface_points: for the encoder.
        truth_points: the most surface points for Chamfer distance and previews. Training samples have none.
        partial_points: in a partial scan; 0 for no scan.
        wrong_scans: give each shape the scan of the next, to measure how much a model gets from its scan.
        stretch: in training, scale each axis by up to this fraction either way.
        turn: in training, swap and mirror the axes.
        latents_from: a VAE's run. Samples then carry their latents, which are encoded once and cached.
        latent_copies: with cached latents, how many augmented copies each shape has.
        category_names: give each sample its `category` as a string, by which scores can be grouped.
    """

    _: KW_ONLY
    training: bool = False
    queries: int | None = None
    near_queries: int = 2048
    surface_points: int = 20_000
    truth_points: int = 100_000
    partial_points: int = 0
    wrong_scans: bool = False
    stretch: float = 0.0
    turn: bool = False
    latents_from: Path | None = None
    latent_copies: int = 8
    category_names: bool = False
    query_count: int = field(init=False, repr=False)
    _vae: TriplaneVAE | None = field(init=False, repr=False, default=None)
    _vae_fingerprint: str = field(init=False, repr=False, default="")

    _check_sets = staticmethod(refuse_leaks)  # which the Trainer calls

    def __post_init__(self) -> None:
        usual_queries = 2048 if self.training else 100_000
        self.query_count = usual_queries if self.queries is None else self.queries
        for name in ("queries", "near_queries", "surface_points", "truth_points", "partial_points", "latent_copies"):
            least = int(name != "partial_points")
            if (value := getattr(self, name)) is not None and not least <= value <= MAX_POINTS:
                raise InputError(f"{name} must be between {least} and {MAX_POINTS:,}, not {value}")
        if not 0 <= self.stretch < 1:
            raise InputError(f"stretch must be at least 0 and below 1, not {self.stretch}")
        if (self.stretch or self.turn) and not self.training:
            raise InputError("stretch and turn are for training. Set `training: true`, or leave them out.")
        if self.latents_from is not None:
            self._vae = load_vae(Path(self.latents_from))
            self._vae_fingerprint = fingerprint(self._vae)

    def __len__(self) -> int:
        raise NotImplementedError

    def _shape(self, index: int) -> Shape:
        raise NotImplementedError

    def _shape_key(self, index: int) -> Hashable:
        """Equal for the same shape in any dataset."""
        raise NotImplementedError

    def _stored_scan(self, index: int, rng: np.random.Generator) -> np.ndarray | None:
        return None

    def _views(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {}

    def __getitem__(self, index: int) -> dict[str, Any]:
        shape = self._shape(index)
        rng = self._generator(shape)
        count = self.query_count if self.training else min(self.query_count, len(shape.points))
        volume = choose(len(shape.points), count, rng)
        near = choose(len(shape.near_points), self.near_queries, rng)
        # A cached latent stands for one choice of surface points and one augmentation, so these have few seeds.
        fixed = rng
        if self._vae is not None and self.training:
            copies = self.latent_copies if self.stretch or self.turn else 1
            fixed = np.random.default_rng([shape_seed(shape.labels), int(rng.integers(copies))])
        clouds = {
            "points": shape.points[volume],
            "near_points": shape.near_points[near],
            "surface": pick(shape.surface, self.surface_points, fixed),
        }
        if not self.training:
            truth = choose(len(shape.surface), min(self.truth_points, len(shape.surface)), rng)
            clouds["truth"] = shape.surface[truth]
            clouds["truth_normals"] = shape.normals[truth] if len(shape.normals) else shape.normals
        if self.partial_points and self.wrong_scans:
            other = (index + 1) % len(self)
            clouds["par_points"] = self._scan(other, self._shape(other))
        elif self.partial_points:
            clouds["par_points"] = self._scan(index, shape)
        sample: dict[str, np.ndarray] = clouds | self._views(index, rng)

        if self.stretch or self.turn:
            matrix = self._augmentation(clouds["surface"], fixed)
            sample |= {key: cloud @ matrix.T for key, cloud in clouds.items()}
            if "proj_mat" in sample:
                sample["proj_mat"][..., :3] = sample["proj_mat"][..., :3] @ np.linalg.inv(matrix)
        if self._vae is not None:
            sample["triplane_mean"], sample["triplane_logvar"] = self._latent(self._vae, sample["surface"])
            sample["vae_id"] = np.array(int(self._vae_fingerprint, 16), np.int64)
        sample |= {"labels": shape.labels[volume], "near_labels": shape.near_labels[near]}
        sample["category_id"] = np.array(category_id(shape.category), np.int64)
        sample["folder_id"] = np.array(category_id(shape.folder), np.int64)
        sample["category_code"] = category_code(shape.category)
        names = {"category": shape.category} if self.category_names else {}
        return {key: torch.as_tensor(value) for key, value in sample.items()} | names

    def _generator(self, shape: Shape, purpose: int = 0) -> np.random.Generator:
        seed = int(torch.randint(2**62, ())) if self.training else shape_seed(shape.labels)
        return np.random.default_rng([seed, purpose])

    def _scan(self, index: int, shape: Shape) -> np.ndarray:
        rng = self._generator(shape, purpose=1)
        if (scan := self._stored_scan(index, rng)) is not None:
            return pick(scan, self.partial_points, rng)
        direction = rng.normal(size=3)
        # Shuffled before the cut: a point that rounding hides in one layout then changes no other.
        shuffled = pick(shape.surface, min(len(shape.surface), _SCANNED_POINTS), rng)
        return np.resize(partial_scan(shuffled, direction), (self.partial_points, 3))

    def _augmentation(self, surface: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A matrix [3, 3] after which the shape reaches as far as before."""
        reach = np.abs(np.ascontiguousarray(surface.T)).max(1)
        factors = rng.uniform(1 - self.stretch, 1 + self.stretch, 3)
        matrix = np.diag(factors * reach.max() / (factors * reach).max())
        return (rng.permutation(matrix) * rng.choice([-1, 1], 3) if self.turn else matrix).astype(np.float32)

    def _latent(self, vae: TriplaneVAE, surface: np.ndarray) -> np.ndarray:
        """Mean and log-variance. The file is named after the weights and the points, so it is never stale."""
        name = hashlib.sha256(surface.tobytes()).hexdigest()[:32]
        path = cache_folder("latents") / self._vae_fingerprint / name[:2] / f"{name}.npy"
        if not path.exists():
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                posterior = vae.encode(torch.from_numpy(surface[None]), vae.diffusion_resolution)
            with writing(path) as file:
                np.save(file, torch.cat(posterior).half().numpy())
        return read_npy(path).astype(np.float32)

    @staticmethod
    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Stacked tensors. Where shapes differ in their number of points, a list: padding would change the scores."""
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        return {key: default_collate(c) if len(set(map(np.shape, c))) == 1 else c for key, c in columns.items()}
