"""Signals that ask a run to finish its step, save and exit."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any, Self

from accel_train.runtime.console import in_notebook


class Signals:
    """While entered, notes SIGTERM, SIGUSR1 and Ctrl-C. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self._received = 0
        is_launched = os.environ.keys() & {"TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_MODE"}
        self._launcher = os.getppid() if is_launched else None
        self._earlier: dict[int, Any] = {}

    def poll(self) -> int:
        """The signal that has arrived, or 0. A launcher that dies passes nothing on, so its death counts as SIGTERM."""
        return self._received or (signal.SIGTERM if self._launcher and os.getppid() != self._launcher else 0)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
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
