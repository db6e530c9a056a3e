"""Loader workers: a DataLoader's processes, which end with their job and whose death is told plainly."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import multiprocessing.connection
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from accel_train.errors import RunError
from accel_train.runtime.signals import STOPPING, waiting_for

_END_WITHIN_S = 2.0
_PR_SET_PDEATHSIG = 1
_ours: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
_awaited: list[BaseProcess] = []  # by the main thread, right now


class Workers:
    """The results of a DataLoader whose items are made in `count` processes, as they are and in order.

    `seed` decides what `get_worker_info().seed` gives. At least `ahead` items are made before they are asked for.
    `names` says what each item is, for a wait that is long.
    """

    def __init__(
        self,
        dataset: Dataset,
        sampler: Iterable[object] | None,
        count: int,
        pin_memory: bool = False,
        seed: int = 0,
        ahead: int = 0,
        names: Iterable[Callable[[], str]] = itertools.repeat(lambda: "a loader worker to read from the stream"),
    ) -> None:
        loader = DataLoader(
            dataset,
            sampler=sampler,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=count,
            pin_memory=pin_memory,
            prefetch_factor=max(2, -(-ahead // count)),
            worker_init_fn=functools.partial(_start_worker, _is_main_thread()),
            generator=torch.Generator().manual_seed(seed),
            multiprocessing_context="fork" if sys.platform == "linux" else None,  # classes defined in a cell
        )
        others = multiprocessing.active_children()
        results = iter(loader)
        workers = [child for child in multiprocessing.active_children() if child not in others]
        _ours.update(workers)
        if _is_main_thread():
            _notice_deaths_only_while_waiting()
        self.results: Iterator[Any] = map(functools.partial(_take, results, workers), names)
        # Also at exit, and then before multiprocessing waits for its children.
        self.close = multiprocessing.util.Finalize(self, _end_workers, [results, workers], exitpriority=10)


def _unchanged(value: object) -> object:
    return value


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _start_worker(is_from_main_thread: bool, _: int) -> None:
    """Ctrl-C and schedulers signal workers too, but the step that is being finished still needs their data."""
    signal.set_wakeup_fd(-1)  # or the parent would take this worker's signals for its own
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)
    end_with_parent(is_from_main_thread)


def end_with_parent(has_lasting_thread: bool = True) -> None:
    """Make this process end when its parent does, even while it is stuck."""
    parent = os.getppid()
    if sys.platform == "linux" and has_lasting_thread:  # this needs no GIL, but goes by the thread that forked
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _take(results: Iterator[Any], workers: list[BaseProcess], name: Callable[[], str]) -> Any:
    awaited = _awaited if _is_main_thread() else []
    try:
        awaited[:] = workers
        _refuse_dead(workers)
        with waiting_for(name):
            return next(results)
    except (RuntimeError, OSError, EOFError):  # what is left of a dead worker's results fails in many ways
        awaited.clear()
        if ended := multiprocessing.connection.wait([worker.sentinel for worker in workers], 0.2):
            for worker in workers:
                worker.join(_END_WITHIN_S if worker.sentinel in ended else 0)
        _refuse_dead(workers)
        raise
    finally:
        awaited.clear()


def _refuse_dead(workers: Iterable[BaseProcess]) -> None:
    for code in filter(None, (worker.exitcode for worker in workers)):
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        hint = {
            -signal.SIGKILL: "The machine has probably run out of memory: lower workers, or ask for more.",
            -signal.SIGBUS: "Shared memory has probably run out: lower workers, or enlarge /dev/shm.",
        }.get(code, "Set workers to 0 to see where the dataset crashes.")
        raise RunError(f"a loader worker {how}. {hint}") from None


@functools.cache
def _notice_deaths_only_while_waiting() -> None:
    """torch's handler raises wherever the main thread is. In the middle of an update, that would cost the last steps.

    A wait has to be ended, as the worker may have died halfway through a result.
    """
    theirs = signal.getsignal(signal.SIGCHLD)

    def handle(number: int, frame: Any) -> None:
        _refuse_dead(_awaited)
        if callable(theirs) and not any(worker.exitcode for worker in _ours):
            theirs(number, frame)

    signal.signal(signal.SIGCHLD, handle)


def _end_workers(results: Any, workers: list[BaseProcess]) -> None:
    """The iterator's `__del__` ends them, and a traceback would put that off. It waits 5 s for each that is stuck."""
    ending = threading.Thread(target=results.__del__, name="ending workers", daemon=True)
    with contextlib.suppress(RuntimeError):  # Python may start no thread as it exits, and they are then killed at once
        ending.start()
        ending.join(_END_WITHIN_S)
    for worker in workers:
        worker.kill()
