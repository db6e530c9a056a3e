"""Refusing processes that were launched together, but of which each takes itself for the only one."""

import os

from accel_train.errors import InputError


def refuse_unjoined(*, may_join_later: bool = True) -> None:
    """A plain `Accelerator()` joins no processes on a CPU. Before there is an Accelerator, they may still be joined."""
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched == 1:
        return
    import torch.distributed as dist
    from accelerate.state import PartialState, is_initialized

    if is_initialized():  # such an Accelerator does start torch's process group, but then makes no use of it
        is_alone = PartialState().num_processes == 1
    else:
        is_alone = not (may_join_later or (dist.is_available() and dist.is_initialized()))
    if is_alone:
        raise InputError(
            f"{launched} processes were launched, but no Accelerator has joined them, so each would train alone and "
            "write over the others' checkpoints. Build the Accelerator first, and with cpu=True if there is no GPU."
        )
