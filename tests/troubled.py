"""A script for real launchers, in which something goes wrong at step 15: troubled.py RUN_DIR [kill | wait] [own]"""

import os
import signal
import sys
import time
from pathlib import Path

from accelerate import Accelerator
from toys import EVERYTHING, Averaged, Points, trainer

import accel_train as at
from accel_train.runtime import watchdog


def train(run_dir, trouble=None, own_accelerator=False):
    """`kill` ends process 1, once. With `wait` it stands still, for as long as the file that it makes is there."""
    rank, killed, waiting = int(os.environ["RANK"]), Path("killed"), Path("waiting")
    if trouble == "kill" and killed.exists() and rank == 1:
        time.sleep(5)  # so that the others look for its address before it has a new one
    if trouble == "wait":
        watchdog.BEAT_EVERY_S, watchdog.LOST_AFTER_S = 3, 9
    settings = EVERYTHING | {"steps": 30, "save_every": 2, "log_every": 3, "micro_batch_size": 2}
    if own_accelerator:
        settings["accelerator"] = Accelerator(cpu=True, kwargs_handlers=at.restart_handlers())
    for step in trainer(Averaged(), Points(noisy=True), run_dir=run_dir, **settings).steps():
        if step == 15 and rank == 1 and trouble == "kill" and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 15 and rank == 1 and trouble == "wait":
            waiting.touch()
            while waiting.exists():
                time.sleep(0.1)


if __name__ == "__main__":
    train(*sys.argv[1:])
