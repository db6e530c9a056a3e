"""How fast a run goes, and where its time and memory went."""

from __future__ import annotations

import contextlib
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from accel_train.data.source import DataSource
from accel_train.runtime.console import say, warn
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.files import writing_into


def peak_memory_bytes(device: torch.device) -> int:
    """Allocated on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Pace:
    """Speed since the last report, without the time spent on evaluation."""

    def __init__(self, data: DataSource, distributed: Distributed, batch_size: int, step: int) -> None:
        self.data, self.distributed, self.batch_size = data, distributed, batch_size
        self._step, self._time = step, time.perf_counter()
        self._starved_s, self._has_warned = 0.0, False
        self._profiler: torch.profiler.profile | None = None

    def profile(self, folder: Path, steps_left: int) -> None:
        """Trace up to five steps into a folder: those after the first ten, where the run is long enough."""

        def write(profile: torch.profiler.profile) -> None:
            with writing_into(folder) as staging:
                profile.export_chrome_trace(str(staging / "trace.json"))
                (staging / "trace.json").stat()  # torch only logs a failure, and then leaves no such file
            say(f"wrote {folder / 'trace.json'}, which Perfetto and chrome://tracing open")

        steps_before = max(0, min(10, steps_left - 5))
        warmup = min(1, steps_before)
        schedule = torch.profiler.schedule(wait=steps_before - warmup, warmup=warmup, active=5, repeat=1)
        self._profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True)
        self._profiler.start()

    def note_step(self) -> None:
        if self._profiler is not None:
            self._profiler.step()

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._time += time.perf_counter() - start

    def report(self, step: int) -> dict[str, float]:
        """Every process must call this, once the device has caught up. The worst process's figures are reported."""
        now, memory = time.perf_counter(), peak_memory_bytes(self.distributed.device)
        elapsed_s, samples = now - self._time, (step - self._step) * self.batch_size
        wait_us, memory = self.distributed.largest([int(self.data.take_wait_s() * 1e6), memory])
        self._step, self._time = step, now
        wait_s = wait_us / 1e6
        self._starved_s = self._starved_s + elapsed_s if wait_s > elapsed_s / 2 else 0.0
        if self._starved_s > 1 and not self._has_warned and self.distributed.is_main:
            self._has_warned = True
            warn(
                f"{wait_s / elapsed_s:.0%} of the time is spent waiting for data. Raise workers, or cache the samples."
            )
        return {"samples_per_s": samples / elapsed_s, "data_wait_s": wait_s, "peak_memory_mb": memory / 2**20}
