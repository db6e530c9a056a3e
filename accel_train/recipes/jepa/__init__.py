"""I-JEPA (Assran et al., 2023): self-supervised pretraining by predicting the features of hidden blocks."""

from accel_train.recipes.jepa.data import Images, Patterns
from accel_train.recipes.jepa.task import IJEPA

__all__ = ["IJEPA", "Images", "Patterns"]
