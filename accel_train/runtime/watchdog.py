"""A process that waits long, for another or for samples, says for what, and does not let the wait outlast a signal."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch.distributed as dist

from accel_train.errors import abridged
from accel_train.runtime import launcher
from accel_train.runtime.console import say
from accel_train.runtime.signals import waits

TELL_AFTER_S = 30.0
GRACE_AFTER_SIGNAL_S = 10.0
HUNG_AFTER_S = 5.0
"""A wait for samples that has lasted this long ends on a signal. The other processes must still be there."""

BEAT_EVERY_S = 5.0
LOST_AFTER_S = 300.0
"""A machine that loses its power or its link closes no connection. A run gives up on it after this long."""

_HAS_LEFT = -1
_LOOK_EVERY_S = 0.5
_STORE_TIMEOUT_S = 3.0


class _SignalPolicy(NamedTuple):
    poll: Callable[[], int]  # the signal that has arrived, or 0
    before_exit: Callable[[], object]


class Watchdog:
    """A thread that compares how often each process has arrived at a place where all of them meet.

    The counts go through the group's store, which answers even while a collective is stuck, and only
    once this process has stood still for a while.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.world_size = (0, 1) if group is None else (group.rank(), group.size())
        self._arrivals = 0
        self._policy = _SignalPolicy(lambda: signal.SIGTERM if launcher.has_died() else 0, lambda: None)
        self._is_patient = False
        if group is not None:
            self._store = dist.PrefixStore("accel_train/arrivals/", group.get_group_store())
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def arrive(self) -> None:
        """Every process must call this equally often: just before it may have to wait for the others."""
        self._arrivals += 1

    @contextlib.contextmanager
    def obeying(self, poll: Callable[[], int], before_exit: Callable[[], object]) -> Iterator[None]:
        """For as long as our own handlers keep signals from ending the process."""
        earlier, self._policy = self._policy, _SignalPolicy(poll, before_exit)
        has_ended = threading.Event()
        threading.Thread(target=self._watch_waits, args=[has_ended], name="loader watchdog", daemon=True).start()
        beating = threading.Thread(target=self._beat, args=[has_ended], name="heartbeat", daemon=True)
        beating.start()
        try:
            yield
        finally:
            has_ended.set()
            beating.join()
            self._policy = earlier

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """For a wait that is worth it even after a signal: that for a checkpoint."""
        self._is_patient = True
        try:
            yield
        finally:
            self._is_patient = False

    def _watch_waits(self, has_ended: threading.Event) -> None:
        last, tell_after_s = None, TELL_AFTER_S
        while not has_ended.wait(_LOOK_EVERY_S):
            for wait in waits[-1:]:
                last, tell_after_s = wait, tell_after_s if wait is last else TELL_AFTER_S
                waited_s = time.monotonic() - wait.since
                if waited_s > HUNG_AFTER_S and wait.may_end and not wait.is_given_up and self._is_asked_to_stop():
                    say(f"process {self.rank} stops waiting for {wait.what()}, after {waited_s:.0f} s")
                    wait.is_given_up = True
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                elif waited_s > tell_after_s:
                    tell_after_s *= 4
                    say(f"process {self.rank} has waited {waited_s:.0f} s for {wait.what()}")

    def _is_asked_to_stop(self) -> bool:
        """Whether this process has had a signal, or one that waits for it has."""
        if self._policy.poll() or self.world_size == 1:
            return bool(self._policy.poll())
        return any(self._ask_store(lambda: [self._store.add(f"signalled/{self._arrivals + 1}", 0)]))

    def _beat(self, has_ended: threading.Event) -> None:
        """Each process listens for the next one. Silence is counted in beats, so that a suspended job goes on."""
        neighbour, heard, silent_beats = (self.rank + 1) % self.world_size, None, 0

        def exchange(beat: int) -> list[int]:
            self._store.set(f"beats/{self.rank}", str(beat))
            return [neighbour, self._store.add(f"beats/{neighbour}", 0), self._arrivals]

        beats = itertools.count(1)
        while self.world_size > 1 and not has_ended.wait(BEAT_EVERY_S):
            answer = self._ask_store(lambda: exchange(next(beats)))
            heard, silent_beats = answer, silent_beats + 1 if answer == heard and _HAS_LEFT not in answer else 0
            if silent_beats * BEAT_EVERY_S >= LOST_AFTER_S:
                say(
                    f"process {self.rank} exits, as it has not heard from process {(answer or [neighbour])[0]} for "
                    f"{LOST_AFTER_S:.0f} s or more. That machine is down, or cut off. Run the same command again."
                )
                self._policy.before_exit()
                os._exit(1)
        if self.rank == 1:  # the main process, which listens for this one, may stay long to close its trackers
            self._ask_store(lambda: exchange(_HAS_LEFT))

    def _watch(self) -> None:
        while dist.is_initialized():
            self._watch_one_standstill()

    def _watch_one_standstill(self) -> None:
        arrivals, since = self._arrivals, time.monotonic()
        time.sleep(_LOOK_EVERY_S)
        if arrivals != self._arrivals:
            return
        self._ask_store(self._publish)
        tell_after_s, signalled = TELL_AFTER_S, None
        while arrivals == self._arrivals and dist.is_initialized():
            now, number = time.monotonic(), self._policy.poll()
            if number and not signalled:
                self._ask_store(lambda: [self._store.add(f"signalled/{arrivals}", 1)])
            signalled = (signalled or now) if number else None
            if signalled and now - signalled > GRACE_AFTER_SIGNAL_S and not self._is_patient:
                self._leave_if_waiting(number)
            if now - since > tell_after_s:
                tell_after_s *= 4
                if awaited := self._awaited():
                    say(f"process {self.rank} has waited {now - since:.0f} s for process {abridged(awaited)}")
            time.sleep(_LOOK_EVERY_S)

    def _publish(self) -> list[int]:
        self._store.set(str(self.rank), str(self._arrivals))
        return []

    def _leave_if_waiting(self, number: int) -> None:
        if awaited := self._awaited():
            name = signal.Signals(number).name
            say(f"{name}: process {self.rank} exits, as process {abridged(awaited)} is not coming")
            self._policy.before_exit()
            os._exit(128 + number)

    def _awaited(self) -> list[int]:
        """The processes that have yet to get where this one is."""
        arrivals = self._arrivals
        others = [rank for rank in range(self.world_size) if rank != self.rank]
        behind = self._ask_store(lambda: [rank for rank in others if self._store.add(str(rank), 0) < arrivals])
        return behind if arrivals == self._arrivals else []

    def _ask_store(self, ask: Callable[[], list[int]]) -> list[int]:
        """A store that gives no answer has gone with the main process, which is then the one to blame."""
        answers = [[0] if self.rank else []]

        def call() -> None:
            with contextlib.suppress(dist.DistError):  # a lost connection is no answer either
                answers.append(ask())

        asking = threading.Thread(target=call, daemon=True)
        asking.start()
        asking.join(_STORE_TIMEOUT_S)
        return answers[-1]
