"""DUSt3R (Wang et al., 2024): a 3-D point for every pixel of two images, with no camera given."""

from accel_train.recipes.pointmap.alignment import align
from accel_train.recipes.pointmap.data import Co3D, PosedFrames
from accel_train.recipes.pointmap.rooms import Rooms
from accel_train.recipes.pointmap.task import DUSt3R

__all__ = ["Co3D", "DUSt3R", "PosedFrames", "Rooms", "align"]
