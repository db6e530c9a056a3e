"""Finding out how a stream behaves, from its first samples. They are read in workers, so it is not used up."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from accel_train.data.loader import Workers
from accel_train.data.streams.cursor import Cursor, Lap, Mark, comes_from, digest_sample, has_state
from accel_train.data.streams.readers import worker_number
from accel_train.errors import InputError
from accel_train.runtime.compat import has_shuffle_buffer
from accel_train.runtime.console import warn
from accel_train.runtime.distributed import Distributed

_HEAD = 32  # samples, before the state is taken and again after it


class Traits(NamedTuple):
    """None stands for unknown."""

    splits_by_process: bool | None
    splits_by_worker: bool | None
    is_repeatable: bool | None
    uses_state: bool


class _Head(NamedTuple):
    before: list[str]
    mark: Mark
    after: list[str]

    @property
    def digests(self) -> list[str]:
        return self.before + self.after


class _Heads(IterableDataset):
    """All readers get the same noise here, so that only a split can make their samples differ."""

    def __init__(self, stream: Iterable[Any], seed: int, marks: list[Mark] | None) -> None:
        self.stream, self.lap, self.marks = stream, Lap(seed, 0, (), has_state(stream)), marks

    def __iter__(self) -> Iterator[_Head]:
        cursor = Cursor(self.stream, self.lap, self.marks[worker_number()] if self.marks else Mark())
        before = [] if self.marks else list(map(digest_sample, cursor.take(_HEAD)))
        mark = cursor.mark
        yield _Head(before, mark, list(map(digest_sample, cursor.take(_HEAD))))


def is_one_shot(stream: object) -> bool:
    """A fork would copy such an iterator, and not move it on. Some datasets are their own iterator, but begin anew."""
    return isinstance(stream, Iterator) and not isinstance(stream, IterableDataset)


def tell_rank(stream: Any, distributed: Distributed) -> None:
    """A litdata stream that was built before the processes met takes each for the first, so all get one share."""
    if hasattr(getattr(stream, "distributed_env", None), "detect") and distributed.world_size > 1:
        stream.distributed_env = stream.distributed_env.detect()


def find_traits(
    stream: Iterable[Any], declared: str | None, seed: int, workers: int, distributed: Distributed
) -> Traits:
    """`declared` is the config's `stream_splits`. Every process must call this, and gets the same answer."""
    if declared is not None:
        return Traits(declared in ("processes", "both"), declared in ("workers", "both"), None, _may_use_state(stream))
    can_look = not is_one_shot(stream) and (workers > 0 or sys.platform == "linux")  # which forks
    has_question = distributed.world_size > 1 or workers > 1 or has_state(stream)
    traits = (
        _look(stream, seed, max(workers, 1), distributed)
        if can_look and has_question
        else Traits(None, None, None, _may_use_state(stream))
    )
    if traits.splits_by_process is None and _is_webdataset_with("split_by_node", stream):
        traits = traits._replace(splits_by_process=True)
    if traits.splits_by_worker is None and _is_webdataset_with("split_by_worker", stream):
        traits = traits._replace(splits_by_worker=True)
    if traits.splits_by_process is None and distributed.world_size > 1:
        raise InputError(
            f"cannot tell whether this {type(stream).__name__} gives each process a share of its own, so samples might "
            "be seen twice or never. Set stream_splits to processes or both if it does, and to none or workers if not."
        )
    return traits


def _look(stream: Iterable[Any], seed: int, workers: int, distributed: Distributed) -> Traits:
    def heads(marks: list[Mark] | None = None) -> list[_Head]:
        pool = Workers(_Heads(stream, seed, marks), None, workers)
        try:
            return list(pool.results)
        finally:
            pool.close()

    def resumes_alike(first: list[_Head]) -> bool:
        try:
            resumed = heads([head.mark for head in first])
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2]  # the last line of the worker's traceback
            warn(f"the stream could not load its own state ({reason})")
            return False
        return all(a.after == b.after for a, b in zip(first, resumed, strict=True) if a.mark.at)

    def look_here() -> _Look:
        first, second = heads(), heads()
        digests = [head.digests for head in first]
        is_repeatable = digests == [head.digests for head in second]
        uses_state = _may_use_state(stream)
        if uses_state and is_repeatable:  # a shuffle buffer, for one, is often left out of the state
            uses_state = resumes_alike(first)
        return _Look(digests, is_repeatable, uses_state)

    looks = distributed.together(look_here)
    uses_state = all(look.uses_state for look in looks)
    if not all(look.is_repeatable for look in looks):
        return Traits(None, None, False, uses_state)
    by_process = _are_shares([list(itertools.chain(*look.by_worker)) for look in looks])
    by_worker = {_are_shares(look.by_worker) for look in looks if any(look.by_worker)}
    return Traits(by_process, by_worker.pop() if len(by_worker) == 1 else None, True, uses_state)


class _Look(NamedTuple):
    by_worker: list[list[str]]
    is_repeatable: bool
    uses_state: bool


def _are_shares(heads: list[list[str]]) -> bool | None:
    """True if readers get different samples, False if they get the same, and None if it is neither."""
    if len(heads) == 1:
        return None
    if all(head == heads[0] for head in heads):
        return False
    return True if sum(len(set(head)) for head in heads) == len(set().union(*heads)) else None


def _may_use_state(stream: object) -> bool:
    """Hugging Face leaves its shuffle buffer out of the state, which the first samples do not always show."""
    return has_state(stream) and not has_shuffle_buffer(stream)


def _is_webdataset_with(splitter: str, stream: object) -> bool:
    """Its shuffles are unseeded by default, so its stages have to tell. Resampled shards need no split."""
    if not comes_from("webdataset", stream):
        return False
    names = {getattr(stage, "__name__", type(stage).__name__) for stage in getattr(stream, "pipeline", ())}
    return not names.isdisjoint({splitter, "ResampledShards", "ResampledShardList"})
