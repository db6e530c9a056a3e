"""A direct line between the processes of one machine, for the few numbers that they agree on at every step.

Gloo passes each message through two threads and round a ring, which can take longer than a small model's whole step.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, TypeVar

from accel_train.errors import RunError

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]


class Neighbours:
    """The main process has a socket to each of the others, by rank, and each of those has one to the main process."""

    def __init__(self, connections: list[Connection], is_main: bool) -> None:
        self._connections, self._is_main = connections, is_main
        os.register_at_fork(after_in_child=self._close)  # or a loader's worker would keep a dead process's line open

    def gather(self, value: T, timeout_s: float | None) -> list[T]:
        """Every process's value, by rank. Every process must call this."""
        try:
            if not self._is_main:
                self._connections[0].send_bytes(pickle.dumps(value))
                return _receive(self._connections[0], timeout_s)
            values = [value, *(_receive(connection, timeout_s) for connection in self._connections)]
            message = pickle.dumps(values)
            for connection in self._connections:
                connection.send_bytes(message)
            return values
        except (EOFError, OSError) as error:
            self._close()  # which tells the rest
            what = f"has not come in {timeout_s} s" if isinstance(error, TimeoutError) else "has ended"
            raise RunError(f"another process {what}. Look for its error, and run the same command again.") from error

    def _close(self) -> None:
        for connection in self._connections:
            connection.close()


def _receive(connection: Connection, timeout_s: float | None) -> Any:
    if timeout_s is not None and not connection.poll(timeout_s):
        raise TimeoutError
    return pickle.loads(connection.recv_bytes())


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
            return Neighbours(sorted(accepted, key=lambda connection: connection.recv()), is_main=True)
        assert own is not None
        own.send(rank)
        return Neighbours([own], is_main=False)
