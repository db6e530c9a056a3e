"""One checkpoint on disk: safetensors files, and a manifest with their checksums. See docs/checkpoints.md."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from accel_train.checkpoint.manifest import FORMAT_VERSION, FileRecord, Manifest
from accel_train.checkpoint.migrate import migrate
from accel_train.config.describing import JsonObject
from accel_train.errors import InputError
from accel_train.runtime.files import fsync, in_parallel, uncache, write_file

MANIFEST, MODEL, OPTIMIZER, EXTRA = "manifest.json", "model.safetensors", "optimizer.safetensors", "extra.safetensors"
EMA = "ema.safetensors"
_TENSOR_FILES = (MODEL, OPTIMIZER, EXTRA, EMA)
_UNSHARDED = "unsharded-"  # before those names in a sharded checkpoint, where they would pass for all of it
REPLACED = ".replaced-"  # how the name of a superseded checkpoint starts
MAX_MANIFEST_BYTES = 256 * 2**20


class Damaged(InputError):
    """A checkpoint's files are not the ones that were written."""


class Vanished(InputError):
    """A checkpoint was pruned or replaced by its live run, just as it was being opened."""


@dataclass
class Contents:
    """What a checkpoint holds, in memory: the manifest, and tensors by file and name."""

    manifest: Manifest
    tensors: dict[str, dict[str, Tensor]]
    frozen: frozenset[str] = frozenset()  # parameters that may hold infinities, as a mask does
    path: Path = Path()  # where it was read from
    first_rows: dict[str, str] = field(default_factory=dict)  # the hash that this process's rows of each had at first
    mapped_shards: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # those that may be gone from `path`

    def open_shard(self, number: int) -> dict[str, Tensor]:
        assert self.manifest.shards is not None
        if number in self.mapped_shards:
            return self.mapped_shards[number]
        return load_file(self.path / shard_name(number, self.manifest.shards.count))

    def map_shards(self) -> Contents:
        """So that they stay readable if the folder is deleted."""
        self.mapped_shards = {
            n: self.open_shard(n) for n in range(self.manifest.shards.count if self.manifest.shards else 0)
        }
        return self


def _fingerprint(file: io.BufferedReader) -> FileRecord:
    return FileRecord(os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest())


