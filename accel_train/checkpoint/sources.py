"""Reading weights from wherever they are: our runs, safetensors files and shards, the Hub, and torch's pickles."""

from __future__ import annotations

import argparse
import collections
import json
import os
import pathlib
import re
import zipfile
from collections.abc import Container, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from accel_train.checkpoint import format
from accel_train.checkpoint.encoding import with_parts_joined
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.left_out import LeftOut
from accel_train.checkpoint.shards import open_tensors
from accel_train.checkpoint.state import module_state
from accel_train.errors import InputError, abridged
from accel_train.runtime.console import warn
from accel_train.runtime.names import WRAPPER_SEGMENTS
from accel_train.runtime.stores import is_url

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HUB_CONFIG = "config.json"
WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "module")


def read_weights(source: str | os.PathLike[str], prefix: str = "", mesh: DeviceMesh | None = None) -> dict[str, Any]:
    """A state dict by the names that it was saved under. `prefix` may choose among several in a pickle.

    A tensor that a checkpoint of ours has left out is a `LeftOut`. One that it has in shards is sharded among `mesh`.
    """
    path = Path(source).expanduser()
    if is_url(os.fspath(source)) or (path.is_dir() and (format.is_checkpoint(path) or RunFolder(path).is_run())):
        contents = open_tensors(source, [format.MODEL], mesh)
        return module_state(contents) | {name: LeftOut(known) for name, known in contents.manifest.left_out.items()}
    if path.is_dir():
        candidates = [path / name for name in _WEIGHT_FILES if (path / name).exists()][:1]
        candidates = candidates or sorted(path.glob("*.index.json")) or sorted(path.glob("*.safetensors"))
        if len(candidates) != 1:
            raise InputError(f"{source} is not a run, and has no {_WEIGHT_FILES[0]}. Name the file of weights itself.")
        path = candidates[0]
    elif not path.exists():
        return _from_hub(source)
    elif format.step_of(path.parent) is not None and (path.parent / format.MANIFEST).exists():
        _check_is_whole(path)
    if path.name.endswith(".index.json"):
        return {name: tensor for shard in _shards(path) for name, tensor in _read_file(path.parent / shard).items()}
    return _read_file(path, prefix)


def _check_is_whole(file: Path) -> None:
    if format.verify(file.parent).manifest.shards:
        raise InputError(f"{file} holds only a part of a sharded checkpoint. Give its folder, {file.parent}.")


def read_stated(source: str | os.PathLike[str]) -> dict[str, Any]:
    """What a source that `read_weights` has read says of its model: a Hub model's config.json, or a pickle's `args`."""
    path = Path(source).expanduser()
    if is_url(os.fspath(source)):
        return {}
    if not path.exists():
        return _stated_on_hub(os.fspath(source))
    if path.is_dir() or path.name in _WEIGHT_FILES:
        file = (path if path.is_dir() else path.parent) / _HUB_CONFIG
        if file.is_file():
            return _read_config(file)
    if path.is_dir() or path.suffix == ".json" or _is_safetensors(path):
        return {}
    arguments = read_pickle(path).get("args")
    if isinstance(arguments, argparse.Namespace):
        return vars(arguments)
    return dict(arguments) if isinstance(arguments, Mapping) else {}


def _stated_on_hub(name: str) -> dict[str, Any]:
    import huggingface_hub

    try:
        file = huggingface_hub.hf_hub_download(name, _HUB_CONFIG)
    except Exception as error:  # the client raises the errors of whichever HTTP library it uses
        warn(f"the Hub gave no {_HUB_CONFIG} for {name} ({type(error).__name__}), so only shapes are checked")
        return {}
    return _read_config(Path(file))


def _read_config(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{file} is not JSON ({error}). Download it again, or remove it.") from error
    if not isinstance(config, dict):
        raise InputError(f"{file} does not hold a model's settings by name. Download it again, or remove it.")
    return config


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".safetensors" or file.read(9)[8:] == b"{"


def _read_file(path: Path, prefix: str = "") -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    if not _is_safetensors(path):
        return weights_in(read_pickle(path), path, prefix)
    try:
        return with_parts_joined(load_file(path))
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}). Copy or download it again.") from error


def _shards(index: Path) -> list[str]:
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of shards: it needs a weight_map ({error!r})") from error
    if outside := [shard for shard in shards if Path(shard).name != shard]:
        raise InputError(f"{index} points outside its folder: {abridged(outside)}")
    return shards


