"""What the recipes' rows in results.py share."""

import functools
import subprocess
import sys

from torch.utils.data import default_collate

import accel_train as at
from accel_train.config.files import read_config
from accel_train.config.specs import build


def trained(config, work, *options):
    """The Task of that config's run in `work`, which is trained or continued first unless it is finished."""
    command = [sys.executable, "-m", "accel_train", "train", config, "--run_dir", work / config, *options]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return at.load(work / config)


def dataset(config, key="val_data", **changes):
    spec = read_config(config)[key]
    return build(spec | {"init_args": spec["init_args"] | changes}, key)


def stacked(data):
    return default_collate([data[index] for index in range(len(data))])


def tuned(error, choices):
    """The settings with the least `error(**settings)`. From the first choices on, one changes at a time."""
    error = functools.cache(error)
    best, before = {name: values[0] for name, values in choices.items()}, None
    while best != before:
        before = best
        for name, values in choices.items():
            best = min([best, *(best | {name: value} for value in values)], key=lambda each: error(**each))
    return best


def label(name, settings):
    return f"{name} ({', '.join(f'{key}={value}' for key, value in settings.items())})"
