"""A few steps with one choice of settings: their losses, their speed and their memory."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch

from accel_train.data.collating import MicroBatch
from accel_train.debug.sandbox import Batches, Sandbox
from accel_train.runtime.heap import trim_heap
from accel_train.train.cuda_graph import is_captured
from accel_train.train.state import TrainState

COMPARED_STEPS = 6  # which also warm up: they compile, capture and fill the caches
TIMED_STEPS, TIMED_S = 5, 2.0  # at the least
_HOPELESS = 3  # times the step to beat
_ENDLESS = 10**9


@dataclass
class Timing:
    """Times and memory are the worst process's."""

    micro_batch_size: int
    has_images: bool  # 4-D weights, which channels_last lays out
    losses: list[list[float]]  # by step and phase; NaN where the step was skipped
    step_s: float = 0.0  # with the wait for data
    wait_s: float = 0.0  # for the data of one step
    warm_up_s: float = 0.0  # what the first steps took beyond `step_s` each
    peak_bytes: int = 0
    was_captured: bool = False


def time_steps(sandbox: Sandbox, to_beat_s: float = math.inf) -> Timing:
    """Every process must call this, and gets the same timing. Steps that are far too slow are cut short."""
    distributed = sandbox.distributed
    with sandbox.open(None, _ENDLESS) as (state, batches):
        has_images = any(parameter.ndim == 4 for parameter in state.engine.task.parameters())
        timing = Timing(state.data.plan.micro_batch_size, has_images, [])
        times_s: list[float] = []
        with _noting_peak_memory(distributed.device, timing):
            while len(times_s) < COMPARED_STEPS and not (len(times_s) > 2 and min(times_s) > _HOPELESS * to_beat_s):
                start = time.perf_counter()
                timing.losses.append(_losses(state, next(batches)))
                times_s.append(max(distributed.gather(time.perf_counter() - start)))
        timing.step_s = min(times_s)
        if len(times_s) == COMPARED_STEPS:
            _time_steady_steps(state, batches, timing)
        timing.warm_up_s = max(0.0, sum(times_s) - len(times_s) * timing.step_s)
        timing.peak_bytes = max(distributed.gather(timing.peak_bytes))
        timing.was_captured = is_captured(state.engine.phases[0].accumulation)
        return timing


def losses_with_other_noise(sandbox: Sandbox) -> list[list[float]]:
    """Of the same steps, with other dropout and the like. A stream's samples depend on the settings, so it moves on."""
    skipped = COMPARED_STEPS if sandbox.samples is None else 0
    with sandbox.open(None, skipped + COMPARED_STEPS) as (state, batches):
        compared = itertools.islice(batches, skipped, None)
        return [_losses(state, [each.with_other_noise() for each in batch]) for batch in compared]


def _losses(state: TrainState, batch: list[MicroBatch]) -> list[float]:
    state.take_step(batch)
    state.metrics.flush()
    tallies = state.metrics.tallies
    losses = [math.nan if tallies[name].failures else state.metrics.report(name)[0].get("loss", 0) for name in tallies]
    state.metrics.reset()
    return losses


def _time_steady_steps(state: TrainState, batches: Batches, timing: Timing) -> None:
    """What the workers have loaded ahead is thrown away first, or it would hide how slow they are."""
    workers = state.config.workers
    for _ in range(2 * workers):
        next(batches)
    state.take_step(next(batches))
    state.metrics.flush()
    state.data.take_wait_s()
    start, steps, elapsed_s = time.perf_counter(), 0, 0.0
    more = max(TIMED_STEPS, 4 * workers)  # workers deliver in bursts
    while elapsed_s < TIMED_S:
        for batch in itertools.islice(batches, more):
            state.take_step(batch)
        state.metrics.flush()  # which waits for the device
        steps, elapsed_s = steps + more, max(state.engine.distributed.gather(time.perf_counter() - start))
        more = math.ceil(steps * (TIMED_S / elapsed_s - 1))
    timing.step_s = elapsed_s / steps
    timing.wait_s = max(state.engine.distributed.gather(state.data.take_wait_s())) / steps


@contextlib.contextmanager
def _noting_peak_memory(device: torch.device, timing: Timing) -> Iterator[None]:
    """Allocated on a GPU. On a CPU it is the resident size, whose peak the system cannot forget, so it is sampled."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield
        timing.peak_bytes = torch.cuda.max_memory_allocated(device)
        return
    trim_heap()
    process, is_over = psutil.Process(), threading.Event()

    def sample() -> None:
        while not (timing.peak_bytes and is_over.wait(0.005)):
            timing.peak_bytes = max(timing.peak_bytes, process.memory_info().rss)

    (thread := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
