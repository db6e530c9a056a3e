"""Shape completion in one pass: the autoencoder's network, given a partial scan in place of the whole surface."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from accel_train.mesh import Mesh
from accel_train.occupancy.extraction import check_resolution
from accel_train.recipes.triplane.inference import plan_outputs, read_scan, write_outputs
from accel_train.recipes.triplane.render import SCAN
from accel_train.recipes.triplane.vae import PREVIEW_SHAPES, Batch, TriplaneVAE, completion_preview, require_scans


class TriplaneCompletion(TriplaneVAE):
    """Gives one best guess at the whole shape, where `TriplaneDiffusion` samples many. It learns far sooner.

    The arguments are those of `TriplaneVAE`, and `surface_points` is the most points of a scan that are looked at.

    Example:
        >>> import torch
        >>> from accel_train.recipes.triplane import TriplaneCompletion
        >>> task = TriplaneCompletion(channels=4, resolution=8, width=8, blocks=1, unet_depth=0)
        >>> scan, queries = torch.rand(1, 100, 3), torch.rand(1, 50, 3)
        >>> task.decode(task.encode(scan)[0], queries).shape
        torch.Size([1, 50])
    """

    _input_key = "par_points"

    def _input(self, batch: Batch) -> Tensor:
        require_scans(batch, self.surface_points)
        return super()._input(batch)

    def preview(self, batch: Batch) -> dict[str, Tensor | Mesh]:
        scans = self._input(batch)[:PREVIEW_SHAPES]
        return completion_preview(batch, scans, [self.mesh(mean) for mean in self.encode(scans)[0]])

    @torch.no_grad()
    def infer(  # type: ignore[override]
        self, inputs: Sequence[Path], out: Path, normalized: bool = False, resolution: int | None = None
    ) -> list[Path]:
        """Complete partial point clouds (PLY, XYZ or NPY) into OBJ meshes, each with a PNG.

        Args:
            normalized: The points are already placed so that the whole shape would span [-1, 1].
                Otherwise the scan's own bounding box is taken for the shape's.
            resolution: Grid points along each axis for marching cubes. Default: the run's.
        """
        if resolution is not None:
            check_resolution("resolution", resolution)
        jobs = plan_outputs(inputs, out)
        for source, outputs in jobs:
            scan, frame = read_scan(source, self.surface_points, normalized)
            mean, _ = self.encode(torch.from_numpy(scan[None]).float().to(self.decoder.fc_out.weight.device))
            write_outputs(outputs, scan, SCAN, [self.mesh(mean[0], resolution)], frame)
        return [path for _, outputs in jobs for path in outputs]
