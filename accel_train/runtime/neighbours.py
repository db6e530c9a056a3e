"""A direct line between the processes of one machine, for the few numbers that they agree on at every step.

Gloo passes each message through two threads and round a ring, which can take longer than a small model's whole step.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, TypeVar

from accel_train.errors import RunError

T = TypeVar("T")
_SHORT_BYTES = 4096  # which any socket takes without waiting for its reader
Gather = Callable[[Any], list[Any]]


class Neighbours:
    """The main process has a socket to each of the others, by rank, and each of those has one to the main process."""

    def __init__(self, connections: list[Connection], rank: int) -> None:
        self._connections, self._rank = connections, rank
        os.register_at_fork(after_in_child=self._close)  # or a loader's worker would keep a dead process's line open

    def gather(self, value: T, timeout_s: float | None) -> list[T]:
        """Every process's value, by rank. Every process must call this."""
        try:
            messages = (self._ask if self._rank else self._answer)(pickle.dumps(value), timeout_s)
        except (EOFError, OSError) as error:
            self._close()  # which tells the rest
            what = f"has not come in {timeout_s} s" if isinstance(error, TimeoutError) else "has ended"
            raise RunError(f"another process {what}. Look for its error, and run the same command again.") from error
        return [value if rank == self._rank else pickle.loads(message) for rank, message in enumerate(messages)]

    def _ask(self, own: bytes, timeout_s: float | None) -> list[bytes]:
        [main] = self._connections
        main.send_bytes(own)
        _first_to_speak([main], timeout_s)
        return pickle.loads(main.recv_bytes())

    def _answer(self, own: bytes, timeout_s: float | None) -> list[bytes]:
        """The slowest process sets the pace, so a short answer is waiting for it before it asks."""
        messages = dict.fromkeys(self._connections, b"")
        silent, unanswered = list(messages), list(messages)
        while silent:
            if len(silent) == 1 and len(answer := pickle.dumps([own, *messages.values()])) < _SHORT_BYTES:
                silent[0].send_bytes(answer)
                unanswered.remove(silent[0])
            connection = _first_to_speak(silent, timeout_s)
            messages[connection] = connection.recv_bytes()
            silent.remove(connection)
        for connection in unanswered:
            connection.send([own, *messages.values()])
        return [own, *messages.values()]

    def _close(self) -> None:
        for connection in self._connections:
            connection.close()


def _first_to_speak(connections: list[Connection], timeout_s: float | None) -> Connection:
    arrivals = select.poll()
    for connection in connections:
        arrivals.register(connection, select.POLLIN)
    if not (ready := dict(arrivals.poll(None if timeout_s is None else 1000 * timeout_s))):
        raise TimeoutError
    return next(connection for connection in connections if connection.fileno() in ready)


def connect(rank: int, count: int, gather: Gather) -> Neighbours | None:
    """None unless every process can reach a socket file of the main one's. Every process must call this."""
    with contextlib.ExitStack() as stack:
        listener, own = None, None
        if rank == 0:
            with contextlib.suppress(OSError):  # the temporary folder is unwritable, or its path too long
                address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "line")
                listener = stack.enter_context(Listener(address, "AF_UNIX", backlog=count))
        if (address := gather(listener and listener.address)[0]) and rank != 0:
            with contextlib.suppress(OSError):  # it is on another machine, or in another container
                own = Client(address, "AF_UNIX")
        if not all(gather(bool(listener or own))):
            return None
        if listener is not None:
            accepted = [listener.accept() for _ in range(count - 1)]
            return Neighbours(sorted(accepted, key=lambda connection: connection.recv()), rank)
        assert own is not None
        own.send(rank)
        return Neighbours([own], rank)