def _from_hub(source: str | os.PathLike[str]) -> dict[str, Any]:
    name = os.fspath(source)
    is_file = name.lower().endswith((".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar", ".json"))
    looks_local = is_file or name.startswith("runs/") or Path(name).parent.exists()
    if not isinstance(source, str) or looks_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"{name} does not exist. Give a run, a file of weights, or a Hub name such as owner/model.")
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    missing: Exception | None = None
    for file in _WEIGHT_FILES:
        try:
            path = Path(huggingface_hub.hf_hub_download(name, file))
            for shard in _shards(path) if file.endswith(".json") else ():
                huggingface_hub.hf_hub_download(name, shard)
        except EntryNotFoundError as error:
            missing = error
            continue
        except Exception as error:  # the client raises the errors of whichever HTTP library it uses
            missing = error
            break
        return read_weights(path)
    reason = str(missing).strip().partition("\n")[0]
    raise InputError(
        f"{name} is not a path here, and the Hugging Face Hub gave no weights for it: {reason}"
    ) from missing


class _Ignored:
    """Stands in for a class or function that a pickle names, so that none of its code is imported or run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _harmless_globals() -> list[Any]:
    """Plain records that trainers store beside their weights, which torch's restricted reader does not know."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    numpy = [(f, f"numpy.{core}.multiarray.{f.__name__}") for f in (scalar, array) for core in ("core", "_core")]  # type: ignore[union-attr]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    paths = [
        (pathlib.PurePosixPath, f"{m}.{c}Path") for m in ("pathlib", "pathlib._local") for c in ("Posix", "Windows")
    ]
    # Old OneCycleLR states hold a bound method, which pickles as getattr(scheduler, name).
    schedulers = [(_Ignored, "builtins.getattr"), (_Ignored, "torch.optim.lr_scheduler.OneCycleLR")]
    optimizers = [(_Ignored, f"torch.optim.{name.lower()}.{name}") for name in ("AdamW", "Adam", "SGD")]
    plain = [argparse.Namespace, collections.defaultdict, dict, np.dtype, np.ndarray]
    return [*plain, *numpy, *dtypes, *paths, *schedulers, *optimizers]


def read_pickle(path: Path) -> Any:
    """The contents of a `torch.save` file, through torch's restricted reader only."""
    is_zip = zipfile.is_zipfile(path)  # which torch has written since version 1.6
    with torch.serialization.safe_globals(_harmless_globals()):
        try:
            if not (unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise InputError(
                f"{path} is damaged, is not a file of weights, or needs full unpickling, which is never done here "
                f"({type(error).__name__}). Copy it again, or if you trust it, load it yourself and save its tensors."
            ) from error
    raise InputError(
        f"{path} needs full unpickling (for {abridged(sorted(unsafe))}), which can run code and is never done here. "
        "If you trust it, load it yourself and save its tensors alone."
    )


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(item, Tensor) for item in value.values())


def state_dicts_in(saved: Any) -> dict[str, Any]:
    return {key: value for key, value in saved.items() if _is_state_dict(value)} if isinstance(saved, Mapping) else {}


def weights_in(saved: Any, path: Path, prefix: str = "") -> dict[str, Any]:
    """The weights in a pickle: a bare state dict, one under a usual key, or several, each under its key as prefix."""
    if _is_state_dict(saved):
        return dict(saved)
    state_dicts = state_dicts_in(saved)
    for key in () if prefix.partition(".")[0] in state_dicts else WEIGHT_KEYS:
        if key in state_dicts:
            return dict(state_dicts[key])
    if not state_dicts:
        raise InputError(f"{path} holds no state dict, at its top level or one below")
    return {f"{key}.{name}": t for key, weights in state_dicts.items() for name, t in strip_wrappers(weights).items()}


def strip_wrappers(weights: Mapping[str, Any], own_names: Container[str] = ()) -> dict[str, Any]:
    """Without the `module.` and `_orig_mod.` that DDP and torch.compile add, unless a name is in `own_names`."""

    def strip(name: str) -> str:
        name = ".".join(segment for segment in name.split(".") if segment not in WRAPPER_SEGMENTS)
        while name.startswith("module.") and name not in own_names:
            name = name.removeprefix("module.")
        return name

    return {strip(name): value for name, value in weights.items()}
