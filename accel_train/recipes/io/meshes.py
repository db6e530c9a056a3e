"""Reading meshes and point clouds as they are, with no repair.

Text formats are parsed here because trimesh fails on ordinary files: polygons in OFF, a BOM, UTF-16, comments.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from accel_train.errors import InputError
from accel_train.recipes.io.arrays import read_npy
from accel_train.recipes.io.files import MAX_BYTES, reading
from accel_train.recipes.io.gltf import read_gltf
from accel_train.recipes.io.ply import parse_ply
from accel_train.recipes.io.polygons import Polygons, triangulate
from accel_train.recipes.io.tables import read_table
from accel_train.recipes.io.text import plain_numbers, plain_text
from accel_train.reporting.previews import Mesh

Parsed = tuple[np.ndarray, Polygons]  # vertices [V, 3] in float64, and polygons


def _lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Numbered lines, without comments and empty ones."""
    for number, line in enumerate(plain_numbers(plain_text(data)).split("\n"), 1):
        if line := line.partition("#")[0].strip():
            yield number, line


def _point(words: list[str], number: int) -> list[float]:
    try:
        x, y, z = (float(word.replace(",", ".")) for word in words[:3])
    except ValueError:
        raise ValueError(f"line {number} should give three coordinates, not {' '.join(words)[:60]!r}") from None
    return [x, y, z]


def _parse_obj(data: bytes) -> Parsed:
    vertices, polygons = [], []
    for number, line in _lines(data):
        kind, *words = line.split()
        if kind in ("v", "V"):
            vertices.append(_point(words, number))
        elif kind in ("f", "F"):
            try:
                indices = [int(word.partition("/")[0]) for word in words]
            except ValueError:
                raise ValueError(f"line {number} should list a face's vertices, not {line[:60]!r}") from None
            polygons.append([index + len(vertices) if index < 0 else index - 1 for index in indices])
        elif kind == "surf":
            raise ValueError(f"line {number} gives a free-form surface (surf). Export it as polygons.")
    return np.array(vertices).reshape(-1, 3), polygons


def _parse_off(data: bytes) -> Parsed:
    lines = _lines(data)
    # ModelNet writes the counts on the first line, straight after "OFF".
    _, line = next(lines, (0, ""))
    header = re.sub(r"(?i)^[a-z]*OFF", "", line).split()
    if not header:
        _, line = next(lines, (0, ""))
        header = line.split()
    if len(header) < 2 or not (header[0].isdigit() and header[1].isdigit()):
        raise ValueError("it does not start with OFF and the numbers of vertices and faces")
    vertex_count, face_count = int(header[0]), int(header[1])
    vertices: list[list[float]] = []
    polygons: list[list[int]] = []
    for number, line in lines:
        words = line.split()
        if len(vertices) < vertex_count:
            vertices.append(_point(words, number))
        elif len(polygons) < face_count:
            if not words[0].isdigit() or len(words) <= int(words[0]):
                raise ValueError(f"line {number} should give a count and that many vertices, not {line[:60]!r}")
            polygons.append([int(word) for word in words[1 : int(words[0]) + 1]])
        elif len(words) > 3 and words[0].isdigit():  # shorter lines are edges
            raise ValueError(f"line {number} is a face beyond the {face_count} that it announces. Correct that count.")
    if len(vertices) < vertex_count or len(polygons) < face_count:
        raise ValueError(f"it ends before its {vertex_count} vertices and {face_count} faces. Copy or export it again.")
    return np.array(vertices).reshape(-1, 3), polygons


def _parse_stl(data: bytes) -> Parsed:
    # Binary files may start with "solid" too. Read from text, this count would ask for gigabytes.
    count = int.from_bytes(data[80:84], "little")
    if count and 84 + 50 * count <= len(data) and not re.search(rb"f\0+a\0+c\0+e\0+t", data[:4096]):
        if len(surplus := data[84 + 50 * count :]) % 50 == 0 and surplus.strip(b"\0 "):
            raise ValueError(f"it holds {len(surplus) // 50} facets beyond the {count} it announces. Export it again.")
        facets = np.frombuffer(data, [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "<u2")], count, 84)
        vertices = facets["corners"].reshape(-1, 3).astype(np.float64)
    else:
        rows = [(number, line.lower().split()) for number, line in _lines(data)]
        vertices = np.array([_point(words[1:], number) for number, words in rows if words[0] == "vertex"])
        ended = any(words[0] in ("endsolid", "end") for _, words in rows[-3:])
        if not len(vertices) or len(vertices) % 3 or not (ended or rows[-1][1] == ["endfacet"]):
            raise ValueError("it is truncated, or not an STL file. Copy or export it again.")
    return vertices, np.arange(len(vertices)).reshape(-1, 3)


