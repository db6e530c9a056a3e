"""One checkpoint on disk: safetensors files, and a manifest that vouches for them. See docs/checkpoints.md."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from accel_train.errors import InputError, RunError

FORMAT_VERSION = 1
MANIFEST, MODEL, OPTIMIZER, EXTRA = "manifest.json", "model.safetensors", "optimizer.safetensors", "extra.safetensors"
MAX_MANIFEST_BYTES = 256 * 2**20


class Damaged(InputError):
    """A checkpoint's files are not the ones that were written."""


@dataclass
class Contents:
    """What a checkpoint holds, in memory: the manifest's own entries, and tensors by file and name."""

    manifest: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]
    frozen: frozenset[str] = frozenset()  # parameters that may hold infinities, as a mask does


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, with its tensors moved into `tensors` under names that start with `path`."""
    if isinstance(value, Tensor | np.ndarray):
        tensors[path] = value.detach() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"$tensor" if isinstance(value, Tensor) else "$array": path}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") and "/" not in key for key in value):
            return {key: encode(item, f"{path}/{key}", tensors) for key, item in value.items()}
        return {"$pairs": encode([list(pair) for pair in value.items()], path, tensors)}
    raise InputError(f"cannot save {path}, a {type(value).__name__}. Keep state in tensors, numbers, text and lists.")


def decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    match value:
        case {"$tensor": name}:
            return tensors[name].clone()
        case {"$array": name}:
            return tensors[name].numpy().copy()
        case {"$tuple": items}:
            return tuple(decode(items, tensors))
        case {"$pairs": pairs}:
            return dict(decode(pairs, tensors))
        case dict():
            return {key: decode(item, tensors) for key, item in value.items()}
    return value


def _fingerprint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": os.fstat(file.fileno()).st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _checksum(manifest: Mapping[str, Any]) -> str:
    entries = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def fsync(path: Path) -> None:
    """Force a file, or a folder's entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write contiguous, unshared CPU tensors durably, with the permissions of an ordinary file."""
    path.touch()
    mode = path.stat().st_mode  # what the umask allows; safetensors would leave 0600
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)
    fsync(path)


def write(target: Path, contents: Contents) -> None:
    """Write a checkpoint beside `target`, and rename it into place once all of it is on the disk."""
    staging = target.with_name(f".writing-{target.name}")
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        files = {}
        for name, tensors in contents.tensors.items():
            if tensors or name == MODEL or (name == OPTIMIZER and "optimizer" in contents.manifest):
                write_tensors(staging / name, tensors)
                files[name] = _fingerprint(staging / name)
        manifest = {"format_version": FORMAT_VERSION, "files": files, **contents.manifest}
        _write_manifest(staging / MANIFEST, manifest)
        fsync(staging)
        os.rename(staging, target)
        fsync(target.parent)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise RunError(
            f"could not write {target}: {error}. Earlier checkpoints are intact: free some space or mend the "
            "folder, then run the same command again."
        ) from error


def _write_manifest(path: Path, manifest: dict[str, Any]) -> None:
    path.write_text(json.dumps(manifest | {"sha256": _checksum(manifest)}, indent=1))
    fsync(path)


def amend(folder: Path, **entries: Any) -> None:
    """Change entries of a manifest, in one step."""
    _write_manifest(staging := folder / f".writing-{MANIFEST}", read_manifest(folder) | entries)
    os.replace(staging, folder / MANIFEST)


def read_manifest(folder: Path) -> dict[str, Any]:
    """A checkpoint's manifest, checked against its own checksum. The tensor files are not looked at."""
    path = folder / MANIFEST
    if not path.is_file() or path.stat().st_size > MAX_MANIFEST_BYTES:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing, or larger than 256 MiB")
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is not JSON ({error})") from error
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, which is newer than this release's {FORMAT_VERSION}. "
            "Upgrade accel_train."
        )
    if version != FORMAT_VERSION or manifest.get("sha256") != _checksum(manifest):
        raise Damaged(f"{folder} is damaged: {MANIFEST} does not match its checksum")
    if MODEL not in manifest["files"] or manifest["files"].keys() - {MODEL, OPTIMIZER, EXTRA}:
        raise Damaged(f"{folder} is damaged: {MANIFEST} names files that are not a checkpoint's own")
    return manifest


def verify(folder: Path) -> dict[str, Any]:
    """The manifest of a checkpoint whose files are all whole."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        path = folder / name
        if not path.is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing")
        if (size := path.stat().st_size) != expected["bytes"]:
            raise Damaged(f"{folder} is damaged: {name} has {size:,} bytes, not {expected['bytes']:,}")
        if _fingerprint(path) != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum")
    return manifest


def read(folder: Path) -> Contents:
    """The contents of a checkpoint that `verify` has passed. Tensors are mapped, and read only when used."""
    manifest = read_manifest(folder)
    names = (MODEL, OPTIMIZER, EXTRA)
    return Contents(manifest, {name: load_file(folder / name) if name in manifest["files"] else {} for name in names})


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"step-([0-9]+)", path.name)
    return int(match[1]) if match else None


def is_checkpoint(path: Path) -> bool:
    """Whether a path stands for one checkpoint, whole or not, by its manifest or by its name."""
    return (path / MANIFEST).exists() or step_of(path) is not None