def _checksum(manifest: JsonObject) -> str:
    entries = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> FileRecord:
    """Write contiguous, unshared CPU tensors durably, with the permissions of an ordinary file."""
    path.touch()
    mode = path.stat().st_mode  # what the umask allows; safetensors would leave 0600
    try:
        save_file(tensors, path, metadata={"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)
    with path.open("rb") as file:
        record, _ = in_parallel(partial(_fingerprint, file), partial(fsync, path))
    uncache(path)
    return record


def write(folder: Path, contents: Contents, shards: dict[str, FileRecord] | None = None) -> Manifest:
    """Write a checkpoint's files beside its shards, if any, and sync them. Returns the manifest, which lists all."""
    folder.mkdir(parents=True, exist_ok=True)
    writers = {}
    for name, tensors in contents.tensors.items():
        name = name if shards is None else _UNSHARDED + name
        if tensors or name == MODEL or (name == OPTIMIZER and contents.manifest.every_optimizer):
            writers[name] = partial(write_tensors, folder / name, tensors)
    files = (shards or {}) | dict(zip(writers, in_parallel(*writers.values()), strict=True))
    manifest = dataclasses.replace(contents.manifest, files=files)
    replace_manifest(folder, manifest)
    return manifest


def replace_manifest(folder: Path, manifest: Manifest) -> None:
    """Give a checkpoint this manifest, in one step."""
    entries = manifest.to_json()
    write_file(folder / MANIFEST, json.dumps(entries | {"sha256": _checksum(entries)}, indent=1))
    fsync(folder)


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
    if version not in range(1, FORMAT_VERSION + 1) or manifest.get("sha256") != _checksum(manifest):
        raise Damaged(f"{folder} is damaged: {MANIFEST} does not match its checksum")
    count = (manifest.get("shards") or {}).get("count", 0)
    required = {shard_name(number, count) for number in range(min(count, len(manifest["files"]) + 1))} or {MODEL}
    allowed = required | {_UNSHARDED * bool(count) + name for name in _TENSOR_FILES}
    if not required <= manifest["files"].keys() <= allowed:
        raise Damaged(f"{folder} is damaged: {MANIFEST} names files that are not a checkpoint's own")
    return Manifest.from_json(migrate(manifest))


def verify(folder: Path, *, hashes_shards: bool = True) -> Contents:
    """The contents of a checkpoint whose files are whole. All but shards stay readable if it is deleted afterwards."""
    with noticing_deletion(folder):
        return _verified(folder, hashes_shards)


def check_file(folder: Path, name: str, expected: FileRecord, *, hashes: bool = True) -> None:
    with contextlib.ExitStack() as stack:
        file = _opened(folder, name, expected, stack)
        if hashes and _fingerprint(file) != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum")


def _opened(folder: Path, name: str, expected: FileRecord, stack: contextlib.ExitStack) -> io.BufferedReader:
    if not (folder / name).is_file():
        raise Damaged(f"{folder} is damaged: {name} is missing")
    file = stack.enter_context((folder / name).open("rb"))
    if (size := os.fstat(file.fileno()).st_size) != expected.bytes:
        raise Damaged(f"{folder} is damaged: {name} has {size:,} bytes, not {expected.bytes:,}")
    return file


def _whole_files(manifest: Manifest) -> dict[str, str]:
    """For each file that is no shard, the name that its tensors go under."""
    return {name: plain for name in manifest.files if (plain := name.removeprefix(_UNSHARDED)) in _TENSOR_FILES}


@contextlib.contextmanager
def noticing_deletion(folder: Path) -> Iterator[None]:
    """Turn a failure to read a checkpoint into `Vanished`, if its run has pruned or replaced it."""
    identity = _identity(folder)
    try:
        yield
    except (Damaged, OSError, RuntimeError) as error:  # torch raises the last for a file that it cannot map
        if identity is None or _identity(folder) != identity:
            raise Vanished(f"{folder} was deleted while it was being read. Give the run's folder instead.") from error
        raise


def _identity(folder: Path) -> int | None:
    try:
        return folder.stat().st_ino
    except FileNotFoundError:
        return None


def _verified(folder: Path, hashes_shards: bool) -> Contents:
    manifest = read_manifest(folder)
    tensors: dict[str, dict[str, Tensor]] = {name: {} for name in _TENSOR_FILES}
    with contextlib.ExitStack() as stack:
        files = {}
        for name, plain in _whole_files(manifest).items():  # all are opened before the slow check of any
            files[name] = _opened(folder, name, manifest.files[name], stack)
            try:
                tensors[plain] = load_file(folder / name)
            except SafetensorError as error:
                raise Damaged(f"{folder} is damaged: {name} cannot be read ({error})") from error
        for name, file in files.items():
            if _fingerprint(file) != manifest.files[name]:
                raise Damaged(f"{folder} is damaged: {name} does not match its checksum")
    for name in sorted(manifest.files.keys() - files.keys()):
        check_file(folder, name, manifest.files[name], hashes=hashes_shards)
    return Contents(manifest, tensors, path=folder)


def read(folder: Path) -> Contents:
    """The contents of a checkpoint that another process has verified. Tensors are mapped, and read only when used."""
    manifest = read_manifest(folder)
    tensors: dict[str, dict[str, Tensor]] = {name: {} for name in _TENSOR_FILES}
    return Contents(
        manifest, tensors | {plain: load_file(folder / n) for n, plain in _whole_files(manifest).items()}, path=folder
    )


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def shard_name(number: int, count: int) -> str:
    return f"shard-{number + 1:05d}-of-{count:05d}.safetensors"


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"step-([0-9]+)", path.name)
    return int(match[1]) if match else None


def is_checkpoint(path: Path) -> bool:
    """Whether a path stands for one checkpoint, whole or not, by its manifest or by its name."""
    return (path / MANIFEST).exists() or step_of(path) is not None