_MESH_PARSERS = {".obj": _parse_obj, ".off": _parse_off, ".ply": parse_ply, ".stl": _parse_stl}
_TABLE_SUFFIXES = (".xyz", ".txt", ".csv", ".pts")
GLTF_SUFFIXES = (".glb", ".gltf")
MESH_FORMATS = "OBJ, OFF, PLY, STL, GLB or glTF"
_OTHER_MESH_NAME = re.compile(
    r"\.(3dm|3ds|3mf|abc|amf|blend|brep|c4d|coff|dae|drc|dxf|fbx|ifc|ige?s|lwo|max|mesh|msh|skp|sldprt|ste?p"
    r"|usd[acz]?|vrml?|vt[kpu]|wrl|wrz|x3d|(obj|off|ply|stl|glb|gltf)\.(gz|bz2|xz|zst|zip|7z|bak|txt))$",
    re.IGNORECASE,
)
_MESH_START = re.compile(rb"\A(glTF|ply\s+format|C?OFF\s*\d|solid.*\s+facet)|^v( +[-+.\deE]+){3}", re.MULTILINE)


def is_mesh(path: Path) -> bool:
    return path.suffix.lower() in (*_MESH_PARSERS, *GLTF_SUFFIXES)


def is_unread_mesh(path: Path) -> bool:
    """Whether a file looks like a mesh, but is in another format, is packed, or has lost its extension."""
    if _OTHER_MESH_NAME.search(path.name):
        return True
    if path.suffix.lower() not in ("", ".txt") or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return bool(_MESH_START.search(file.read(1024)))


def is_geometry(path: Path) -> bool:
    return is_mesh(path) or path.suffix.lower() in (".xyz", ".npy")


def read_geometry(path: Path) -> Mesh:
    """A mesh or a point cloud, which has no faces, in float64 and in the file's own coordinates."""
    suffix = path.suffix.lower()
    polygons: Polygons = []
    with reading(path):
        if suffix == ".npy":
            vertices = _read_point_array(path)
        elif suffix in _TABLE_SUFFIXES:
            table = read_table(path, ("x", "y", "z"), max_bytes=MAX_BYTES)
            vertices = np.array(table.columns, np.float64).T.copy()
        elif suffix in GLTF_SUFFIXES:
            vertices, polygons = read_gltf(path)
        elif suffix in _MESH_PARSERS:
            vertices, polygons = _MESH_PARSERS[suffix](path.read_bytes())
        else:
            raise ValueError(f"the format is unknown. Give a mesh ({MESH_FORMATS}) or points (PLY, XYZ or NPY).")
        if not len(vertices):
            raise ValueError("it holds no points")
        return Mesh(vertices[:, :3], triangulate(vertices, polygons))


def _read_point_array(path: Path) -> np.ndarray:
    points = read_npy(path).astype(np.float64)
    if points.ndim != 2 or points.shape[1] < 3 or points.shape[0] == 3 < points.shape[1]:
        raise ValueError(f"it should hold a row of x, y, z for each point, not shape {list(points.shape)}")
    return points


def check_points(points: np.ndarray, path: Path, name: str = "points") -> np.ndarray:
    """`points` if they are finite and [N, 3]."""
    if points.ndim != 2 or points.shape[1] != 3 or not len(points):
        raise InputError(f"{path}: {name} must have shape [N, 3] with N > 0, not {list(points.shape)}")
    if not np.isfinite(points).all():
        rows = np.flatnonzero(~np.isfinite(points).all(1))
        raise InputError(f"{path}: {len(rows)} of the {name} are not finite, the first in row {rows[0]}. Remove them.")
    return points
