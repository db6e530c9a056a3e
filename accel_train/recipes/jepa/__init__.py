"""I-JEPA (Assran et al., 2023): self-supervised pretraining by predicting the features of hidden blocks."""

from accel_train.errors import require

require("PIL", "jepa")

from accel_train.recipes.jepa.data import Images, Patterns  # noqa: E402
from accel_train.recipes.jepa.task import IJEPA  # noqa: E402

__all__ = ["IJEPA", "Images", "Patterns"]
