"""Shape completion by diffusion over a frozen VAE's triplanes: LASA's DisCo (Liu et al., 2024)."""

import copy
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

import accel_train as at
from accel_train.data.seeds import derive_seed
from accel_train.errors import InputError, abridged, suggest
from accel_train.mesh import Mesh
from accel_train.occupancy.extraction import check_resolution
from accel_train.occupancy.iou import Thresholds
from accel_train.recipes.triplane import edm
from accel_train.recipes.triplane.denoiser import Condition, Denoiser
from accel_train.recipes.triplane.disco_denoiser import DisCoDenoiser
from accel_train.recipes.triplane.inference import plan_outputs, read_scan, write_outputs
from accel_train.recipes.triplane.networks import PointEncoder, VoxelEncoder
from accel_train.recipes.triplane.render import SCAN
from accel_train.recipes.triplane.samples import category_id, shape_seed
from accel_train.recipes.triplane.surfaces import surface_rows
from accel_train.recipes.triplane.vae import (
    PREVIEW_SHAPES,
    Batch,
    Network,
    TriplaneVAE,
    check_settings,
    completion_preview,
    draw,
    fingerprint,
    is_disco,
    load_vae,
    mean_scores,
    require_scans,
)

AnyDenoiser = Denoiser | DisCoDenoiser
MAX_SAMPLES = 64
_checked: weakref.WeakSet[at.Task] = weakref.WeakSet()  # not on the Task, whose state a resume brings to other data
_LOSS_LEVELS = 4  # val/loss averages over this many quantiles of the noise level


class _LoadedKeys(Protocol):
    """What `load_state_dict` tells its hooks."""

    missing_keys: list[str]


