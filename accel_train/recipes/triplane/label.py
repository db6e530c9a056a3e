"""Meshes to occupancy files: `accel-train label`, and the cache behind a dataset of meshes."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from accel_train.errors import InputError
from accel_train.mesh import Mesh, sample_cloud
from accel_train.recipes.io.files import reading, writing
from accel_train.recipes.io.folders import files_under
from accel_train.recipes.io.meshes import MESH_FORMATS, is_mesh, read_geometry
from accel_train.recipes.triplane.geometry import BOUND, frame_of, near_queries, sample_surface
from accel_train.recipes.triplane.repair import repair, winding_numbers
from accel_train.runtime.cache import cache_folder
from accel_train.runtime.console import warn

MIN_FILL = 0.001
MIN_CONFIDENCE = 0.9
MAX_POINTS = 10_000_000
_CACHE_VERSION = 2  # raise it when the file of a given mesh changes


class Prepared(NamedTuple):
    """A mesh that spans [-1, 1]. In its file's coordinates it is `mesh.vertices * scale + loc`."""

    mesh: Mesh
    loc: np.ndarray
    scale: float
    repairs: dict[str, int]


class Report(NamedTuple):
    """What became of one mesh. Its line in report.json has the fields that are not None."""

    status: Literal["ok", "doubtful", "too_thin", "unreadable"]
    reason: str | None = None
    faces: int | None = None
    watertight: bool | None = None
    open_edges: int | None = None
    repairs: dict[str, int] | None = None
    fill: float | None = None
    confidence: float | None = None

    @property
    def is_written(self) -> bool:
        return self.status in ("ok", "doubtful")


def prepare_mesh(path: Path, given: Mesh) -> Prepared:
    """A file's mesh, repaired and scaled."""
    if not len(given.faces):
        raise InputError(f"{path} has points but no faces, so it has no inside")
    faces = given.faces[np.isfinite(given.vertices).all(1)[given.faces].all(1)]
    if not len(faces):
        raise InputError(f"{path} has no face with finite corners")
    used, corners = np.unique(faces, return_inverse=True)  # stray vertices must not widen the box
    loc, scale = frame_of(given.vertices[used], path)
    mesh, done = repair(Mesh((given.vertices[used] - loc) / scale, corners.reshape(-1, 3)))
    if not len(mesh.faces):
        raise InputError(f"{path} has no face with an area")
    return Prepared(mesh, loc, scale, {"non_finite_faces": len(given.faces) - len(faces), **done})


def _label(source: Path, target: Path, points: int, seed: int) -> Report:
    """Write one occupancy file, unless the mesh has to be left out, and say what happened."""
    try:
        mesh, loc, scale, done = prepare_mesh(source, read_geometry(source))
    except InputError as error:
        return Report("unreadable", str(error))
    rng = np.random.default_rng(seed)
    volume = rng.uniform(-BOUND, BOUND, (points, 3)).astype(np.float32)
    winding = np.abs(winding_numbers(mesh, volume))
    inside = winding > 0.5
    confidence = round(float((winding >= 0.75).sum() / max((winding > 0.25).sum(), 1)), 4)
    open_edges = done.pop("open_edges")
    report = Report(
        "ok",
        faces=len(mesh.faces),
        watertight=open_edges == 0,
        open_edges=open_edges,
        repairs={name: count for name, count in done.items() if count},
        fill=float(inside.mean()),
        confidence=confidence,
    )
    if inside.mean() < MIN_FILL:
        reason = f"{source} is too thin: it fills {inside.mean():.3%} of its cube, and the least is {MIN_FILL:.1%}"
        return report._replace(status="too_thin", reason=reason)

    surface, normals = (array.astype(np.float32) for array in sample_cloud(mesh, points, rng))
    near = near_queries(sample_surface(mesh, points, rng), rng)
    near_label = np.abs(winding_numbers(mesh, near)) > 0.5
    with writing(target) as file:
        queries = {"vol_points": volume, "vol_label": inside, "near_points": near, "near_label": near_label}
        np.savez(file, **queries, surface_points=surface, surface_normals=normals, loc=loc, scale=scale)
    if confidence < MIN_CONFIDENCE:
        reason = f"{source} is doubtful: it is so open that only {confidence:.1%} of its inside is sure"
        return report._replace(status="doubtful", reason=reason)
    return report


