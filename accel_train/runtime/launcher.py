"""Noticing that the launcher has died. It then passes no signal on, and would leave its ranks holding the run's lock.

The package imports this first, so that a death while the datasets load is noticed too.
"""

import os
from pathlib import Path

_parents = {os.getpid(): os.getppid()}


def note_launcher() -> None:
    """For a process that was forked after the import."""
    _parents.setdefault(os.getpid(), os.getppid())


def has_died() -> bool:
    parent = os.getppid()
    return parent != _parents.get(os.getpid(), parent) and _is_launched()


def died_before_import() -> bool:
    """An orphan belongs to process 1, which in a container may also be a living launcher."""
    init = Path("/proc/1/cmdline")
    if not _is_launched() or os.getppid() != 1 or not os.access(init, os.R_OK):
        return False
    return not any(word in init.read_bytes() for word in (b"python", b"accelerate", b"torchrun"))


def _is_launched() -> bool:
    return "ACCELERATE_DYNAMO_MODE" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