class TriplaneDiffusion(at.Task):
    """Samples the triplane of a whole shape, given a partial scan and, optionally, posed images and a category.

    The defaults are the published size, without images.

    Args:
        vae: the run of a TriplaneVAE. It is copied in and frozen; checkpoints hold its sizes in place of the path.
        widths: of the U-Net's levels.
        scan_encoder: "points" is the published PointNet; "voxels" is far cheaper.
        partial_points: the most points of a scan that are looked at.
        categories: the names of the categories to condition on.
        image_width: values in each image token; 0 for no images.
        image_size: the side, in pixels, of the images that projections point into.
        noise_mean: of ln σ in training.
        noise_std: of ln σ in training.
        condition_dropout: how often a training sample loses all its conditions. Guidance needs some.
        image_dropout: how often it loses its images alone.
        ema_momentum: if set, samples come from a moving average of the weights.
        sampling_steps: of Heun's method.
        guidance: 1 for none; more leans further towards the conditions.
        sampling_seed: picks another sample of every shape in evaluation.
        surface_metrics: also evaluate Chamfer distances, F-score and normal consistency.
        mesh_resolution: grid points along each axis for marching cubes. Default: the VAE's.
        threshold: the probability from which a point counts as occupied, in scores and meshes. Default: the VAE's.
        threshold_sweep: more thresholds at which to evaluate the IoU, to find the best.
        network: "disco" is the original's own network, whose checkpoints then load.
        scan_channels: of the planes that a scan is encoded as.
        scan_frequencies: octaves in the Fourier features of a scan's points.
        scan_unet: the width and depth of the U-Net that DisCo's network runs on those planes.

    Example:
        >>> import torch
        >>> from accel_train.recipes.triplane import TriplaneDiffusion
        >>> sizes = {"channels": 4, "resolution": 8, "width": 8, "blocks": 1, "unet_depth": 0}
        >>> untrained = {"init_args": sizes, "fingerprint": "0"}  # to train, give the folder of a VAE's run instead
        >>> task = TriplaneDiffusion(untrained, widths=[8, 16], sampling_steps=2)
        >>> task.sample({"par_points": torch.rand(1, 100, 3)}).shape
        torch.Size([1, 4, 12, 4])
    """

    def __init__(
        self,
        vae: Path | dict[str, Any],
        widths: Sequence[int] = (64, 128, 256, 512, 1024),
        scan_encoder: Literal["points", "voxels"] = "points",
        partial_points: int = 2048,
        categories: Sequence[str] = (),
        image_width: int = 0,
        image_size: int = 224,
        noise_mean: float = -1.2,
        noise_std: float = 1.2,
        condition_dropout: float = 0.0,
        image_dropout: float = 0.0,
        ema_momentum: float | None = None,
        sampling_steps: int = 18,
        guidance: float = 1.0,
        sampling_seed: int = 0,
        surface_metrics: bool = False,
        mesh_resolution: int | None = None,
        threshold: float | None = None,
        threshold_sweep: Sequence[float] = (),
        network: Network = "default",
        scan_channels: int = 32,
        scan_frequencies: int = 8,
        scan_unet: tuple[int, int] = (32, 3),
    ) -> None:
        super().__init__()
        sizes = {"each of widths": min(widths, default=0), "partial_points": partial_points, "image_size": image_size}
        sizes |= {"scan_channels": scan_channels, "scan_frequencies": scan_frequencies}
        chances = {"condition_dropout": condition_dropout, "image_dropout": image_dropout}
        check_settings(sizes | {"noise_std": noise_std}, chances | {"ema_momentum": ema_momentum or 0})
        self.partial_points, self.categories, self.image_width = partial_points, list(categories), image_width
        self.noise_mean, self.noise_std, self.ema_momentum = noise_mean, noise_std, ema_momentum
        self.condition_dropout, self.image_dropout = condition_dropout, image_dropout
        self.sampling_steps, self.guidance, self.sampling_seed = sampling_steps, guidance, sampling_seed
        self.surface_metrics, self.mesh_resolution = surface_metrics, mesh_resolution
        self._check_sampling(sampling_steps, guidance, mesh_resolution)

        self._vae_is_blank = isinstance(vae, dict)  # until a checkpoint fills it
        if isinstance(vae, dict):
            if vae.keys() != {"init_args", "fingerprint"}:
                raise InputError("vae must be the path of a TriplaneVAE's run")
            self.vae = TriplaneVAE(**vae["init_args"]).requires_grad_(False)
            self.register_load_state_dict_post_hook(TriplaneDiffusion._note_loaded)
        else:
            self.vae = load_vae(Path(vae).expanduser())
            self.init_args["vae"] = {"init_args": self.vae.init_args, "fingerprint": fingerprint(self.vae)}
        self._thresholds = Thresholds(
            self.vae._thresholds.threshold if threshold is None else threshold, threshold_sweep
        )

        size = self.vae.diffusion_resolution
        if size % 2 ** (len(widths) - 1):
            raise InputError(f"latents of {size} cells cannot be halved {len(widths) - 1} times. Give fewer widths.")
        self.latent_shape = (self.vae.channels, 3 * size, size)
        conditions = len(categories), image_width, image_size
        self._is_disco = is_disco(network)
        self.denoiser: AnyDenoiser
        if self._is_disco:
            if scan_encoder != "points":
                raise InputError("network disco needs scan_encoder points")
            self.denoiser = DisCoDenoiser(
                self.vae.channels, size, widths, scan_channels, scan_frequencies, scan_unet, *conditions
            )
        else:
            encoder = (
                PointEncoder(scan_channels, size, 2 * widths[0], frequencies=scan_frequencies)
                if scan_encoder == "points"
                else VoxelEncoder(scan_channels, size, 2 * widths[0], self.vae.resolution)
            )
            self.denoiser = Denoiser(self.vae.channels, size, widths, encoder, scan_channels, *conditions)
        self.ema = None if ema_momentum is None else copy.deepcopy(self.denoiser).requires_grad_(False)
        ids = torch.tensor([category_id(name) for name in categories], dtype=torch.int64)
        self.register_buffer("category_ids", ids, persistent=False)

    def _note_loaded(self, keys: _LoadedKeys) -> None:
        if not any(key.startswith("vae.") for key in keys.missing_keys):
            self._vae_is_blank = False

    def _check_sampling(self, steps: int, guidance: float, resolution: int | None) -> None:
        if not 1 <= steps <= 10_000 or not np.isfinite(guidance):
            raise InputError(f"sampling needs 1 to 10,000 steps and a finite guidance, not {steps} and {guidance}")
        if guidance != 1 and not self.condition_dropout:
            raise InputError("guidance needs a model that was trained with condition_dropout above 0. Leave it at 1.")
        if resolution is not None:
            check_resolution("the mesh resolution", resolution)

    def _check_batch(self, batch: Batch) -> None:
        """Whether the data and this Task fit each other. It reads from the device, so training does it only once."""
        if self._vae_is_blank:
            raise InputError("the VAE has sizes but no weights. Set task.vae to the folder of its run.")
        require_scans(batch, self.partial_points)
        if self.image_width and ("image" not in batch or batch["image"].shape[-1] != self.image_width):
            raise InputError(
                f"the samples have no image features of width {self.image_width}. "
                "Set the dataset's views, or the Task's image_width."
            )
        if self.categories and not self._one_hot(batch).any(1).all():
            raise InputError(
                f"the data has a category other than {abridged(self.categories)}. Add it to the Task's categories."
            )
        if "vae_id" in batch and (batch["vae_id"] != int(self.init_args["vae"]["fingerprint"], 16)).any():
            raise InputError("the cached latents are another VAE's. Give the dataset's latents_from the Task's vae.")
        _checked.add(self)

    def adapt_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Refuse to start from a run on another VAE: its denoiser knows other latents."""
        if any(name.startswith("denoise_model.") for name in weights):
            weights = self._from_original(weights)
        own = self.vae.state_dict(prefix="vae.")
        differences = (not torch.equal(own[name].cpu(), weights[name].cpu()) for name in own.keys() & weights)
        if not self._vae_is_blank and any(differences):
            raise InputError("load_weights names a run that was trained on another VAE. Set task.vae to that one.")
        return weights

    def _from_original(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The original's checkpoint holds the denoiser alone: the VAE stays as it is, and an average starts afresh."""
        if not (self._is_disco and self.vae._is_disco):
            raise InputError(
                "these weights are of DisCo's own network. Set task.network to disco, and task.vae to a run that was "
                "converted from the checkpoint of its VAE."
            )
        networks = ["denoiser"] if self.ema is None else ["denoiser", "ema"]
        named = {f"{network}.{name}": tensor for network in networks for name, tensor in weights.items()}
        return named if self._vae_is_blank else named | self.vae.state_dict(prefix="vae.")

    def _one_hot(self, batch: Batch) -> Tensor:
        """bool [B, categories]. Where the Task lists a sample's own folder, that goes before its category."""
        ids = self.get_buffer("category_ids")
        by_category = batch["category_id"][:, None] == ids
        if "folder_id" not in batch:
            return by_category
        by_folder = (batch["folder_id"][:, None] == ids) & (ids != 0)  # 0 stands for no folder of its own
        return torch.where(by_folder.any(1, keepdim=True), by_folder, by_category)

    def _condition(self, network: AnyDenoiser, batch: Batch) -> Condition:
        category = views = None
        if network.category is not None:
            category = network.category(self._one_hot(batch).float())
        if self.image_width and "image" in batch:
            views = network.views(batch["image"], batch["proj_mat"], batch["valid_frames"])
        return Condition(network.scan_encoder(batch["par_points"][:, : self.partial_points]), category, views)

    @torch.no_grad()
    def _posterior(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if "triplane_mean" in batch:
            return batch["triplane_mean"], batch["triplane_logvar"]
        return self.vae.encode(batch["surface"], self.vae.diffusion_resolution)

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        if self not in _checked:
            self._check_batch(batch)
        clean = draw(*self._posterior(batch))
        sigma = (self.noise_mean + self.noise_std * torch.randn(len(clean), device=clean.device)).exp()
        chance, image_chance = torch.rand(2, len(clean), device=clean.device)
        condition = self._condition(self.denoiser, batch)
        condition = condition.only(chance >= self.condition_dropout, image_chance >= self.image_dropout)
        noisy = clean + edm.per_sample(sigma, clean) * torch.randn_like(clean)
        return {"denoised": _denoise(self.denoiser, noisy, sigma, condition), "clean": clean, "sigma": sigma}

    def loss(self, outputs: dict[str, Tensor], batch: Batch) -> Tensor:
        return edm.losses(outputs["denoised"], outputs["clean"], outputs["sigma"]).mean()

    def after_update(self) -> None:
        if self.ema is not None and self.ema_momentum is not None:
            at.ema_update(self.ema, self.denoiser, self.ema_momentum, buffers=self._is_disco)  # it has batch norms

    @torch.no_grad()
    def sample(
        self, batch: Batch, noise: Tensor | None = None, *, steps: int | None = None, guidance: float | None = None
    ) -> Tensor:
        """Triplanes [B, *latent_shape] for `self.vae.decode`, from the batch's `par_points` and other conditions."""
        network, scans = self.ema or self.denoiser, batch["par_points"]
        weight = self.guidance if guidance is None else guidance
        condition = self._condition(network, batch)
        blank = condition.only(scans.new_zeros(len(scans), dtype=torch.bool))

        def guided(noisy: Tensor, sigma: Tensor) -> Tensor:
            denoised = _denoise(network, noisy, sigma, condition)
            return denoised if weight == 1 else _denoise(network, noisy, sigma, blank).lerp(denoised, weight)

        if noise is None:
            noise = torch.randn(len(scans), *self.latent_shape)
        return edm.heun(guided, noise.to(scans.device), steps or self.sampling_steps)

    def _noise(self, shape_seeds: list[int], purpose: object) -> Tensor:
        """Noise that depends on each shape alone, and not on its batch, its position or the device."""
        seeds = (derive_seed(self.sampling_seed, purpose, seed) for seed in shape_seeds)
        noise = [torch.randn(self.latent_shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return torch.stack(noise).to(self.get_buffer("category_ids").device)

    def _held_out_loss(self, batch: Batch, seeds: list[int]) -> Tensor:
        network = self.ema or self.denoiser
        clean, condition = draw(*self._posterior(batch), self._noise(seeds, "latent")), self._condition(network, batch)
        quantiles = torch.special.ndtri((torch.arange(_LOSS_LEVELS) + 0.5) / _LOSS_LEVELS)
        rows = []
        for number, level in enumerate((self.noise_mean + self.noise_std * quantiles).exp().tolist()):
            sigma = clean.new_full((len(clean),), level)
            denoised = _denoise(network, clean + level * self._noise(seeds, number), sigma, condition)
            rows.append(edm.losses(denoised, clean, sigma))
        return torch.stack(rows).mean(0)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        """Scores of one sample of each shape. `iou_vae` is the VAE's own IoU given the whole surface: the ceiling."""
        self._check_batch(batch)
        seeds = _shape_seeds(batch)
        triplanes = self.sample(batch, self._noise(seeds, "sample"))
        rows = self.vae.scores(triplanes, batch, self._thresholds)
        rows["iou_vae"] = self.vae.scores(self.vae.encode(batch["surface"])[0], batch)["iou"]
        rows["loss"] = self._held_out_loss(batch, seeds)
        if self.surface_metrics:
            rows |= surface_rows(map(self._mesh, triplanes), batch)
        return rows

    def summarize(self, rows: Batch) -> dict[str, float]:
        return mean_scores(rows, self._thresholds)

    def _mesh(self, triplane: Tensor, resolution: int | None = None) -> Mesh:
        return self.vae.mesh(triplane, resolution or self.mesh_resolution, self._thresholds.threshold)

    def preview(self, batch: Batch) -> dict[str, Tensor | Mesh]:
        batch = {key: rows[:PREVIEW_SHAPES] for key, rows in batch.items()}
        triplanes = self.sample(batch, self._noise(_shape_seeds(batch), "sample"))
        return completion_preview(batch, batch["par_points"], [self._mesh(triplane) for triplane in triplanes])

    @torch.no_grad()
    def infer(
        self,
        inputs: Sequence[Path],
        out: Path,
        samples: int = 1,
        normalized: bool = False,
        category: str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        resolution: int | None = None,
    ) -> list[Path]:
        """Complete partial point clouds (PLY, XYZ or NPY) into OBJ meshes, each with a PNG.

        Args:
            samples: How many completions to draw for each input.
            normalized: The points are already placed so that the whole shape would span [-1, 1].
                Otherwise the scan's own bounding box is taken for the shape's.
            category: The shapes' category, for a model that was trained with categories.
            steps: Sampling steps. Default: the run's.
            guidance: 1 for none; more leans further towards the scan. Default: the run's.
            resolution: Grid points along each axis for marching cubes. Default: the run's.
        """
        self._check_sampling(
            self.sampling_steps if steps is None else steps, 1 if guidance is None else guidance, resolution
        )
        if not 1 <= samples <= MAX_SAMPLES:
            raise InputError(f"samples must be between 1 and {MAX_SAMPLES}, not {samples}")
        if category is None and self.categories:
            raise InputError(f"this model needs --category, one of: {', '.join(self.categories)}")
        if category is not None and category not in self.categories:
            raise InputError(f"this model has no category {category!r}. {suggest(category, self.categories)}")
        device = self.get_buffer("category_ids").device
        noise = torch.randn(samples, *self.latent_shape)  # shared, so that no input's result depends on the others
        jobs = plan_outputs(inputs, out, samples)
        for source, outputs in jobs:
            scan, frame = read_scan(source, self.partial_points, normalized)
            batch = {
                "par_points": torch.from_numpy(scan[None]).float(),
                "category_id": torch.tensor([category_id(category or "")]),
            }
            batch = {key: value.to(device) for key, value in batch.items()}
            triplanes = (self.sample(batch, one[None], steps=steps, guidance=guidance)[0] for one in noise)
            meshes = [self._mesh(triplane, resolution) for triplane in triplanes]
            write_outputs(outputs, scan, SCAN, meshes, frame)
        return [path for _, outputs in jobs for path in outputs]


def _shape_seeds(batch: Batch) -> list[int]:
    return [shape_seed(labels.cpu().numpy()) for labels in batch["labels"]]


def _denoise(network: AnyDenoiser, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
    return edm.denoise(lambda scaled, level: network(scaled, level, condition), noisy, sigma)
