"""Saving and loading from anybody's own loop."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.checkpoint import format
from accel_train.checkpoint.encoding import decode, encode
from accel_train.checkpoint.folder import Retention
from accel_train.checkpoint.format import EXTRA, MODEL, OPTIMIZER, Contents
from accel_train.checkpoint.manifest import SavedOptimizer
from accel_train.checkpoint.opening import folder_to_read, folder_to_write
from accel_train.checkpoint.optimizers import parameter_names, restore_optimizer
from accel_train.checkpoint.shards import open_tensors
from accel_train.checkpoint.state import collect, restore_module
from accel_train.checkpoint.store import RunStore
from accel_train.config.describing import digest
from accel_train.config.optimizers import MAIN
from accel_train.errors import InputError, abridged, suggest
from accel_train.optim.state import Fields
from accel_train.optim.wrappers import layers, unprepared
from accel_train.runtime.console import warn
from accel_train.runtime.distributed import for_others
from accel_train.runtime.joined import refuse_unjoined
from accel_train.runtime.sharding import mesh_of

Optimizers = Optimizer | Mapping[str, Optimizer] | Sequence[Optimizer] | None


@dataclass
class _Background:
    """The store of this process's last background save. It is kept, so that its buffers are used again."""

    store: RunStore | None = None
    is_awaited: bool = True  # whether all processes know that the last save has ended

    def wait(self) -> None:
        if self.store is not None:
            self.store.wait()


_background = _Background()
atexit.register(_background.wait)  # the thread has ended by then, but nobody has heard of its error
os.register_at_fork(after_in_child=lambda: vars(_background).update(vars(_Background())))  # which may be another rank


def save_checkpoint(
    run_dir: str | os.PathLike[str],
    module: nn.Module,
    optimizer: Optimizers = None,
    *,
    step: int,
    extra: Any = None,
    keep: int | None = None,
    background: bool = False,
) -> Path:
    """Write `run_dir/checkpoints/step-<step>` so that a kill at any moment loses nothing, and return its path.

    Every process must call this. Non-finite weights are refused. An error is raised on all of them.

    Args:
        run_dir: the run's folder, which may hold your own files too. With a URL, the upload is waited for.
        module: any module, wrapped or not. Put several networks in one `nn.ModuleDict`.
        optimizer: one over the module's parameters, or a dict or list of them. State is stored by parameter name.
        step: the number of finished steps. It must be later than any in the folder.
        extra: any nesting of plain values and tensors, such as a GradScaler's state dict. Each process's is kept.
        keep: how many of the newest checkpoints remain. Default: all.
        background: return once the state is copied, and write on a thread. See `wait_for_checkpoint`.

    Example:
        >>> import torch, accel_train as at
        >>> net = torch.nn.Linear(2, 1)
        >>> at.save_checkpoint("runs/mine", net, torch.optim.AdamW(net.parameters()), step=100, keep=2).name
        'step-00000100'
    """
    if step < 0 or (keep is not None and keep < 1):
        raise InputError(f"step must be 0 or more and keep 1 or more, not {step} and {keep}")
    refuse_unjoined(may_join_later=False)
    if not _background.is_awaited:
        wait_for_checkpoint()
    store = RunStore(folder_to_write(run_dir), buffers=_background.store.buffers if _background.store else None)
    extras = _differing_extras(extra)
    with _sharing_failure():
        contents = collect(module, _by_name(optimizer), step, extra if extras is None else extras)
        contents.manifest = dataclasses.replace(contents.manifest, extra_is_by_rank=extras is not None)
        store.append(contents, Retention(keep), background=background)
    if background:
        _background.store, _background.is_awaited = store, False
    return store.folder.checkpoint(step)


def _differing_extras(extra: Any) -> list[Any] | None:
    """None if all processes have the same. Otherwise each one's, on the main process, which writes them."""
    if not _is_distributed():
        return None
    tensors: dict[str, Tensor] = {}
    with _sharing_failure():
        encoded = encode(extra, "extra", tensors)
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        mine = digest([encoded, [(tensor.dtype, digest(tensor)) for tensor in tensors.values()]])
    every: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(every, mine)
    if len(set(every)) == 1:
        return None
    dist.gather_object(decode(encoded, tensors), every if dist.get_rank() == 0 else None)
    return every


def wait_for_checkpoint() -> None:
    """Return once a `save_checkpoint(..., background=True)` is on the disk, or raise its error.

    Every process must call this. The next save and the end of the program wait too, as does a load on one process.

    Example:
        >>> import torch, accel_train as at
        >>> path = at.save_checkpoint("runs/mine", torch.nn.Linear(2, 1), step=100, background=True)
        >>> at.wait_for_checkpoint()
        >>> path.is_dir()
        True
    """
    _background.is_awaited = True
    with _sharing_failure():
        _background.wait()


