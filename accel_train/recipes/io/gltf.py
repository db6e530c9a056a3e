"""The geometry of a glTF 2.0 scene, as .glb or .gltf. trimesh passes over instances and required extensions."""

import base64
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from accel_train.errors import abridged
from accel_train.mesh import Mesh
from accel_train.recipes.io.files import reading
from accel_train.recipes.io.text import plain_text

MAX_ELEMENTS = 50_000_000  # vertices and triangles, counting every instance
MAX_PARTS = 1_000_000  # nodes, and likewise the placed primitives

_INSTANCING = "EXT_mesh_gpu_instancing"
_UNDERSTOOD = (_INSTANCING, "KHR_mesh_quantization")
_ONLY_LOOKS = ("materials", "texture", "lights", "technique", "techniques", "xmp")  # the second word of such extensions
_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_AT_REST = {"translation": (0, 0, 0), "rotation": (0, 0, 0, 1), "scale": (1, 1, 1)}
_TRIANGLES, _STRIP, _FAN = 4, 5, 6  # the modes below these are points and lines

_Json = dict[str, Any]


def read_gltf(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Vertices [V, 3] in float64 and triangles [F, 3] of the default scene, posed as it is before any animation."""
    vertices, faces = [np.empty((0, 3))], [np.empty((0, 3), np.int64)]
    start = size = 0
    try:
        for count, part in enumerate(_File(path).parts(), 1):
            vertices.append(part.vertices)
            faces.append(part.faces + start)
            start += len(part.vertices)
            size += len(part.vertices) + len(part.faces)
            _check_limits(size, count)
    except (LookupError, TypeError, AttributeError, RecursionError, struct.error, json.JSONDecodeError) as error:
        raise ValueError(f"it is truncated, or not a valid glTF file ({error!r}). Export it again.") from error
    return np.concatenate(vertices), np.concatenate(faces)


def _check_limits(elements: int = 0, parts: int = 0) -> None:
    if elements > MAX_ELEMENTS or parts > MAX_PARTS:
        raise ValueError(
            f"its scene is past the limit of {MAX_ELEMENTS:,} vertices and triangles, or of {MAX_PARTS:,} parts. "
            "Simplify it."
        )


class _File:
    """A glTF document with its buffers."""

    def __init__(self, path: Path) -> None:
        text, binary = _chunks(path.read_bytes())
        self.document: _Json = json.loads(plain_text(text))
        if not (version := str(self.document["asset"].get("version", 2))).startswith("2"):
            raise ValueError(f"it is glTF {version}. Export it as glTF 2.0.")
        required = [name for name in self.document.get("extensionsRequired", ()) if name not in _UNDERSTOOD]
        if unknown := [name for name in required if name.partition("_")[2].split("_")[0] not in _ONLY_LOOKS]:
            raise ValueError(f"it requires the extension {abridged(unknown)}, which is not read. Export it without.")
        buffers = self.document.get("buffers", ())
        self.buffers = [_linked(buffer["uri"], path) if "uri" in buffer else binary for buffer in buffers]

    def parts(self) -> Iterator[Mesh]:
        """Each primitive, once for every place at which the scene shows it."""
        placed = list(self._nodes())
        world = dict(placed)
        for index, matrix in placed:
            node = self.document["nodes"][index]
            if "mesh" not in node:
                continue
            mesh = self.document["meshes"][node["mesh"]]
            for primitive in mesh["primitives"]:
                if "POSITION" not in primitive["attributes"]:
                    continue
                points = self._positions(primitive, node.get("weights", mesh.get("weights", ())))
                faces = self._triangles(primitive, len(points))
                if "skin" in node and "JOINTS_0" in primitive["attributes"]:  # its joints place it, and not its node
                    yield Mesh(self._skinned(points, primitive["attributes"], node["skin"], world), faces)
                    continue
                for place in (matrix @ instance for instance in self._instances(node)):
                    is_mirrored = np.linalg.det(place[:3, :3]) < 0
                    yield Mesh(points @ place[:3, :3].T + place[:3, 3], faces[:, ::-1] if is_mirrored else faces)

    def _nodes(self) -> Iterator[tuple[int, np.ndarray]]:
        """The scene's nodes, with their matrices in the world. A file without scenes shows all its nodes."""
        nodes = self.document.get("nodes", [])
        if scenes := self.document.get("scenes"):
            roots = scenes[self.document.get("scene", 0)].get("nodes", [])
        else:
            roots = sorted(set(range(len(nodes))) - {child for node in nodes for child in node.get("children", ())})
        waiting: list[tuple[int, np.ndarray, int]] = [(root, np.eye(4), 1) for root in roots]
        count = 0
        while waiting:
            index, parent, depth = waiting.pop()
            if depth > len(nodes):
                raise ValueError("a node of its scene is missing, or is its own ancestor. Export it again.")
            _check_limits(parts=(count := count + 1))
            matrix = parent @ _matrix(nodes[index])
            yield index, matrix
            waiting += [(child, matrix, depth + 1) for child in nodes[index].get("children", ())]

    def _instances(self, node: _Json) -> Iterator[np.ndarray]:
        attributes = node.get("extensions", {}).get(_INSTANCING, {}).get("attributes", {})
        columns = {name: self._array(attributes[name.upper()]) for name in _AT_REST if name.upper() in attributes}
        if not columns:
            yield np.eye(4)
        for row in zip(*columns.values(), strict=True):
            yield _matrix(dict(zip(columns, row, strict=True)))

    def _positions(self, primitive: _Json, weights: list[float]) -> np.ndarray:
        """With the morph targets at their stated weights."""
        position = primitive["attributes"]["POSITION"]
        if "bufferView" not in self.document["accessors"][position] and primitive.get("extensions"):
            raise ValueError(f"its geometry needs {abridged(primitive['extensions'])}. Export it without compression.")
        points = self._array(position).astype(np.float64)
        for weight, target in zip(weights, primitive.get("targets", ()), strict=False):
            if weight and "POSITION" in target:
                points += weight * self._array(target["POSITION"])
        return points

    def _triangles(self, primitive: _Json, vertex_count: int) -> np.ndarray:
        has_indices = "indices" in primitive
        corners = self._array(primitive["indices"]).ravel().astype(np.int64) if has_indices else np.arange(vertex_count)
        if (corners >= vertex_count).any():
            raise ValueError(f"a primitive uses a vertex that is not among its {vertex_count}")
        mode, first = primitive.get("mode", _TRIANGLES), np.arange(len(corners) - 2)
        if mode in range(_TRIANGLES):
            return np.empty((0, 3), np.int64)
        if mode == _TRIANGLES and len(corners) % 3 == 0:
            return corners.reshape(-1, 3)
        if mode == _STRIP:  # every other triangle is turned, so that all face one way
            return corners[np.stack([first, first + 1 + first % 2, first + 2 - first % 2], 1)]
        if mode == _FAN:
            return corners[np.stack([first + 1, first + 2, 0 * first], 1)]
        raise ValueError(f"a primitive of mode {mode} cannot have {len(corners)} corners. Export it again.")

    def _skinned(self, points: np.ndarray, attributes: _Json, index: int, world: dict[int, np.ndarray]) -> np.ndarray:
        skin = self.document["skins"][index]
        joints = np.stack([world[joint] for joint in skin["joints"]])
        if "inverseBindMatrices" in skin:
            joints = joints @ self._array(skin["inverseBindMatrices"]).reshape(-1, 4, 4)[: len(joints)].swapaxes(1, 2)
        blend, total = np.zeros((len(points), 3, 4)), np.zeros((len(points), 1, 1))
        for name in (name for name in attributes if name.startswith("JOINTS_")):
            weights = self._array(attributes[name.replace("JOINTS", "WEIGHTS")])
            blend += np.einsum("vj,vjab->vab", weights, joints[self._array(attributes[name]), :3])
            total += weights.sum(1)[:, None, None]
        # Old exporters leave weights that do not add up to 1. A vertex with none follows its first joint.
        first = joints[self._array(attributes["JOINTS_0"])[:, 0], :3]
        blend = np.divide(blend, total, out=first.astype(float), where=total > 0)
        return np.einsum("vab,vb->va", blend[..., :3], points) + blend[..., 3]

    def _array(self, index: int) -> np.ndarray:
        """An accessor's values, [count, width]."""
        accessor = self.document["accessors"][index]
        dtype, width = np.dtype(_DTYPES[accessor["componentType"]]), _WIDTHS[accessor["type"]]
        _check_limits(elements=accessor["count"] // 3)  # three indices make a triangle
        shape = (accessor["count"], width)
        values = self._view(accessor, dtype, shape) if "bufferView" in accessor else np.zeros(shape, dtype)
        if sparse := accessor.get("sparse"):
            indices, count = sparse["indices"], sparse["count"]
            rows = self._view(indices, np.dtype(_DTYPES[indices["componentType"]]), (count, 1))
            values[rows.ravel()] = self._view(sparse["values"], dtype, (count, width))
        if accessor.get("normalized") and dtype.kind != "f":
            return np.maximum(values / np.iinfo(dtype).max, -1)
        return values

    def _view(self, source: _Json, dtype: np.dtype, shape: tuple[int, int]) -> np.ndarray:
        view = self.document["bufferViews"][source["bufferView"]]
        data = memoryview(self.buffers[view["buffer"]])[view.get("byteOffset", 0) :][: view["byteLength"]]
        row_bytes = shape[1] * dtype.itemsize
        offset, stride = source.get("byteOffset", 0), view.get("byteStride") or row_bytes
        if offset + stride * (shape[0] - 1) + row_bytes > len(data):
            raise ValueError("a buffer ends before all that the file announces. Copy or export it again.")
        return np.ndarray(shape, dtype, data, offset, (stride, dtype.itemsize)).copy()


def _chunks(data: bytes) -> tuple[bytes, bytes]:
    """The JSON, and the buffer that a GLB holds after it."""
    if not data.startswith(b"glTF"):
        return data, b""
    (length,) = struct.unpack_from("<I", data, 12)
    return data[20 : 20 + length], data[28 + length :]


def _linked(uri: str, path: Path) -> bytes:
    """A buffer that is written out in the file, or lies beside it. Nothing is fetched."""
    if uri.startswith("data:"):
        return base64.b64decode(uri.partition(",")[2])
    relative = unquote(uri).replace("\\", "/")
    if urlsplit(relative).scheme or relative.startswith("/"):
        raise ValueError(f"its buffer is at {uri[:100]!r}. Put that beside the file, and give a relative path.")
    if not (file := path.parent / relative).is_file():
        raise ValueError(f"its buffer {file} is missing. Copy that file too.")
    with reading(file):
        return file.read_bytes()


def _matrix(node: _Json) -> np.ndarray:
    """The transform [4, 4] of a node or an instance."""
    if "matrix" in node:
        return np.array(node["matrix"], np.float64).reshape(4, 4).T
    translation, rotation, scale = (np.array(node.get(name, rest), np.float64) for name, rest in _AT_REST.items())
    x, y, z, w = rotation / (np.linalg.norm(rotation) or 1)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3] = (np.eye(3) + 2 * w * cross + 2 * cross @ cross) * scale
    matrix[:3, 3] = translation
    return matrix
