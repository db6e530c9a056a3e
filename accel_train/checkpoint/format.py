"""One checkpoint on disk: safetensors files, and a manifest that vouches for them. See docs/checkpoints.md."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from accel_train.checkpoint.manifest import FORMAT_VERSION, FileRecord, Manifest
from accel_train.config.describing import JsonObject
from accel_train.errors import InputError, RunError

MANIFEST, MODEL, OPTIMIZER, EXTRA = "manifest.json", "model.safetensors", "optimizer.safetensors", "extra.safetensors"
MAX_MANIFEST_BYTES = 256 * 2**20


class Damaged(InputError):
    """A checkpoint's files are not the ones that were written."""


@dataclass
class Contents:
    """What a checkpoint holds, in memory: the manifest, and tensors by file and name."""

    manifest: Manifest
    tensors: dict[str, dict[str, Tensor]]
    frozen: frozenset[str] = frozenset()  # parameters that may hold infinities, as a mask does


def _fingerprint(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest())


def _checksum(manifest: JsonObject) -> str:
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
            if tensors or name == MODEL or (name == OPTIMIZER and contents.manifest.optimizer):
                write_tensors(staging / name, tensors)
                files[name] = _fingerprint(staging / name)
        _write_manifest(staging / MANIFEST, dataclasses.replace(contents.manifest, files=files))
        fsync(staging)
        os.rename(staging, target)
        fsync(target.parent)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise RunError(
            f"could not write {target}: {error}. Earlier checkpoints are intact: free some space or mend the "
            "folder, then run the same command again."
        ) from error


def _write_manifest(path: Path, manifest: Manifest) -> None:
    entries = manifest.to_json()
    path.write_text(json.dumps(entries | {"sha256": _checksum(entries)}, indent=1))
    fsync(path)


def replace_manifest(folder: Path, manifest: Manifest) -> None:
    """Give a checkpoint another manifest, in one step."""
    staging = folder / f".writing-{MANIFEST}"
    _write_manifest(staging, manifest)
    os.replace(staging, folder / MANIFEST)


def read_manifest(folder: Path) -> Manifest:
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
    return Manifest.from_json(manifest)


def verify(folder: Path) -> Manifest:
    """The manifest of a checkpoint whose files are all whole."""
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        path = folder / name
        if not path.is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing")
        if (size := path.stat().st_size) != expected.bytes:
            raise Damaged(f"{folder} is damaged: {name} has {size:,} bytes, not {expected.bytes:,}")
        if _fingerprint(path) != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum")
    return manifest


def read(folder: Path) -> Contents:
    """The contents of a checkpoint that `verify` has passed. Tensors are mapped, and read only when used."""
    manifest = read_manifest(folder)
    tensors: dict[str, dict[str, Tensor]] = {MODEL: {}, OPTIMIZER: {}, EXTRA: {}}
    return Contents(manifest, tensors | {name: load_file(folder / name) for name in manifest.files})


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"step-([0-9]+)", path.name)
    return int(match[1]) if match else None


def is_checkpoint(path: Path) -> bool:
    """Whether a path stands for one checkpoint, whole or not, by its manifest or by its name."""
    return (path / MANIFEST).exists() or step_of(path) is not None
