"""Which run of this process left a module's weights as they are, for when a notebook's cell is run again."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.manifest import Origin
from accel_train.checkpoint.opening import choose_folder
from accel_train.config import changes
from accel_train.config.describing import JsonObject, digest
from accel_train.config.settings import TrainConfig
from accel_train.data.datasets import describe_dataset
from accel_train.runtime.sharding import is_sharded

if TYPE_CHECKING:
    from accel_train.train.state import TrainState

_SAMPLES = 64  # of each parameter's values, which tell whether it has been written to

Fingerprints = dict[nn.Module, str]


class _Mark(NamedTuple):
    """`request` has the settings of a run that chose its own folder and can be continued."""

    fingerprint: str
    origin: Origin
    request: JsonObject | None


# By submodule, as a new Task may be built around a trained network.
_marks: WeakKeyDictionary[nn.Module, _Mark] = WeakKeyDictionary()


class Lineage:
    """A Trainer's link to the Trainers that had its Task before it, and to those that will have it next."""

    def __init__(self, task: nn.Module, train_data: Any, config: TrainConfig) -> None:
        self._task, self._run_dir = task, config.run_dir
        self._request = None if config.run_dir else changes.settings(config, task, describe_dataset(train_data), [])

    def choose_folder(self) -> Path | str:
        """With no `run_dir`, an unfinished run goes on if it had these settings, and the Task is as it left it."""
        same = (mark.origin.run for mark in _valid_marks(self._task) if mark.request and mark.request == self._request)
        run_dir = self._run_dir or next((run for run in same if RunFolder(Path(run)).checkpoints()), None)
        return choose_folder(run_dir, type(self._task).__name__.lower())

    def fingerprints(self) -> Fingerprints:
        """Of each submodule's own parameters."""
        return {module: found for module in self._task.modules() if (found := _fingerprint(module))}

    def note_training(self, before: Fingerprints, folder: RunFolder, state: TrainState) -> None:
        """Call this when a start ends. What the run has not changed keeps its mark, or stays without one."""
        origin = Origin(str(folder), state.step, changes=[], is_branch=False)
        request = None if state.is_finished and not state.owes_evaluation else self._request
        for module, now in self.fingerprints().items() if state.step else ():
            if now != before.get(module) or (module in _marks and _marks[module].origin.run == origin.run):
                _marks[module] = _Mark(now, origin, request)


def note_loading(task: nn.Module, checkpoint: Path, step: int) -> None:
    """The Task has been given a checkpoint's weights."""
    run = checkpoint.parents[1] if checkpoint.parent.name == "checkpoints" else checkpoint
    origin = Origin(str(run), step, changes=[], is_branch=False)
    _marks.update({module: _Mark(found, origin, None) for module in task.modules() if (found := _fingerprint(module))})


def origin_of(task: nn.Module) -> Origin | None:
    """The run that trained what is about to train, unless its weights have been replaced since."""
    return next((mark.origin for mark in _valid_marks(task)), None)


def _valid_marks(task: nn.Module) -> Iterator[_Mark]:
    for module in task.modules():
        trains = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        if trains and (mark := _marks.get(module)) and mark.fingerprint == _fingerprint(module):
            yield mark


def _fingerprint(module: nn.Module) -> str:
    return "".join(digest(_sample(own)) for own in module.parameters(recurse=False) if _has_values(own))


def _has_values(tensor: Tensor) -> bool:
    is_absent = nn.parameter.is_lazy(tensor) or tensor.is_meta or is_sharded(tensor)
    return not is_absent and tensor.layout == torch.strided and tensor.is_floating_point()


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLES + 1].contiguous()
