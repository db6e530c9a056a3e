"""The Trainer's batches, for anybody's own loop."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any, Literal

from accelerate import Accelerator

from accel_train.config.settings import TrainConfig
from accel_train.data.datasets import Collate, check_dataset, check_kind, is_stream
from accel_train.data.seeds import seed_all
from accel_train.data.source import DataSource
from accel_train.errors import InputError
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.joined import refuse_unjoined

_ENDLESS = 2**40  # steps


def batches(
    data: Any,
    batch_size: int,
    *,
    seed: int = 0,
    start_step: int = 0,
    accelerator: Accelerator | None = None,
    workers: int = 0,
    collate_fn: Collate | None = None,
    stream_splits: Literal["none", "processes", "workers", "both"] | None = None,
) -> Generator[Any, None, None]:
    """This process's share of each step's batch, on its device and without end, in the Trainer's order.

    As it yields a batch, it seeds Python, NumPy and torch for that step and process, so dropout resumes exactly too.
    Every process must call this. Do not pass the result to `accelerator.prepare`.

    Args:
        data: anything that the Trainer takes as `train_data`.
        batch_size: samples per step, over all processes. Each gets as many.
        seed: decides the order and all noise.
        start_step: the number of batches that have been trained on. A stream is read forward over those.
        accelerator: gives the device and the processes. Default: one that is built for the call.
        workers: loader processes for each process. They end when the generator is closed or dropped.
        collate_fn: makes a batch from a list of samples, in place of a dataset's `collate`.
        stream_splits: among whom an iterable dataset divides its samples by itself, where its library does not say.

    Example:
        >>> import itertools, accel_train as at
        >>> first_three = list(itertools.islice(at.batches(range(10), 4), 3))
        >>> next(at.batches(range(10), 4, start_step=2)).tolist() == first_three[2].tolist()
        True
    """
    refuse_unjoined()
    check_kind(data, "data")
    if not isinstance(start_step, int) or start_step < 0:
        raise InputError(f"start_step must be a whole number of 0 or more, not {start_step!r}")
    config = TrainConfig(steps=_ENDLESS, batch_size=batch_size, seed=seed, workers=workers, stream_splits=stream_splits)
    distributed = Distributed(accelerator)
    config.micro_batch_size = _share(config.batch_size, distributed.world_size)
    if not is_stream(data):
        check_dataset(data, "data", distributed)
    if accelerator is not None and distributed.world_size > 2 and _may_rebuild_buckets(distributed):
        distributed.warn(
            "DDP sums a start's first gradient in another order, so a resume on more than two processes differs by "
            "rounding. For the same bits, build the Accelerator with "
            "kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]."
        )
    source = DataSource(data, config, distributed, collate_fn)
    first_read = 0 if is_stream(data) else start_step  # only a Trainer's checkpoint says where a stream stood
    source.load_state_dict({}, first_read)
    if first_read < start_step:
        distributed.say(f"the stream is read forward over its first {start_step:,} batches")
    return _seeded(source, first_read, start_step, distributed)


def _share(batch_size: int, processes: int) -> int:
    share, rest = divmod(batch_size, processes)
    if rest:
        raise InputError(
            f"a batch of {batch_size} does not divide among {processes} processes. DDP gives each the same weight, so "
            f"some samples would count for more. Use a batch_size of {(share + 1) * processes}, or the Trainer."
        )
    return share


def _may_rebuild_buckets(distributed: Distributed) -> bool:
    handler = distributed.accelerator.ddp_handler
    return not (distributed.is_sharded or (handler and handler.find_unused_parameters))


def _seeded(
    source: DataSource, first_read: int, start_step: int, distributed: Distributed
) -> Generator[Any, None, None]:
    with contextlib.closing(source.batches(first_read, _ENDLESS)) as steps:
        for step, (share,) in enumerate(steps, first_read):
            if step >= start_step:
                seed_all(share.spec.forward_seed, distributed.device)
                yield share.data
