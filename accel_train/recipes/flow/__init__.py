"""Optical flow from an image and events (DCEIFlow: Wan et al., 2022) or from two images (RAFT: Teed and Deng, 2020)."""

from accel_train.errors import require

require("PIL", "flow")

from accel_train.recipes.flow.benchmarks import KITTI, Sintel  # noqa: E402
from accel_train.recipes.flow.data import FlyingChairs2  # noqa: E402
from accel_train.recipes.flow.mvsec import MVSEC  # noqa: E402
from accel_train.recipes.flow.scenes import MovingLayers  # noqa: E402
from accel_train.recipes.flow.task import RAFT, DCEIFlow  # noqa: E402

__all__ = ["KITTI", "MVSEC", "RAFT", "DCEIFlow", "FlyingChairs2", "MovingLayers", "Sintel"]
