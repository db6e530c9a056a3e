"""Shape autoencoding and completion on triplanes, after LASA (Liu et al., 2024)."""

from accel_train.recipes.triplane.completion import TriplaneCompletion
from accel_train.recipes.triplane.data import Shapes
from accel_train.recipes.triplane.diffusion import TriplaneDiffusion
from accel_train.recipes.triplane.generated import GeneratedShapes
from accel_train.recipes.triplane.vae import TriplaneVAE

__all__ = ["GeneratedShapes", "Shapes", "TriplaneCompletion", "TriplaneDiffusion", "TriplaneVAE"]
