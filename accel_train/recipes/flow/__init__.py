"""Optical flow from an image and events (DCEIFlow: Wan et al., 2022) or from two images (RAFT: Teed and Deng, 2020)."""

from accel_train.recipes.flow.benchmarks import KITTI, Sintel
from accel_train.recipes.flow.data import FlyingChairs2
from accel_train.recipes.flow.mvsec import MVSEC
from accel_train.recipes.flow.scenes import MovingLayers
from accel_train.recipes.flow.task import RAFT, DCEIFlow, ReplayFlow

__all__ = ["KITTI", "MVSEC", "RAFT", "DCEIFlow", "FlyingChairs2", "MovingLayers", "ReplayFlow", "Sintel"]
