"""Making a mesh fit for winding numbers (Jacobson et al., 2013; Barill et al., 2018)."""

import numpy as np

from accel_train.errors import require
from accel_train.mesh import Mesh, area_vectors

pcu = require("point_cloud_utils", "triplane")
sparse = require("scipy.sparse", "triplane")
csgraph = require("scipy.sparse.csgraph", "triplane")
spatial = require("scipy.spatial", "triplane")

WELD_DISTANCE = 1e-5  # in a shape that spans [-1, 1]


def winding_numbers(mesh: Mesh, points: np.ndarray) -> np.ndarray:
    """1 inside a closed surface that faces outwards, 0 outside, and in between near a hole."""
    vertices, points = (np.ascontiguousarray(array, np.float32) for array in (mesh.vertices, points))
    faces = np.ascontiguousarray(mesh.faces, np.int32)
    return np.atleast_1d(pcu.triangle_soup_fast_winding_number(vertices, faces, points))


def repair(mesh: Mesh) -> tuple[Mesh, dict[str, int]]:
    """A mesh within [-1, 1], welded, without doubled faces and facing outwards; and counts of what was done.

    Holes are counted as `open_edges` and stay open: the winding number closes them smoothly.
    """
    vertices, merged = _weld(mesh.vertices)
    faces = merged[mesh.faces]
    faces = faces[(faces != np.roll(faces, 1, 1)).all(1)]
    done = {"welded_vertices": len(mesh.vertices) - len(vertices), "degenerate_faces": len(mesh.faces) - len(faces)}
    if not len(faces):
        return Mesh(vertices, faces), done

    count = len(faces)
    rolled = np.take_along_axis(faces, (faces.argmin(1)[:, None] + np.arange(3)) % 3, 1)
    faces = faces[_is_first(rolled)]
    # Two solids that touch share faces back to back, and these must stay: they cancel.
    sound = _in_solid(Mesh(vertices, faces))
    keep = sound | _is_first(np.sort(faces))
    faces, sound = faces[keep], sound[keep]
    done["doubled_faces"] = count - len(faces)

    flip, unsure = np.zeros((2, len(faces)), bool)
    if not sound.all():
        flip[~sound], unsure[~sound] = _agree_with_neighbours(Mesh(vertices, faces[~sound]))
    flip ^= _inside_out(Mesh(vertices, _flipped(faces, flip)), unsure)
    faces = _flipped(faces, flip)
    done |= {"flipped_faces": int(flip.sum()), "open_edges": int((np.bincount(_edges(faces)[0]) == 1).sum())}
    return Mesh(vertices, faces), done


def _flipped(faces: np.ndarray, flip: np.ndarray) -> np.ndarray:
    return np.where(flip[:, None], faces[:, ::-1], faces)


def _is_first(rows: np.ndarray) -> np.ndarray:
    first = np.zeros(len(rows), bool)
    first[np.unique(rows, axis=0, return_index=True)[1]] = True
    return first


def _components(size: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The connected component of each node of a graph, given the two ends of its links."""
    graph = sparse.coo_matrix((np.ones(len(first), bool), (first, second)), (size, size))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def _weld(vertices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct vertices, and where each old one went."""
    _, first, cell = np.unique(np.round(vertices * (4 / WELD_DISTANCE)), axis=0, return_index=True, return_inverse=True)
    pairs = spatial.KDTree(vertices[first]).query_pairs(WELD_DISTANCE, output_type="ndarray")
    group = _components(len(first), *pairs.T)
    return vertices[first[np.unique(group, return_index=True)[1]]], group[cell.ravel()]


def _edges(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each side of each face, flat: the number of its edge, and its direction along it as ±1."""
    start, end = faces.ravel(), np.roll(faces, -1, 1).ravel()
    codes = np.minimum(start, end) * (faces.max() + 1) + np.maximum(start, end)
    return np.unique(codes, return_inverse=True)[1], np.sign(end - start)


def _pieces(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each face's connected piece, and for each piece whether it is closed and consistently oriented."""
    edge, direction = _edges(faces)
    nodes = len(faces) + edge.max() + 1  # the faces, then the edges
    piece = _components(nodes, np.arange(faces.size) // 3, len(faces) + edge)[: len(faces)]
    is_unmatched = np.bincount(edge, direction)[edge] != 0
    return piece, np.bincount(np.repeat(piece, 3), is_unmatched) == 0


def _volumes(mesh: Mesh, group: np.ndarray) -> np.ndarray:
    """The signed volume of each group of faces, seen from the group's own centre."""
    centres = mesh.vertices[mesh.faces].mean(1)
    middles = np.stack([np.bincount(group, axis) for axis in centres.T], 1) / np.bincount(group).clip(1)[:, None]
    return np.bincount(group, ((centres - middles[group]) * area_vectors(mesh)).sum(1) / 3)


def _in_solid(mesh: Mesh) -> np.ndarray:
    piece, closed = _pieces(mesh.faces)
    return (closed & (np.abs(_volumes(mesh, piece)) > 1e-12))[piece]


def _agree_with_neighbours(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Which faces to flip so that neighbours agree, and which lie where the file favours neither side."""
    count = len(mesh.faces)
    edge, direction = _edges(mesh.faces)
    sides = np.argsort(edge, kind="stable")
    one, other = sides[np.bincount(edge)[edge[sides]] == 2].reshape(-1, 2).T
    # Node f is face f as it is, and node count + f is that face flipped. Linked nodes agree.
    twist = count * (direction[one] == direction[other])
    starts, ends = np.r_[one // 3, one // 3 + count], np.r_[other // 3 + twist, other // 3 + count - twist]
    kept, turned = _components(2 * count, starts, ends).reshape(2, count)
    flip, patch = turned < kept, np.minimum(kept, turned)

    areas = np.linalg.norm(area_vectors(mesh), axis=1)
    share = np.bincount(patch, areas * flip) / np.bincount(patch, areas).clip(1e-30)
    unsure = np.abs(share - 0.5) < 0.3
    inwards = _volumes(Mesh(mesh.vertices, _flipped(mesh.faces, flip)), patch) < 0
    return flip ^ np.where(unsure, inwards, share > 0.5)[patch], unsure[patch]


def _inside_out(mesh: Mesh, unsure: np.ndarray) -> np.ndarray:
    """Which faces belong to pieces that face the wrong way. Only the wall of a cavity should face inwards."""
    piece, closed = _pieces(mesh.faces)
    volumes = _volumes(mesh, piece)
    largest = np.abs(volumes).argmax()
    inverted = (volumes[largest] if closed[largest] else _volumes(mesh, np.zeros_like(piece))[0]) < 0
    inwards = closed & ((volumes < 0) != inverted)
    flip = inwards[piece] != inverted
    tested = (inwards[piece] | (closed[piece] & unsure)) & area_vectors(mesh).any(1)
    if not tested.any():
        return flip
    outwards = Mesh(mesh.vertices, _flipped(mesh.faces, flip))
    normals = area_vectors(outwards)[tested]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    around = winding_numbers(outwards, mesh.vertices[mesh.faces[tested]].mean(1) + 10 * WELD_DISTANCE * normals)
    depth = np.where(np.bincount(piece, tested) > 0, np.inf, 0)  # how many other pieces enclose all of it
    np.minimum.at(depth, piece[tested], np.round(around))
    return flip ^ ((depth > 0) & (depth % 2 == 1))[piece]
