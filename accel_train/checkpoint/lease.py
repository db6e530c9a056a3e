"""A lock for places that have none, such as an object store: a file that its holder keeps changing."""

from __future__ import annotations

import contextlib
import io
import itertools
import threading
import time
import uuid
from collections.abc import Iterator

from accel_train.errors import InputError
from accel_train.runtime.console import say
from accel_train.runtime.stores import Store

LEASE = ".accel_train.lease"
RENEW_EVERY_S = 5.0
EXPIRES_AFTER_S = 30.0
"""A lease that is seen not to change for this long is a dead job's. No two clocks are ever compared."""

_RELEASE_WITHIN_S = 10.0


class Lease:
    """The file holds its holder's `token`, and a count.

    A job that is suspended for long loses its lease. So whoever writes under one must look for a successor too.
    """

    def __init__(self, store: Store) -> None:
        self.token = uuid.uuid4().hex.encode()
        self.is_lost = False
        self._store, self._count = store, itertools.count()

    @contextlib.contextmanager
    def held(self, dead_token: bytes | None = None) -> Iterator[None]:
        """Refuses if a live job holds it. That of `dead_token` is known to have ended."""
        self._outwait_holder(dead_token)
        self._store.retrying("write to", self._write)
        has_ended = threading.Event()
        renewing = threading.Thread(target=self._renew_until, args=[has_ended], name="lease", daemon=True)
        renewing.start()
        try:
            yield
        finally:
            has_ended.set()
            renewing.join(_RELEASE_WITHIN_S)

    def _outwait_holder(self, dead_token: bytes | None) -> None:
        first = self._store.retrying("read", self._read)
        if first is None or _token_in(first) == dead_token:
            return
        say(f"another job has had {self._store.shown}: waiting up to {EXPIRES_AFTER_S:.0f} s to see if it is alive")
        deadline = time.monotonic() + EXPIRES_AFTER_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_EVERY_S / 5)
            if (latest := self._store.retrying("read", self._read)) is None:
                return
            if latest != first:
                raise InputError(
                    f"{self._store.shown} is locked: another run is already using it. Stop that one, or choose "
                    "another run_dir."
                )

    def _renew_until(self, has_ended: threading.Event) -> None:
        is_last = False
        while not is_last:
            is_last = has_ended.wait(RENEW_EVERY_S)
            with contextlib.suppress(Exception):  # it then only expires. The run's own writes tell of the outage
                self.is_lost = _token_in(self._read() or self.token) != self.token
                if self.is_lost:
                    continue
                if is_last:
                    self._store.delete(LEASE)
                else:
                    self._write()

    def _read(self) -> bytes | None:
        return self._store.read(LEASE)

    def _write(self) -> None:
        self._store.upload(LEASE, io.BytesIO(b"%s %d" % (self.token, next(self._count))))


def _token_in(lease: bytes) -> bytes:
    return lease.partition(b" ")[0]
