"""Meshes to occupancy files: `accel-train label`, and the cache behind a dataset of meshes."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from accel_train.data.workers import end_with_parent
from accel_train.errors import InputError, RunError
from accel_train.mesh import Mesh, sample_cloud
from accel_train.recipes.io.files import reading
from accel_train.recipes.io.folders import files_under
from accel_train.recipes.io.meshes import GLTF_SUFFIXES, MESH_FORMATS, is_mesh, is_unread_mesh, read_geometry
from accel_train.recipes.triplane.geometry import BOUND, frame_of, near_queries
from accel_train.recipes.triplane.repair import repair, winding_numbers
from accel_train.recipes.triplane.shell import Shell
from accel_train.runtime.cache import cache_folder
from accel_train.runtime.console import say, warn
from accel_train.runtime.cores import usable_cores
from accel_train.runtime.files import write_file, writing

MIN_FILL = 0.001
MIN_CONFIDENCE = 0.9
MAX_POINTS = 10_000_000
SHELL_THICKNESS = 0.02
_CACHE_VERSION = 3  # raise it when the file of a given mesh changes
_IF_SHEETS = "If it is made of sheets, use --open_surfaces shell."

OpenSurfaces = Literal["fill", "shell"]


@dataclass(frozen=True)
class Labelling:
    """How meshes are labelled. `label_folder` explains each field."""

    points: int = 100_000
    open_surfaces: OpenSurfaces = "fill"
    shell_thickness: float = SHELL_THICKNESS
    seed: int = 0
    skip_doubtful: bool = False

    def __post_init__(self) -> None:
        if not 1000 <= self.points <= MAX_POINTS:
            raise InputError(f"the points to label must be between 1,000 and {MAX_POINTS:,}, not {self.points}")
        if self.open_surfaces not in ("fill", "shell"):
            raise InputError(f"open_surfaces must be fill or shell, not {self.open_surfaces!r}")
        if not 0.005 <= self.shell_thickness <= 0.1:
            raise InputError(f"shell_thickness must be between 0.005 and 0.1, not {self.shell_thickness}")
        if self.open_surfaces == "fill" and self.shell_thickness != SHELL_THICKNESS:
            raise InputError("shell_thickness is for shells. Set open_surfaces to shell, or leave it out.")

    def shell_of(self, mesh: Mesh) -> Shell | None:
        return Shell(mesh, self.shell_thickness) if self.open_surfaces == "shell" else None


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
    is_written: bool = False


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


def _label(source: Path, target: Path, how: Labelling) -> Report:
    """Write one occupancy file, unless the mesh has to be left out, and say what happened."""
    try:
        mesh, loc, scale, done = prepare_mesh(source, read_geometry(source))
    except InputError as error:
        return Report("unreadable", str(error))
    rng = np.random.default_rng(how.seed)
    volume = rng.uniform(-BOUND, BOUND, (how.points, 3)).astype(np.float32)
    if shell := how.shell_of(mesh):
        inside, confidence = shell.contains(volume), None
    else:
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
        reason = f"{source} is too thin: it fills {inside.mean():.3%} of its cube, and the least is {MIN_FILL:.1%}."
        return report._replace(
            status="too_thin", reason=f"{reason} {'Raise shell_thickness.' if shell else _IF_SHEETS}"
        )
    arrays: dict[str, Any] = {"vol_points": volume, "vol_label": inside, "loc": loc, "scale": scale}
    if confidence is not None and confidence < MIN_CONFIDENCE:
        reason = f"{source} is doubtful: it is so open that only {confidence:.1%} of its inside is sure. {_IF_SHEETS}"
        report = report._replace(status="doubtful", reason=reason)
        if how.skip_doubtful:
            return report
        arrays["doubtful"] = confidence

    sample = shell.sample if shell else partial(sample_cloud, mesh)
    surface, normals = (array.astype(np.float32) for array in sample(how.points, rng))
    near = near_queries(sample(how.points, rng).points.astype(np.float32), rng)
    near_label = shell.contains(near) if shell else np.abs(winding_numbers(mesh, near)) > 0.5
    with writing(target) as file:
        np.savez(
            file, **arrays, near_points=near, near_label=near_label, surface_points=surface, surface_normals=normals
        )
    return report._replace(is_written=True)


def _in_parallel(
    job: Callable[..., Report], sources: Sequence[Path], targets: Sequence[Path], workers: int
) -> list[Report]:
    workers = min(workers or usable_cores(), len(sources))
    progress = partial(tqdm, desc="labelling", total=len(sources), unit="mesh", disable=not sources)
    interval = 0.1 if sys.stderr.isatty() else 10
    if workers <= 1:
        return list(progress(map(job, sources, targets), mininterval=interval))
    try:
        with ProcessPoolExecutor(workers, initializer=end_with_parent) as pool:
            return list(progress(pool.map(job, sources, targets), mininterval=interval))
    except BrokenExecutor:
        raise RunError(
            "a labelling worker was killed, probably for lack of memory. Run `label` with fewer --workers."
        ) from None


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


def label_folder(
    meshes: Path,
    out: Path,
    *,
    points: int = 100_000,
    workers: int = 0,
    seed: int = 0,
    open_surfaces: OpenSurfaces = "fill",
    shell_thickness: float = SHELL_THICKNESS,
    skip_doubtful: bool = False,
) -> str:
    """Turn a folder of OBJ, OFF, PLY, STL and glTF meshes into occupancy files, and describe each in report.json.

    Args:
        meshes: The folder of meshes. Subfolders are mirrored.
        out: The folder for the .npz files and report.json.
        points: How many volume, near-surface and surface points to store for each mesh.
        workers: How many processes to use; 0 is one for each core.
        seed: Decides where the points fall.
        open_surfaces: "fill" closes holes. With "shell", inside is what lies near the surface or is enclosed by it.
        shell_thickness: How far a shell reaches to either side of the surface, in a shape that spans [-1, 1].
        skip_doubtful: Leave out the meshes that are too open to be filled with confidence.
    """
    how = Labelling(points, open_surfaces, shell_thickness, seed, skip_doubtful)
    if workers < 0 or seed < 0:
        raise InputError(f"workers and seed must be 0 or more, not {workers} and {seed}")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the labels.")
    folder, files = (meshes.parent, [meshes]) if meshes.is_file() else (meshes, list(files_under(meshes)))
    sources, unread = list(filter(is_mesh, files)), list(filter(is_unread_mesh, files))
    if not sources and not unread:
        raise InputError(f"found no {MESH_FORMATS} file in {meshes}")
    targets = [out / f"{stem}.npz" for stem in _distinct_stems([source.relative_to(folder) for source in sources])]
    reports = _in_parallel(partial(_label, how=how), sources, targets, workers)
    remedy = f"Unpack, convert or rename it to {MESH_FORMATS}."
    reports += [
        Report("unreadable", f"{file} looks like a mesh, in a form that is not read. {remedy}") for file in unread
    ]

    entries = []
    for source, target, report in zip_longest([*sources, *unread], targets, reports):
        fields = {key: value for key, value in report._asdict().items() if value is not None}
        output = target.relative_to(out).as_posix() if fields.pop("is_written") else None
        entries.append({"mesh": source.relative_to(folder).as_posix(), "output": output, **fields})
        if report.reason:
            warn(report.reason if output else f"left out: {report.reason}")
        if target and not output:
            _set_aside(target)
    earlier = _settle_earlier(out, folder, {*targets}, {source.resolve() for source in sources})
    written = sum(report.is_written for report in reports)
    doubtful = sum(report.status == "doubtful" for report in reports)
    totals = {"written": written, "doubtful": doubtful, "left_out": len(reports) - written}
    described = {
        **totals,
        "folder": os.path.relpath(folder.resolve(), out.resolve()),
        "meshes": entries,
        "earlier": earlier,
    }
    write_file(out / "report.json", json.dumps(described, indent=2, ensure_ascii=False))
    if not written:
        raise InputError(f"no mesh in {meshes} could be labelled. The reasons are in {out / 'report.json'}.")
    return (
        f"Labelled {written} of {len(reports)} meshes ({doubtful} doubtful, {totals['left_out']} left out). "
        f"Details: {out / 'report.json'}"
    )


def _settle_earlier(out: Path, folder: Path, targets: set[Path], sources: set[Path]) -> dict[str, str]:
    """Set aside what earlier runs wrote for meshes that are gone or have new labels. Gives the mesh of each other file.

    Both paths are relative to `out`.
    """
    if not (path := out / "report.json").exists():
        return {}
    with reading(path):
        report = json.loads(path.read_bytes())
    within = report.get("folder", folder.resolve())
    listed = {
        entry["output"]: str(Path(within, entry["mesh"])) for entry in report.get("meshes", ()) if entry["output"]
    }
    others = {name: mesh for name, mesh in (report.get("earlier", {}) | listed).items() if out / name not in targets}
    kept = {
        name: mesh for name, mesh in others.items() if (out / mesh).exists() and (out / mesh).resolve() not in sources
    }
    for name in sorted(others.keys() - kept.keys()):
        _set_aside(out / name)
    return kept


def _set_aside(labels: Path) -> None:
    """No dataset reads it then, and nothing is lost."""
    if labels.exists():
        say(f"{labels} no longer has its mesh, so it is renamed to {labels.name}.stale")
        labels.replace(f"{labels}.stale")


def cached_labels(sources: Sequence[Path], how: Labelling) -> list[Path | None]:
    """Each mesh's occupancy file in the cache, made now if its content is new. None for a mesh that is left out."""
    kind = f"shell{how.shell_thickness}" if how.open_surfaces == "shell" else "fill"
    ending = f"{how.points}-{kind}-v{_CACHE_VERSION}.npz"
    targets = [cache_folder("labels") / f"{_digest(source)}-{ending}" for source in sources]
    new = [i for i, target in enumerate(targets) if not target.exists()]
    for report in _in_parallel(partial(_label, how=how), [sources[i] for i in new], [targets[i] for i in new], 0):
        if not report.is_written:
            warn(f"left out: {report.reason}")
    return [target if target.exists() else None for target in targets]


def _digest(source: Path) -> str:
    try:
        if source.suffix.lower() in GLTF_SUFFIXES:  # whose geometry may lie in other files
            return hashlib.sha256(b"".join(array.tobytes() for array in read_geometry(source))).hexdigest()[:32]
        with reading(source), source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except InputError:  # labelling meets the same fault, and reports it
        return "unreadable"
