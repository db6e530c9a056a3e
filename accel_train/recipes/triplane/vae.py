"""The triplane autoencoder of LASA (Liu et al., 2024): surface points in, an occupancy field out."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import accel_train as at
from accel_train.errors import InputError
from accel_train.mesh import Mesh
from accel_train.occupancy.extraction import check_resolution
from accel_train.occupancy.iou import Thresholds, score_shapes
from accel_train.recipes.io.meshes import check_points, read_geometry
from accel_train.recipes.sheets import sheet
from accel_train.recipes.triplane import disco_vae
from accel_train.recipes.triplane.closings import ClosingDecoder, ClosingEncoder
from accel_train.recipes.triplane.geometry import BOUND, frame_of, pick, sample_surface
from accel_train.recipes.triplane.inference import plan_outputs, write_outputs
from accel_train.recipes.triplane.label import SHELL_THICKNESS, Labelling, OpenSurfaces, prepare_mesh
from accel_train.recipes.triplane.networks import FIRST_LOGVAR, Decoder, PointEncoder, VoxelEncoder
from accel_train.recipes.triplane.planes import UNet, resize, stack
from accel_train.recipes.triplane.render import PREDICTION, SCAN, TRUTH, render
from accel_train.recipes.triplane.strays import without_strays
from accel_train.recipes.triplane.surfaces import surface_rows
from accel_train.runtime.console import warn

Batch = Mapping[str, Any]
Network = Literal["default", "disco"]
PREVIEW_SHAPES = 6
_LOGVAR_RANGE = (-30, 20)


def check_settings(positive: Mapping[str, float], fractions: Mapping[str, float]) -> None:
    for name, value in positive.items():
        if not 0 < value < np.inf:
            raise InputError(f"{name} must be positive, not {value}")
    for name, value in fractions.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} must be between 0 and 1, not {value}")


def is_disco(network: Network) -> bool:
    if network not in ("default", "disco"):
        raise InputError(f"network must be default or disco, not {network!r}")
    return network == "disco"


def draw(mean: Tensor, logvar: Tensor, noise: Tensor | None = None) -> Tensor:
    """A latent from the posterior."""
    return mean + (logvar / 2).exp() * (torch.randn(mean.shape, device=mean.device) if noise is None else noise)


class TriplaneVAE(at.Task):
    """Encodes a shape's surface as a triplane [B, channels, 3R, R], and decodes occupancy at any point.

    The defaults are the published sizes.

    Args:
        channels: of the latent.
        resolution: R, the cells along a plane's side.
        encoder: "points" is the published PointNet; "voxels" is far cheaper; "closings" keeps thin walls.
        width: of the MLPs, and half that of the voxel encoder.
        blocks: residual blocks in each MLP.
        frequencies: octaves in the Fourier features of a point.
        unet_width: of the encoder's U-Net; the decoder's is twice as wide.
        unet_depth: levels of both U-Nets; 0 leaves them out.
        depth_basis: read a plane's channels as a cosine series along its depth. It learns much faster.
        surface_points: the most points that the encoder looks at.
        near_weight: of the loss on queries near the surface, against 1 for those in the volume.
        kl_weight: of the KL term, which is a mean over the latent's values.
        halve_probability: how often a training latent is resized to R/2 and back, where diffusion works.
        mesh_resolution: grid points along each axis for marching cubes.
        threshold: the probability from which a point counts as occupied, in scores and meshes.
        threshold_sweep: more thresholds at which to evaluate the IoU, to find the best.
        surface_metrics: also evaluate Chamfer distances, F-score and normal consistency.
        network: "disco" is the original's own network, whose checkpoints then load.
        radii: in cells, of the closings that the encoder of that name makes.
        iou_weight: of one minus the soft IoU on a shape's queries, with which thin shapes count as much as others.

    Example:
        >>> import torch
        >>> from accel_train.recipes.triplane import TriplaneVAE
        >>> vae = TriplaneVAE(channels=4, resolution=8, width=8, blocks=1, unet_depth=0)
        >>> surface, queries = torch.rand(2, 100, 3), torch.rand(2, 50, 3)
        >>> mean, logvar = vae.encode(surface)
        >>> mean.shape, vae.decode(mean, queries).shape
        (torch.Size([2, 4, 24, 8]), torch.Size([2, 50]))
    """

    _input_key = "surface"

    def __init__(
        self,
        channels: int = 32,
        resolution: int = 128,
        encoder: Literal["points", "voxels", "closings"] = "points",
        width: int = 128,
        blocks: int = 5,
        frequencies: int = 8,
        unet_width: int = 32,
        unet_depth: int = 4,
        depth_basis: bool = False,
        surface_points: int = 20_000,
        near_weight: float = 0.1,
        kl_weight: float = 0.025,
        halve_probability: float = 0.5,
        mesh_resolution: int = 257,
        threshold: float = 0.5,
        threshold_sweep: Sequence[float] = (),
        surface_metrics: bool = False,
        network: Network = "default",
        radii: Sequence[int] = (1, 2, 3, 6),
        iou_weight: float = 0.0,
    ) -> None:
        super().__init__()
        sizes = {"channels": channels, "resolution": resolution, "width": width, "blocks": blocks}
        sizes |= {"frequencies": frequencies, "unet_width": unet_width, "surface_points": surface_points}
        check_settings(sizes, {"halve_probability": halve_probability})
        check_resolution("mesh_resolution", mesh_resolution)
        if min(unet_depth, near_weight, kl_weight, iou_weight) < 0:
            raise InputError("unet_depth, near_weight, kl_weight and iou_weight must be 0 or more")
        if resolution % (multiple := 2 ** max(1, unet_depth - 1)):
            raise InputError(f"resolution must be a multiple of {multiple} at this unet_depth, not {resolution}")
        self.channels, self.resolution, self.surface_points = channels, resolution, surface_points
        self.near_weight, self.kl_weight, self.halve_probability = near_weight, kl_weight, halve_probability
        self.mesh_resolution, self.surface_metrics, self.iou_weight = mesh_resolution, surface_metrics, iou_weight
        self._thresholds = Thresholds(threshold, threshold_sweep)
        self.diffusion_resolution = resolution // 2 if halve_probability else resolution

        self._is_disco = is_disco(network)
        self._resize = disco_vae.resize if self._is_disco else resize
        self.encoder: nn.Module
        self.posterior: nn.Module
        self.decoder: Decoder | ClosingDecoder
        if self._is_disco:
            if encoder != "points" or depth_basis or not unet_depth:
                raise InputError("network disco needs encoder points, depth_basis false and a unet_depth of 1 or more")
            self.point_embedder = disco_vae.PointEmbedder(frequencies)
            first = disco_vae.UNet(channels, 2 * channels, unet_width, unet_depth)
            self.encoder = disco_vae.Encoder(channels, resolution, width, blocks, frequencies, first)
            self.posterior = nn.Identity()
            second = disco_vae.UNet(channels, channels, 2 * unet_width, unet_depth)
            self.decoder = disco_vae.Decoder(channels, width, blocks, frequencies, second, depth_basis)
            return
        if encoder == "closings":
            if halve_probability:
                raise InputError("the depth maps of encoder closings cannot be resized: set halve_probability to 0")
            self.encoder = ClosingEncoder(channels, resolution, radii, unet_width, unet_depth)
            self.posterior, self.decoder = nn.Identity(), ClosingDecoder(channels, len(radii), width, blocks)
            return
        self.encoder = nn.Sequential(
            PointEncoder(channels, resolution, width, blocks, frequencies)
            if encoder == "points"
            else VoxelEncoder(channels, resolution, 2 * width, resolution)
        )
        if unet_depth:
            self.encoder.append(UNet(channels, 2 * channels, unet_width, unet_depth))
        self.posterior = nn.Conv2d(2 * channels if unet_depth else channels, 2 * channels, 1)
        assert self.posterior.bias is not None
        nn.init.constant_(self.posterior.bias[channels:], FIRST_LOGVAR)
        unet = UNet(channels, channels, 2 * unet_width, unet_depth) if unet_depth else None
        self.decoder = Decoder(channels, width, blocks, frequencies, unet, depth_basis)

    def encode(self, surface: Tensor, resolution: int | None = None) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log-variance in float32, from surface points [B, N, 3] in random order.

        At a lower `resolution`, they are those of the resized latent. DisCo's log-variance is otherwise not clamped.
        """
        mean, logvar = stack(self.posterior(self.encoder(surface[:, : self.surface_points]))).float().chunk(2, 1)
        clamped = logvar.clamp(*_LOGVAR_RANGE)
        if resolution is None or resolution == self.resolution:
            return mean, logvar if self._is_disco else clamped
        variance = self._resize(clamped.exp(), resolution) * (resolution / self.resolution) ** 2
        return self._resize(mean, resolution), variance.log()

    def decode(self, triplanes: Tensor, points: Tensor) -> Tensor:
        """Logits [B, Q] at points [B, Q, 3]. Smaller triplanes are upsampled first."""
        return self.decoder.logits(self._features(triplanes), points)

    def _features(self, triplanes: Tensor) -> Tensor:
        return self.decoder.features(self._resize(triplanes, self.resolution))

    @torch.no_grad()
    def mesh(self, triplane: Tensor, resolution: int | None = None, threshold: float | None = None) -> Mesh:
        """The surface of one triplane [C, 3R, R], in the frame where shapes span [-1, 1]."""
        features = self._features(triplane[None])
        resolution = resolution or self.mesh_resolution
        threshold = self._thresholds.threshold if threshold is None else threshold
        return at.extract_mesh(self.decoder.logits, features, resolution=resolution, bound=BOUND, threshold=threshold)

    def scores(self, triplanes: Tensor, batch: Batch, thresholds: Thresholds | None = None) -> dict[str, Tensor]:
        """Each shape's `iou` and `accuracy` on the batch's queries, and `iou_baseline`, that of a full cube."""
        shapes = zip(self._features(triplanes).split(3), batch["points"], batch["labels"], strict=True)
        scores = score_shapes(self.decoder.logits, shapes, thresholds or self._thresholds)
        return scores | {"iou_baseline": torch.stack([labels.float().mean() for labels in batch["labels"]])}

    def _input(self, batch: Batch) -> Tensor:
        return batch[self._input_key]

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        mean, logvar = self.encode(self._input(batch))
        latent = draw(mean, logvar.clamp(*_LOGVAR_RANGE))
        if self.halve_probability:
            halved = torch.rand(len(latent), 1, 1, 1, device=latent.device) < self.halve_probability
            blurred = self._resize(self._resize(latent, self.resolution // 2), self.resolution)
            latent = torch.where(halved, blurred, latent)
        if not isinstance(batch["points"], Tensor):
            remedy = "train_data must have `training: true`" if self.training else "use an eval_batch_size of 1"
            raise InputError(f"the shapes of a batch have different numbers of queries: {remedy}")
        logits = self.decode(latent, torch.cat([batch["points"], batch["near_points"]], 1))
        return {"logits": logits, "mean": mean, "logvar": logvar}

    def loss(self, outputs: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        return {key: rows.mean() for key, rows in self._loss_rows(outputs, batch["labels"], batch).items()}

    def _loss_rows(self, outputs: dict[str, Tensor], labels: Tensor, batch: Batch) -> dict[str, Tensor]:
        targets = torch.cat([labels, batch["near_labels"]], 1).float()
        errors = F.binary_cross_entropy_with_logits(outputs["logits"], targets, reduction="none")
        volume, near = errors[:, : labels.shape[1]].mean(1), errors[:, labels.shape[1] :].mean(1)
        logvar = outputs["logvar"].clamp(*_LOGVAR_RANGE)
        kl = (outputs["mean"] ** 2 + logvar.exp() - 1 - logvar).flatten(1).mean(1) / 2
        rows = {
            "loss": volume + self.near_weight * near + self.kl_weight * kl,
            "volume": volume,
            "near": near,
            "kl": kl,
        }
        if self.iou_weight:
            chances = outputs["logits"].sigmoid()
            rows["soft_iou"] = (chances * targets).sum(1) / ((chances + targets - chances * targets).sum(1) + 1)
            rows["loss"] = rows["loss"] + self.iou_weight * (1 - rows["soft_iou"])
        return rows

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        """Scores of the posterior's mean. The loss takes as many volume queries as there are near ones."""
        mean, logvar = self.encode(self._input(batch))
        few = torch.arange(batch["near_points"].shape[1], device=mean.device)
        points, labels = (torch.stack([rows[few % len(rows)] for rows in batch[key]]) for key in ("points", "labels"))
        logits = self.decode(mean, torch.cat([points, batch["near_points"]], 1)).float()
        loss = self._loss_rows({"logits": logits, "mean": mean, "logvar": logvar}, labels, batch)["loss"]
        rows = self.scores(mean, batch) | {"loss": loss}
        if self.surface_metrics:
            rows |= surface_rows(map(self.mesh, mean), batch)
        return rows

    def summarize(self, rows: Batch) -> dict[str, float]:
        return mean_scores(rows, self._thresholds)

    def adapt_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if "encoder.mean_fc.weight" in weights and not self._is_disco:
            warn("these weights are of DisCo's own network. To take them, set task.network to disco.")
        return weights

    def preview(self, batch: Batch) -> dict[str, Tensor | Mesh]:
        meshes = [self.mesh(mean) for mean in self.encode(batch["surface"][:PREVIEW_SHAPES])[0]]
        rows = [truth_pictures(batch), [render(mesh, PREDICTION) for mesh in meshes]]
        return {"reconstructions": sheet(rows), "reconstruction": meshes[0]}

    @torch.no_grad()
    def infer(
        self,
        inputs: Sequence[Path],
        out: Path,
        resolution: int | None = None,
        open_surfaces: OpenSurfaces = "fill",
        shell_thickness: float = SHELL_THICKNESS,
    ) -> list[Path]:
        """Reconstruct meshes, or point clouds of whole surfaces, as OBJ files, each with a PNG beside the truth.

        Args:
            resolution: Grid points along each axis for marching cubes. Default: the run's mesh_resolution.
            open_surfaces: As the training shapes were labelled. With "shell", a mesh is encoded by its wall's outside.
            shell_thickness: As the training shapes were labelled.
        """
        how = Labelling(open_surfaces=open_surfaces, shell_thickness=shell_thickness)
        if resolution is not None:
            check_resolution("resolution", resolution)
        jobs = plan_outputs(inputs, out)
        for source, outputs in jobs:
            rng = np.random.default_rng(0)
            given = read_geometry(source)
            truth: Mesh | np.ndarray
            if len(given.faces):
                prepared = prepare_mesh(source, given)
                truth, loc, scale = prepared.mesh, prepared.loc, prepared.scale
                shell, count = how.shell_of(truth), self.surface_points
                surface = shell.sample(count, rng).points if shell else sample_surface(truth, count, rng)
            else:
                cloud = without_strays(check_points(given.vertices, source), source)
                loc, scale = frame_of(cloud, source)
                truth = surface = (pick(cloud, self.surface_points, rng) - loc) / scale
            mean, _ = self.encode(torch.from_numpy(surface[None]).float().to(self.decoder.fc_out.weight.device))
            write_outputs(outputs, truth, TRUTH, [self.mesh(mean[0], resolution)], (loc, scale))
        return [path for _, outputs in jobs for path in outputs]


def mean_scores(rows: Batch, thresholds: Thresholds) -> dict[str, float]:
    """The mean of each column of numbers, and the best threshold of a sweep."""
    means = {key: values.double().mean().item() for key, values in rows.items() if isinstance(values, Tensor)}
    return means | thresholds.best(means)


def truth_pictures(batch: Batch) -> list[Tensor]:
    return [render(points.cpu().numpy(), TRUTH) for points in batch.get("truth", batch["surface"])[:PREVIEW_SHAPES]]


def require_scans(batch: Batch, points: int) -> None:
    if "par_points" not in batch:
        raise InputError(f"the samples have no partial scan. Set the dataset's partial_points to {points}.")


def completion_preview(batch: Batch, scans: Tensor, meshes: list[Mesh]) -> dict[str, Tensor | Mesh]:
    rows = [[render(scan.cpu().numpy(), SCAN) for scan in scans], [render(mesh, PREDICTION) for mesh in meshes]]
    return {"completions": sheet([*rows, truth_pictures(batch)]), "completion": meshes[0]}


def load_vae(run: Path) -> TriplaneVAE:
    """The frozen VAE of an earlier run, on the CPU."""
    if not run.exists():
        config = run.name if run.name == "triplane-vae" else "triplane-vae-tiny"
        data = "" if config.endswith("tiny") else " --train_data.root TRAIN --val_data.root VAL"
        raise InputError(
            f"there is no VAE run at {run}. First run `accel-train train {config}{data}`, "
            "or give the path of your own (--task.vae RUN)."
        )
    with torch.random.fork_rng(devices=[]):  # building it draws weights, which must not shift anyone else's
        vae = at.load(run)
    if not isinstance(vae, TriplaneVAE) or vae._input_key != "surface":
        raise InputError(f"{run} holds a {type(vae).__name__}. Give the run of a TriplaneVAE.")
    return vae.cpu().eval().requires_grad_(False)


def fingerprint(vae: TriplaneVAE) -> str:
    """A hash of the weights."""
    digest = hashlib.sha256()
    for _, tensor in sorted(vae.state_dict().items()):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:15]
