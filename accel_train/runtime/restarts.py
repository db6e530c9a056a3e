"""Meeting again after torchrun has restarted its workers.

Its store outlives them, so a new process group would read the addresses of the dead. Each attempt gets keys of its own.
"""

import os
import uuid
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from accelerate.utils import InitProcessGroupKwargs

_SCHEME, _QUEUE = "accel-train", "accel_train/attempts"


def restart_handlers() -> list[InitProcessGroupKwargs]:
    """The `kwargs_handlers` with which an Accelerator's processes meet again after the launcher has restarted them.

    Example:
        >>> import accel_train as at
        >>> at.restart_handlers()  # with no launcher; pass it as Accelerator(kwargs_handlers=...)
        []
    """
    is_launchers_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return [InitProcessGroupKwargs(init_method=f"{_SCHEME}://")] if is_launchers_store else []


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    store, rank, size = next(dist.rendezvous("env://", **options))
    attempt = _ask(store) if rank else _answer(store, size - 1)
    yield dist.PrefixStore(attempt, store), rank, size


def _answer(store: dist.Store, others: int) -> str:
    """The main process names the attempt, since the launchers of two machines may count their restarts differently.

    The dead may have left questions too, so only those count who send the name back.
    """
    attempt = uuid.uuid4().hex
    while others:
        if (message := store.queue_pop(_QUEUE).decode()) == attempt:
            others -= 1
        else:
            store.set(f"{_QUEUE}/{message}", attempt)
    return attempt


def _ask(store: dist.Store) -> str:
    store.queue_push(_QUEUE, question := uuid.uuid4().hex)
    store.queue_push(_QUEUE, attempt := store.get(f"{_QUEUE}/{question}").decode())
    return attempt


dist.register_rendezvous_handler(_SCHEME, _rendezvous)
