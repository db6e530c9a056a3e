"""The thread that uploads, and tries again for as long as the run lasts."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from accel_train.checkpoint.format import Vanished
from accel_train.checkpoint.remote.uploading import Replaced, Retention, Uploader
from accel_train.errors import RunError
from accel_train.runtime.console import say, warn
from accel_train.runtime.stores import Store

POLL_EVERY_S = 20.0
"""How often the log is uploaded and the owner looked up, while no checkpoint comes."""

MAX_DELAY_S = 30.0
_SAY_AFTER_S = 5.0
_WARN_EVERY_S = 600.0
GIVE_UP_AFTER_S = 600.0
"""How long the last save waits for a store that only fails."""


class Courier:
    """Requests are numbered, and one round of uploads serves all that came before it began."""

    def __init__(self, uploader: Uploader, store: Store, folder: Path) -> None:
        self._uploader, self._store, self._folder = uploader, store, folder
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._retention: Retention | None = None
        self._failure: str | None = None  # of the latest round
        self._failing_since = self._warned = 0.0
        self._fatal: RunError | None = None
        self._is_stopped = False
        threading.Thread(target=self._work, name="uploader", daemon=True).start()

    def send(self, retention: Retention | None = None) -> None:
        with self._changed:
            self._asked += 1
            self._retention = retention or self._retention
            self._changed.notify_all()

    def check(self) -> None:
        """Raise if another job has the run."""
        if self._fatal is not None:
            raise self._fatal

    def wait(self) -> None:
        """Until all that was asked for is in the store."""
        start, has_said = time.monotonic(), False
        with self._changed:
            while self._served < self._asked and self._fatal is None:
                self._changed.wait(0.2)
                now = time.monotonic()
                if now - start > _SAY_AFTER_S and not has_said:
                    say(f"waiting for the upload to {self._store.shown}")
                    has_said = True
                if self._failure and now - max(start, self._failing_since) > GIVE_UP_AFTER_S:
                    self._fatal = RunError(
                        f"could not upload to {self._store.shown} ({self._failure}). The run is safe in "
                        f"{self._folder}, and the same command on this machine uploads it."
                    )
        self.check()

    def wait_after(self, error: BaseException) -> None:
        """`wait`, where another error is already on its way to the user."""
        try:
            self.wait()
        except RunError as second_error:
            if second_error is not error:
                warn(str(second_error))

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def _work(self) -> None:
        delay_s = 0.0
        while self._fatal is None:
            with self._changed:
                self._changed.wait_for(self._has_work, POLL_EVERY_S)
                self._changed.wait_for(lambda: self._is_stopped, delay_s)
                if self._is_stopped:
                    return
                asked, retention = self._asked, self._retention
            if asked:
                has_failed = not self._serve(asked, retention)
                delay_s = min(2 * delay_s + 0.1, MAX_DELAY_S) if has_failed else 0.0

    def _has_work(self) -> bool:
        return self._is_stopped or self._served < self._asked

    def _serve(self, asked: int, retention: Retention | None) -> bool:
        try:
            self._uploader.catch_up(retention, has_newer=lambda: self._asked > asked)
        except Replaced as error:
            self._fatal = error
        except Vanished:  # the run has saved again, and pruned what was to be sent
            return False
        except Exception as error:  # each store raises the errors of its own client
            cause = self._store.cause(error)
            now = time.monotonic()
            if self._failure is None:
                self._failing_since = now
            if self._failure is None or now - self._warned > _WARN_EVERY_S:
                self._warned = now
                warn(f"an upload to {self._store.shown} failed, and is tried again while training goes on ({cause})")
            self._failure = cause
            return False
        else:
            if self._failure is not None:
                say(f"uploads to {self._store.shown} work again")
            self._failure, self._served = None, asked
        with self._changed:
            self._changed.notify_all()
        return True