def _in_parallel(
    job: Callable[..., Report], sources: Sequence[Path], targets: Sequence[Path], workers: int
) -> list[Report]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(workers or cores, len(sources))
    progress = partial(tqdm, desc="labelling", total=len(sources), unit="mesh", disable=not sources)
    interval = 0.1 if sys.stderr.isatty() else 10
    if workers <= 1:
        return list(progress(map(job, sources, targets), mininterval=interval))
    with ProcessPoolExecutor(workers) as pool:
        return list(progress(pool.map(job, sources, targets), mininterval=interval))


def _warn(reports: Sequence[Report]) -> None:
    for report in reports:
        if report.reason:
            warn(report.reason if report.is_written else f"left out: {report.reason}")


def _distinct_stems(paths: Sequence[Path]) -> list[Path]:
    """Each path without its extension, unless another would then have the same name, whatever the case."""
    stems = [path.with_suffix("") for path in paths]
    while True:
        owners: dict[str, list[int]] = {}
        for index, stem in enumerate(stems):
            owners.setdefault(str(stem).casefold(), []).append(index)
        clashes = [i for group in owners.values() if len(group) > 1 for i in group if stems[i] != paths[i]]
        if not clashes:
            return stems
        for index in clashes:
            stems[index] = paths[index]


def _check_count(name: str, points: int) -> None:
    if not 1000 <= points <= MAX_POINTS:
        raise InputError(f"{name} must be between 1,000 and {MAX_POINTS:,}, not {points}")


def label_folder(meshes: Path, out: Path, *, points: int = 100_000, workers: int = 0, seed: int = 0) -> str:
    """Turn a folder of OBJ, OFF, PLY, STL and GLB meshes into occupancy files, and describe each in report.json.

    Args:
        meshes: The folder of meshes. Subfolders are mirrored.
        out: The folder for the .npz files and report.json.
        points: How many volume, near-surface and surface points to store for each mesh.
        workers: How many processes to use; 0 is one for each core.
        seed: Decides where the points fall.
    """
    _check_count("points", points)
    if workers < 0 or seed < 0:
        raise InputError(f"workers and seed must be 0 or more, not {workers} and {seed}")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the labels.")
    single = meshes.is_file()
    sources = [path for path in ([meshes] if single else files_under(meshes)) if is_mesh(path)]
    if not sources:
        raise InputError(f"found no {MESH_FORMATS} file in {meshes}")
    names = [source.relative_to(meshes.parent if single else meshes) for source in sources]
    outputs = [f"{stem.as_posix()}.npz" for stem in _distinct_stems(names)]
    reports = _in_parallel(partial(_label, points=points, seed=seed), sources, [out / o for o in outputs], workers)
    _warn(reports)

    entries = []
    for name, output, report in zip(names, outputs, reports, strict=True):
        fields = {key: value for key, value in report._asdict().items() if value is not None}
        entries.append({"mesh": name.as_posix(), "output": output if report.is_written else None, **fields})
    written = sum(report.is_written for report in reports)
    doubtful = sum(report.status == "doubtful" for report in reports)
    totals = {"written": written, "doubtful": doubtful, "left_out": len(sources) - written}
    with writing(out / "report.json") as file:
        text = json.dumps({**totals, "meshes": entries}, indent=2, ensure_ascii=False)
        file.write(text.encode(errors="backslashreplace"))
    if not written:
        raise InputError(f"no mesh in {meshes} could be labelled. The reasons are in {out / 'report.json'}.")
    return (
        f"Labelled {written} of {len(sources)} meshes ({doubtful} doubtful, {totals['left_out']} left out). "
        f"Details: {out / 'report.json'}"
    )


def cached_labels(sources: Sequence[Path], points: int) -> list[Path | None]:
    """Each mesh's occupancy file in the cache, made now if its content is new. None for a mesh that is left out."""
    _check_count("label_points", points)
    targets = []
    for source in sources:
        try:
            with reading(source), source.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        except InputError:  # labelling meets the same fault, and reports it
            digest = "unreadable"
        targets.append(cache_folder("labels") / f"{digest}-{points}-v{_CACHE_VERSION}.npz")
    new = [i for i, target in enumerate(targets) if not target.exists()]
    job = partial(_label, points=points, seed=0)
    _warn(_in_parallel(job, [sources[i] for i in new], [targets[i] for i in new], workers=0))
    return [target if target.exists() else None for target in targets]
