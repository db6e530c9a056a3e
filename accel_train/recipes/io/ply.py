"""PLY files, text or binary. trimesh cannot read binary ones that mix triangles and quads, as Blender's do."""

import re
from array import array
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accel_train.recipes.io.polygons import Polygons
from accel_train.recipes.io.text import plain_numbers, plain_text
from accel_train.runtime.files import write_file

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TRUNCATED = "it ends before all that its header announces. Copy or export it again."


_Values = np.ndarray | list  # of one property, for every row


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None = None  # for a list


@dataclass
class _Element:
    name: str
    rows: int
    columns: list[_Property] = field(default_factory=list)


def parse_ply(data: bytes) -> tuple[np.ndarray, Polygons]:
    """Vertices [V, 3] in float64, and polygons, of which a point cloud has none."""
    if b"\0" in data[:4]:
        data = plain_text(data).encode()
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r|$)", data)
    if not end:
        raise ValueError("it has no PLY header")
    order, elements = _header(plain_text(data[: end.start()]))
    body = data[end.end() :]
    if order == "=":  # once parsed, text is a binary body in which every value is a float64
        first_line = plain_text(data[: end.end()]).count("\n") + 1
        body = _text_values(plain_text(body), elements, first_line).tobytes()
    tables, offset = {}, 0
    for element in elements:
        tables[element.name], offset = _table(element, body, offset)
    if body[offset:].strip(b"\0\x1a \t\r\n"):
        raise ValueError(f"it holds {len(body) - offset} bytes more than its header announces. Export it again.")
    if any(element.name == "tristrips" and element.rows for element in elements):
        raise ValueError("it holds triangle strips (tristrips). Export it with faces.")
    vertex, face = tables.get("vertex", {}), tables.get("face", {})
    if not {"x", "y", "z"} <= vertex.keys():
        raise ValueError("it has no vertices with x, y and z")
    vertices = np.stack([vertex[axis] for axis in "xyz"], 1).astype(np.float64)
    if any(map(len, face.values())) and not {"vertex_indices", "vertex_index"} & face.keys():
        raise ValueError("its faces have no list named vertex_indices. Rename it in the header, or export it again.")
    return vertices, face.get("vertex_indices", face.get("vertex_index", []))


def _header(text: str) -> tuple[str, list[_Element]]:
    order = "="
    elements: list[_Element] = []

    def dtype(name: str) -> np.dtype:
        return np.dtype("f8" if order == "=" else order + np.dtype(_TYPES.get(name, name)).str[1:])

    for line in text.lower().splitlines():
        try:
            match line.split("#")[0].split():
                case ["format", name, *_]:
                    order = _ORDERS[name]
                case ["element", name, rows]:
                    elements.append(_Element(name, int(rows)))
                case ["property", "list", length, kind, name]:
                    elements[-1].columns.append(_Property(name, dtype(kind), dtype(length)))
                case ["property", kind, name]:
                    elements[-1].columns.append(_Property(name, dtype(kind)))
                case ["format" | "element" | "property", *_]:
                    raise LookupError(line)
        except (LookupError, TypeError, ValueError, SyntaxError) as error:
            raise ValueError(f"its header has a line that makes no sense: {line!r}") from error
    return order, elements


def _text_values(text: str, elements: list[_Element], first_line: int) -> np.ndarray:
    """The values that the header announces. Each line is a row, and whatever follows a row's values is left out.

    Where lines and rows differ in number, a row may take several whole lines, or a line hold several whole rows.
    """
    bare = plain_numbers(re.sub(r"(#|comment\b).*", "", text))
    lines = [(number, line) for number, line in enumerate(bare.split("\n"), first_line) if line.strip()]
    elements = [element for element in elements if element.columns]
    spare_lines = len(lines) - sum(element.rows for element in elements)
    unread, values = iter(lines), array("d")
    words: deque[str] = deque()
    number = first_line

    def take(may_start_a_line: bool) -> float:
        nonlocal number
        if not words:
            if not may_start_a_line:
                raise ValueError(f"line {number} has fewer values than its header announces. Export it again.")
            number, line = next(unread, (0, ""))
            if not line:
                raise ValueError(_TRUNCATED)
            words.extend(line.split())
        try:
            values.append(float((word := words.popleft()).replace(",", ".")))
        except ValueError:
            raise ValueError(f"line {number} should hold numbers, not {word[:60]!r}. Correct it.") from None
        return values[-1]

    for element in elements:
        for _ in range(element.rows):
            for position, column in enumerate(element.columns):
                value = take(may_start_a_line=position == 0 or spare_lines > 0)
                for _ in range(0 if column.length_dtype is None else int(value)):
                    take(may_start_a_line=spare_lines > 0)
            if spare_lines >= 0:
                words.clear()
    if words or (number := next(unread, (0, ""))[0]):
        raise ValueError(f"line {number} lies beyond the rows that its header announces. Correct the header's counts.")
    return np.array(values)


def _row(element: _Element, body: bytes, offset: int) -> Iterator[tuple[str, np.ndarray, int]]:
    """Each property of the row at `offset`, and the offset after it. A list's length comes as `<name> length`."""
    for name, kind, length in element.columns:
        shape: tuple[int, ...] = ()
        if length is not None:
            if offset + length.itemsize > len(body):
                raise ValueError(_TRUNCATED)
            size = np.ndarray((), length, body, offset)
            shape, offset = (int(size),), offset + length.itemsize
            yield f"{name} length", size, offset
        end = offset + kind.itemsize * (shape[0] if shape else 1)
        if not offset <= end <= len(body):
            raise ValueError(_TRUNCATED)
        yield name, np.ndarray(shape, kind, body, offset), end
        offset = end


def _table(element: _Element, body: bytes, offset: int) -> tuple[Mapping[str, _Values], int]:
    """An element's columns by name, and the offset after it."""
    if element.rows <= 0 or not element.columns:
        return {column.name: [] for column in element.columns}, offset
    first = np.dtype([(name, value.dtype, value.shape) for name, value, _ in _row(element, body, offset)])
    names = first.names or ()
    lengths = [name for name in names if name.endswith(" length")]
    end = offset + first.itemsize * element.rows
    if end <= len(body):
        rows = np.frombuffer(body, first, element.rows, offset)
        if all((rows[name] == rows[name][0]).all() for name in lengths):  # every row is laid out like the first
            return {name: rows[name] for name in names}, end
    if not lengths:
        raise ValueError(_TRUNCATED)
    columns: dict[str, list] = {name: [] for name in names}
    for _ in range(element.rows):
        for name, value, end in _row(element, body, offset):
            columns[name].append(value)
            offset = end
    return columns, offset


def write_ply(path: Path, points: np.ndarray, colors: np.ndarray) -> None:
    """Write `points` [N, 3] with `colors` [N, 3] from 0 to 255, in binary."""
    vertices = np.empty(len(points), [("point", "<f4", 3), ("color", "u1", 3)])
    vertices["point"], vertices["color"] = points, colors.round()
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(points)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    write_file(path, "\n".join(header).encode() + vertices.tobytes())
