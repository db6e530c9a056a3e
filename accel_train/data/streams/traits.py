"""What a stream promises: by the config's `stream_splits`, by a stored run, or by the library that it comes from."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from accel_train.config.describing import JsonObject
from accel_train.errors import InputError


class Traits(NamedTuple):
    """Whether each process, and each worker, gets a share of its own. None stands for unknown."""

    splits_by_process: bool | None
    splits_by_worker: bool | None
    uses_state: bool


def find_traits(stream: object, declared: str | None, saved: JsonObject, processes: int, workers: int) -> Traits:
    """Refuses a stream whose split matters and is unknown. `saved` is the data state of the run that is continued."""
    by_process, by_worker = _known_splits(stream, processes)
    uses_state = has_state(stream) and not _has_shuffle_buffer(stream)
    if stored := saved.get("traits"):
        uses_state = stored["uses_state"]
        by_worker = bool(stored["splits_by_worker"])  # a run keeps its number of readers
        if saved["processes"] == processes or by_process is None:
            by_process = stored["splits_by_process"]
    if declared is not None:
        return Traits(declared in ("processes", "both"), declared in ("workers", "both"), uses_state)
    for splits, count, readers in [(by_process, processes, "processes"), (by_worker, workers, "workers")]:
        if splits is None and count > 1:
            raise InputError(
                f"cannot tell whether this {type(stream).__name__} gives each of the {count} {readers} a share of its "
                "own, so samples might be seen twice or never. Set stream_splits to say among whom it divides them by "
                "itself: none, processes, workers or both."
            )
    return Traits(by_process, by_worker, uses_state)


def _known_splits(stream: Any, processes: int) -> tuple[bool | None, bool | None]:
    """By process and by worker. A split is never ruled out, as a script may give each process other files."""
    if comes_from("datasets", stream):
        node = getattr(stream, "_distributed", None)  # no public name shows split_dataset_by_node
        return (node is not None and node.world_size == processes) or None, True
    if comes_from("webdataset", stream):
        stages = {getattr(stage, "__name__", type(stage).__name__) for stage in getattr(stream, "pipeline", ())}
        if stages & {"ResampledShards", "ResampledShardList"}:  # each reader draws its own files
            return True, True
        return "split_by_node" in stages or None, "split_by_worker" in stages or None
    if comes_from("litdata", stream):
        return hasattr(stream, "distributed_env") or None, True
    return None, None


def _has_shuffle_buffer(stream: object) -> bool:
    """Hugging Face leaves its shuffle buffer out of the state."""

    def shuffles(stage: object) -> bool:
        inner = getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]
        return "BufferShuffled" in type(stage).__name__ or any(shuffles(each) for each in inner if each is not None)

    return shuffles(getattr(stream, "_ex_iterable", None))  # neither a public name nor state_dict() shows the buffer


def is_one_shot(stream: object) -> bool:
    """A fork would copy such an iterator, and not move it on. Some datasets are their own iterator, but begin anew."""
    return isinstance(stream, Iterator) and not isinstance(stream, IterableDataset)


def refresh_rank(stream: Any) -> None:
    """A litdata stream that was built before the processes met takes each for the first, so all get one share."""
    if hasattr(getattr(stream, "distributed_env", None), "detect"):
        stream.distributed_env = stream.distributed_env.detect()


def has_state(stream: object) -> bool:
    """litdata's `state_dict` wants to be told of its own loader, and so cannot be used."""
    if not all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict")):
        return False
    parameters = inspect.signature(stream.state_dict).parameters.values()  # type: ignore[attr-defined]
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def comes_from(library: str, stream: object) -> bool:
    return any(cls.__module__.partition(".")[0] == library for cls in type(stream).__mro__)
