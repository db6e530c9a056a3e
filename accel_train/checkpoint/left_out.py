"""Import these from checkpoint.state."""

from accel_train.checkpoint.state import check_left_out, differing

__all__ = ["check_left_out", "differing"]
