"""What the Tasks' `infer` have in common: users' files in, and meshes in their coordinates out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from accel_train.errors import InputError
from accel_train.mesh import Mesh
from accel_train.recipes.io.folders import files_under, output_stems, spare_inputs
from accel_train.recipes.io.meshes import check_points, is_geometry, read_geometry
from accel_train.recipes.sheets import sheet
from accel_train.recipes.triplane.geometry import BOUND, frame_of, pick, sample_surface
from accel_train.recipes.triplane.render import PREDICTION, render
from accel_train.recipes.triplane.strays import without_specks, without_strays
from accel_train.reporting.previews import write_obj, write_png
from accel_train.runtime.console import warn


def plan_outputs(inputs: Sequence[Path], out: Path, samples: int = 1) -> list[tuple[Path, list[Path]]]:
    """Each input file, those in folders too, with its outputs: a mesh for each sample, then a picture."""
    sources: list[Path] = []
    for given in map(Path, inputs):
        if not (found := list(filter(is_geometry, files_under(given))) if given.is_dir() else [given]):
            raise InputError(f"found no mesh or point cloud in {given}")
        sources += found
    endings = [".obj"] if samples == 1 else [f".sample{number}.obj" for number in range(1, samples + 1)]
    outputs = [[Path(out, stem + ending) for ending in (*endings, ".png")] for stem in output_stems(sources)]
    spare_inputs([path for paths in outputs for path in paths], sources)
    return list(zip(sources, outputs, strict=True))


def write_outputs(
    paths: Sequence[Path],
    given: Mesh | np.ndarray,
    colour: tuple[float, ...],
    meshes: Sequence[Mesh],
    frame: tuple[np.ndarray, float],
) -> None:
    """Write the meshes in the input's coordinates, and a picture of them beside the input, from two sides."""
    loc, scale = frame
    meshes = [without_specks(mesh) for mesh in meshes]
    for path, mesh in zip(paths[:-1], meshes, strict=True):
        if not len(mesh.faces):
            warn(f"{path} is empty: the model found nothing inside. Train it longer, or on shapes more like this one.")
        write_obj(path, Mesh(mesh.vertices * scale + loc, mesh.faces))
    shapes = [(given, colour), *((mesh, PREDICTION) for mesh in meshes)]
    write_png(paths[-1], sheet([render(*shape, 320, azimuth) for shape in shapes] for azimuth in (0.6, 0.6 + np.pi)))


def read_scan(path: Path, count: int, normalized: bool) -> tuple[np.ndarray, tuple[np.ndarray, float]]:
    """`count` points of a cloud, or of an open mesh, in the model's frame; and that frame."""
    given, rng = read_geometry(path), np.random.default_rng(0)
    points = check_points(given.vertices, path)
    if not len(given.faces):
        points = without_strays(points, path, gap=0.25)  # one view leaves real patches far apart
    if normalized and np.abs(points).max() > 1.5 * BOUND:
        raise InputError(f"{path} reaches {np.abs(points).max():.3g}, far outside [-1, 1]. Leave out --normalized.")
    loc, scale = (np.zeros(3), 1.0) if normalized else frame_of(points, path)
    given = given._replace(vertices=(points - loc) / scale)
    scan = sample_surface(given, count, rng) if len(given.faces) else pick(given.vertices, count, rng)
    return scan, (loc, scale)
