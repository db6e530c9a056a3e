"""Boxes, whose insides are known exactly, written in every mesh format and dataset layout."""

import json
import struct

import numpy as np

CORNERS = np.array([[x, y, z] for x in (-1.0, 1) for y in (-1, 1) for z in (-1, 1)])
QUADS = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
TRIANGLES = np.concatenate([QUADS[:, :3], QUADS[:, [0, 2, 3]]])


def rows(values, start=""):
    return "".join(start + " ".join(map(str, np.asarray(row).tolist())) + "\n" for row in values)


def obj_text(vertices, faces):
    return rows(vertices, "v ") + rows((np.add(face, 1) for face in faces), "f ")


def off_text(vertices, faces):
    return f"OFF\n{len(vertices)} {len(faces)} 0\n" + rows(vertices) + rows([len(face), *face] for face in faces)


def stl_text(vertices, faces):
    facets = (f"facet normal 0 0 0\nouter loop\n{rows(vertices[f], 'vertex ')}endloop\nendfacet\n" for f in faces)
    return f"solid a\n{''.join(facets)}endsolid a\n"


def ply_header(kind, vertices, faces):
    axes = "".join(f"property double {axis}\n" for axis in "xyz")
    lists = f"element face {len(faces)}\nproperty list uchar int vertex_indices\n"
    return f"ply\nformat {kind} 1.0\ncomment é\nelement vertex {len(vertices)}\n{axes}{lists}end_header\n"


def ply_text(vertices, faces=()):
    return ply_header("ascii", vertices, faces) + rows(vertices) + rows([len(face), *face] for face in faces)


def ply_binary(vertices, faces=(), order="<"):
    header = ply_header("binary_little_endian" if order == "<" else "binary_big_endian", vertices, faces)
    lists = b"".join(struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces)
    return header.encode() + np.asarray(vertices, f"{order}f8").tobytes() + lists


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def box_surface(half, count, rng):
    points = rng.uniform(-1, 1, (count, 3))
    points[np.arange(count), rng.integers(3, size=count)] = rng.choice([-1, 1], count)
    return points * half


def box_shape(number, count=1003):
    """Arrays in the frame where the box spans [-1, 1]. Every coordinate is exact in float16."""
    rng = np.random.default_rng(number)
    half = rng.permutation([1, *rng.integers(3, 8, 2) / 8])
    points, surface = rng.uniform(-1.1, 1.1, (count, 3)), box_surface(half, 4000, rng)
    points, surface = (np.round(array * 512).astype(np.float32) / 512 for array in (points, surface))
    return {"points": points, "labels": (np.abs(points) < half).all(1), "surface": surface, "half": half}


def save(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)


def write_layout(root, layout, shapes, category="chair"):
    """`shapes` by name, in "vecset", "lasa", "onet" or "labelled" layout. Both splits list them all."""
    folders = {"vecset": ("ShapeNetV2_point", "ShapeNetV2_watertight"), "lasa": ("occ_data", "other_data")}
    main, other = (root / name / category for name in folders.get(layout, ("", "")))
    for name, shape in shapes.items():
        points, labels, surface = shape["points"], shape["labels"], shape["surface"]
        queries = {"vol_points": points, "vol_label": labels, "near_points": points, "near_label": labels}
        if layout == "onet":
            bits = np.packbits(labels)
            save(main / name / "points.npz", points=np.float16(points / 2), occupancies=bits, loc=[5, 5, 5], scale=7)
            save(main / name / "pointcloud.npz", points=np.float16(surface / 2))
        elif layout == "labelled":
            save(main / f"{name}.npz", **queries, surface_points=surface, loc=np.ones(3), scale=3.0)
        else:
            save(main / f"{name}.npz", **queries | ({"vol_label": labels * 1.0} if layout == "vecset" else {}))
            save(other / "4_pointcloud" / f"{name}.npz", points=surface / 4)
            np.save(main / f"{name}.npy", 4.0)
    for split in ("train", "val"):
        if layout == "lasa":
            listed = [{"model_id": name, "image_filenames": [], "partial_filenames": []} for name in shapes]
            write(main / f"{split}_par_img.json", json.dumps(listed))
        elif layout != "labelled":
            write(main / f"{split}.lst", "".join(f"{name}{'.npz' * (layout == 'vecset')}\n" for name in shapes))
    return root


def add_lasa_extras(root, shapes, category="chair"):
    """A stored scan of the +x side of each shape, and as many views as its position in the list, plus one."""
    listed = []
    for number, (name, shape) in enumerate(shapes.items()):
        other, images = root / "other_data" / category, [f"{view}.jpg" for view in range(number + 1)]
        scan = shape["surface"][shape["surface"][:, 0] > 0]
        write(other / "5_partial_points" / name / "scan.ply", ply_binary(scan / 4))
        for view in range(number + 1):
            features = np.random.default_rng(view).normal(size=(17, 6))
            save(other / "7_img_features" / name / f"{view}.npz", img_features=features)
            (other / "8_proj_matrix" / name).mkdir(parents=True, exist_ok=True)
            matrix = [[200, 0, 112, 448 + view], [0, 200, 112, 448], [0, 0, 1, 4], [0, 0, 0, 1]]
            np.save(other / "8_proj_matrix" / name / f"{view}.npy", np.array(matrix, float))
        listed.append({"model_id": name, "image_filenames": images, "partial_filenames": ["scan.ply"]})
    for split in ("train", "val"):
        write(root / "occ_data" / category / f"{split}_par_img.json", json.dumps(listed))
