"""Import this from cli.evaluate."""

from accel_train.cli.evaluate import infer

__all__ = ["infer"]
