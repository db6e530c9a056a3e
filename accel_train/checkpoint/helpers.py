"""Import this from checkpoint.state."""

from accel_train.checkpoint.state import find_helpers

__all__ = ["find_helpers"]