@contextlib.contextmanager
def _sharing_failure() -> Iterator[None]:
    """Every process leaves the block once all have, and raises if one has failed."""
    if not _is_distributed():
        yield
        return
    failures: list[Any] = [None] * dist.get_world_size()
    try:
        yield
    except Exception as error:
        dist.all_gather_object(failures, for_others(error, dist.get_rank()))
        raise
    dist.all_gather_object(failures, None)
    for failure in filter(None, failures):
        raise failure


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Loaded:
    """What `load_checkpoint` found. `extras` has each saving process's `extra`, or one entry if they were all equal."""

    step: int
    extras: list[Any]
    path: Path | None

    @property
    def extra(self) -> Any:
        """What this process saved."""
        if len(self.extras) == 1:
            return self.extras[0]
        count = dist.get_world_size() if _is_distributed() else 1
        if count != len(self.extras):
            raise InputError(
                f"{self.path} holds a different `extra` for each of {len(self.extras)} processes, but there are now "
                f"{count}. Use as many as before, or choose from `extras`, which lists them by rank."
            )
        return self.extras[dist.get_rank()]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.step, self.extra, self.path))


def load_checkpoint(
    path: str | os.PathLike[str],
    module: nn.Module,
    optimizer: Optimizers = None,
    *,
    missing_ok: bool = False,
    resize: bool = False,
) -> Loaded:
    """Restore a checkpoint, or a run's newest whole one, and return its `step`, `extra` and `path`.

    Args:
        path: a run's folder, or one of its checkpoints.
        module: receives the weights, by name. If they do not fit, nothing is changed.
        optimizer: receives its state and its groups' settings. Give several by name, or as a list in the saved order.
        missing_ok: give step 0 for a run that has never saved. One whose checkpoints are all damaged is still an error.
        resize: let parameters and buffers take their saved shapes. Load before `accelerator.prepare`.

    Example:
        >>> import torch, accel_train as at
        >>> net = torch.nn.Linear(2, 1)
        >>> at.load_checkpoint("runs/mine", net, missing_ok=True).step
        0
        >>> _ = at.save_checkpoint("runs/mine", net, step=100, extra={"epoch": 3})
        >>> at.load_checkpoint("runs/mine", net).extra
        {'epoch': 3}
    """
    refuse_unjoined()
    if _is_distributed() and not _background.is_awaited:
        raise InputError("a background save may still be under way. Call wait_for_checkpoint() on every process first.")
    _background.wait()
    folder, is_one = folder_to_read(path), format.is_checkpoint(Path(path).expanduser())
    if missing_ok and not is_one and not folder.checkpoints() and not folder.set_aside():
        return Loaded(0, [None], None)
    contents = open_tensors(path, [MODEL, EXTRA, *[OPTIMIZER] * (optimizer is not None)], mesh_of(module))
    manifest, saved = contents.manifest, contents.manifest.every_optimizer
    optimizers = _by_name(optimizer, list(saved))
    for name, each in optimizers.items():
        _check_kind(contents, name, each)
        parameter_names(module, each)  # which refuses an optimizer of another module
    if resize and any(isinstance(each, nn.parallel.DistributedDataParallel) for each in module.modules()):
        raise InputError("DDP has noted the parameters' shapes. With resize, load before accelerator.prepare.")
    warnings = restore_module(contents, module, resize=resize)
    tensors = contents.tensors[OPTIMIZER] | contents.tensors[EXTRA]
    for name, each in optimizers.items():
        _split_as_saved(each, saved[name], module)
        warnings += restore_optimizer(saved[name], tensors, module, each, Fields.ALL)
    if optimizers and (unused := [name for name in saved if name not in optimizers]):
        warnings.append(f"{contents.path} also holds the optimizers {abridged(unused)}, which were not asked for")
    for warning in warnings:
        warn(warning)
    extra = decode(manifest.extra, contents.tensors[EXTRA])
    return Loaded(manifest.step, extra if manifest.extra_is_by_rank else [extra], contents.path)


def _split_as_saved(optimizer: Optimizer, saved: SavedOptimizer, module: nn.Module) -> None:
    """A group has one `lr_scale`. Divide any whose parameters were saved with several, so each gets its own back."""
    names, groups = parameter_names(module, optimizer), []
    scales = {name: repr(group.fields.get("lr_scale")) for group in saved.groups for name in group.names}
    for group in optimizer.param_groups:
        own = [scales.get(names[parameter]) for parameter in group["params"]]
        if len(set(own) - {None}) < 2:
            groups.append(group)
            continue
        for scale in dict.fromkeys(own):
            members = {key: group[key] for key in ("params", "param_names") if key in group}
            groups.append(
                group | {key: list(compress(each, [s == scale for s in own])) for key, each in members.items()}
            )
    optimizer.param_groups[:] = groups


def _by_name(given: Optimizers, saved_names: Sequence[str] = ()) -> dict[str, Optimizer]:
    """One optimizer is the main one, and so is the first of a list. A list takes the saved names in their order."""
    if isinstance(given, Mapping):
        return {str(name): unprepared(optimizer) for name, optimizer in given.items()}
    listed = [] if given is None else given if isinstance(given, Sequence) else [given]
    names = [*saved_names] or [MAIN]
    names += map(str, range(len(names), len(listed)))
    return {name: unprepared(optimizer) for name, optimizer in zip(names, listed, strict=False)}


def _check_kind(contents: Contents, name: str, optimizer: Optimizer) -> None:
    saved, kinds = contents.manifest.every_optimizer, [type(layer).__name__ for layer in layers(optimizer)]
    if saved and name not in saved:
        raise InputError(f"{contents.path} holds no optimizer {name!r}. {suggest(name, saved)}")
    if not saved or saved[name].kind not in kinds:
        kind = saved[name].kind if saved else "no optimizer"
        raise InputError(f"{contents.path} holds the state of {kind}, not of {kinds[0]}. Load it without.")
