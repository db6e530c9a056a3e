"""Every command that needs torch, by name."""

from collections.abc import Callable

from accel_train.cli.checkpoints import convert, inspect
from accel_train.cli.debug import branch, check, replay, tune
from accel_train.cli.evaluate import evaluate, infer, predict
from accel_train.cli.export import export
from accel_train.cli.label import label
from accel_train.cli.train import train

COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "check": check,
    "tune": tune,
    "replay": replay,
    "branch": branch,
    "inspect": inspect,
    "export": export,
    "convert": convert,
    "label": label,
    "infer": infer,
}
