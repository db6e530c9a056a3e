"""Signals that ask a run to finish its step, save and exit."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from accel_train.errors import RunError
from accel_train.runtime import launcher
from accel_train.runtime.console import in_notebook

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_POLL_EVERY_S = 0.05


class Interrupted(RunError):
    """A signal has ended an evaluation, or a wait for samples."""


class _GivenUp(BaseException):
    """Passes through a dataset's `except Exception`."""


@dataclass
class Wait:
    """A wait for samples. A signal that arrives once it `is_given_up` ends it."""

    what: Callable[[], str]
    since: float
    may_end: bool
    is_given_up: bool = False


waits: list[Wait] = []
"""Those that are under way, for the watchdog to look at."""


@contextlib.contextmanager
def waiting_for(what: Callable[[], str], may_end: bool = True) -> Iterator[None]:
    """For a block that may hang. If it `may_end` at any point, a signal can make it raise `Interrupted`."""
    wait = Wait(what, time.monotonic(), may_end and threading.current_thread() is threading.main_thread())
    try:
        try:
            waits.append(wait)
            yield
        finally:
            if wait in waits:  # an exception may have come before it was added
                waits.remove(wait)
    except _GivenUp:
        raise Interrupted(f"a signal has ended the wait for {what()}") from None


class Signals:
    """While entered, notes SIGTERM, SIGUSR1, a hang-up and Ctrl-C. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self._received = 0
        self._noticed = 0  # by a thread
        self._pipe: int | None = None
        self._undo = contextlib.ExitStack()

    def poll(self) -> int:
        """The signal that has arrived, or 0. The launcher's death counts as SIGTERM."""
        return self._received or (signal.SIGTERM if launcher.has_died() else 0)

    def poll_from_thread(self) -> int:
        """Also a signal whose handler has yet to run, because the main thread is in a long call of torch's."""
        if (pipe := self._pipe) is not None:
            with contextlib.suppress(BlockingIOError):  # it is empty
                numbers = [number for number in os.read(pipe, 4096) if number in STOPPING]
                self._noticed = self._noticed or next(iter(numbers), 0)
        return self.poll() or self._noticed

    @contextlib.contextmanager
    def calling_on_signal(self, function: Callable[[], object]) -> Iterator[None]:
        """Call a function from a thread as soon as a signal arrives, without waiting for the block to notice."""
        has_ended = threading.Event()

        def watch() -> None:
            while not has_ended.wait(_POLL_EVERY_S):
                if self.poll_from_thread():
                    function()
                    return

        watcher = threading.Thread(target=watch, name="signal watcher", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()

    def __enter__(self) -> Self:
        self._received = self._noticed = 0
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in STOPPING:
            earlier = signal.getsignal(number)
            if number != signal.SIGHUP or earlier == signal.SIG_DFL:  # nohup has it ignored
                signal.signal(number, self._note)
                self._undo.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
        self._open_pipe()
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe = None
        self._undo.close()

    def _open_pipe(self) -> None:
        """Python writes each signal's number there at once, unless an event loop has asked for that already."""
        reading, writing = os.pipe()
        for end in (reading, writing):
            os.set_blocking(end, False)
            self._undo.callback(os.close, end)
        if (theirs := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
            return
        self._undo.callback(signal.set_wakeup_fd, -1)
        self._pipe = reading

    def _note(self, number: int, frame: object) -> None:
        if waits and waits[-1].is_given_up:
            waits[-1].is_given_up = False
            raise _GivenUp
        if self._received and number != signal.SIGINT:  # a launcher follows Ctrl-C with SIGTERM
            return
        self._received = self._received or number
        message = f"\n{signal.Signals(number).name}: finishing the step and saving."
        if number == signal.SIGINT:
            # A Python handler would have to wait for whatever the process is blocked in. A kernel must survive.
            signal.signal(number, signal.default_int_handler if in_notebook() else signal.SIG_DFL)
            message += " Interrupt again to exit at once."
        try:
            os.write(2, f"{message}\n".encode())  # print() is not safe inside a handler
        except OSError:
            return  # the terminal or pipe went with the same signal, and the save matters more


def leave(number: int) -> BaseException:
    """What the signal would have done, so that the code after `fit()` does not take the run for finished."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
