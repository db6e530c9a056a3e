"""A reader of meshes and scans uses all of what a file says, or refuses it by name."""

import base64
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import trimesh
from recipes.triplane_files import CORNERS, QUADS, TRIANGLES, obj_text, off_text, ply_binary, ply_header, rows, write
from scipy.spatial.transform import Rotation

from accel_train import InputError
from accel_train.mesh import area_vectors
from accel_train.recipes.io import gltf
from accel_train.recipes.io.meshes import read_geometry
from accel_train.recipes.io.splits import find_split
from accel_train.recipes.triplane import Shapes

CUBE = np.float32((CORNERS + 1) / 2)


class Scene:
    """A glTF document that starts as one node with a unit cube."""

    def __init__(self):
        self.data = b""
        self.document = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": [], "scenes": [{"nodes": [0]}]}
        self.primitive = {"attributes": {"POSITION": self.add(CUBE)}, "indices": self.add(np.uint16(TRIANGLES.ravel()))}
        self.node = {"mesh": 0}
        self.document |= {"nodes": [self.node], "meshes": [{"primitives": [self.primitive]}]}

    def view(self, values, **more):
        view = {"buffer": 0, "byteOffset": len(self.data), "byteLength": values.nbytes}
        self.document["bufferViews"].append(view | more)
        self.data += values.tobytes() + bytes(-values.nbytes % 4)
        return len(self.document["bufferViews"]) - 1

    def add(self, values, **more):
        kind = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}[values[0].size]
        code = {"uint8": 5121, "int16": 5122, "uint16": 5123, "float32": 5126}[values.dtype.name]
        accessor = {"bufferView": self.view(values), "componentType": code, "count": len(values), "type": kind}
        self.document["accessors"].append(accessor | more)
        return len(self.document["accessors"]) - 1

    def save(self, form="glb", uri="a%20b.bin"):
        buffer = {"byteLength": len(self.data)}
        if form == "linked":
            buffer["uri"] = uri
            write(Path("in/a b.bin"), self.data)
        if form == "embedded":
            buffer["uri"] = "data:application/octet-stream;base64," + base64.b64encode(self.data).decode()
        text = json.dumps(self.document | {"buffers": [buffer]}).encode()
        if form != "glb":
            return write(Path("in/a.gltf"), b"\xef\xbb\xbf" + text)
        text += b" " * (-len(text) % 4)
        chunks = (
            struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(self.data), b"BIN") + self.data
        )
        return write(Path("in/a.glb"), struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)

    def read(self, form="glb"):
        return read_geometry(self.save(form))


def volume(mesh):
    """Signed, and seen from a point off every face's plane, so that one missing or turned face changes it."""
    return ((mesh.vertices[mesh.faces[:, 0]] - [-7, 11, 13]) * area_vectors(mesh)).sum() / 3


@pytest.mark.parametrize("form", ["glb", "linked", "embedded"])
@pytest.mark.parametrize("mode", [4, 5, 6])
@pytest.mark.parametrize("is_indexed", [True, False])
def test_every_form_and_mode_of_gltf_gives_the_cube(form, mode, is_indexed):
    scene = Scene()
    primitives = [{"attributes": {"POSITION": 0}, "mode": other} for other in range(4)]  # points and lines
    for corners in np.uint8(QUADS[:, {4: [0, 1, 2, 0, 2, 3], 5: [0, 1, 3, 2], 6: [0, 1, 2, 3]}[mode]]):
        indices = {"indices": scene.add(corners)} if is_indexed else {}
        primitives.append(
            {"attributes": {"POSITION": 0 if indices else scene.add(CUBE[corners])}, "mode": mode, **indices}
        )
    scene.document["meshes"] = [{"primitives": primitives}]
    mesh = scene.read(form)
    assert len(mesh.faces) == 12 and volume(mesh) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(5))
def test_instances_within_nested_and_mirrored_nodes(seed):
    rng = np.random.default_rng(seed)
    scene = Scene()
    moves, scales = np.float32(rng.normal(size=(2, 3, 3)))
    turns = Rotation.from_quat(rng.normal(size=(3, 4)))
    rotation = scene.add(np.int16(np.round(turns.as_quat() * 32767)), normalized=True)
    attributes = {"TRANSLATION": scene.add(moves), "ROTATION": rotation, "SCALE": scene.add(scales)}
    scene.node |= {"extensions": {"EXT_mesh_gpu_instancing": {"attributes": attributes}}, "scale": [-2, 1, 1]}
    outer = np.vstack([rng.normal(size=(3, 4)), [0, 0, 0, 1]])
    scene.document["nodes"] += [{"children": [0], "matrix": outer.T.ravel().tolist()}, {"mesh": 0}]
    scene.document |= {"scenes": [{"nodes": [2]}, {"nodes": [1]}], "scene": 1}
    scene.document["extensionsRequired"] = ["EXT_mesh_gpu_instancing", "KHR_materials_unlit", "EXT_texture_webp"]
    inner = np.concatenate([turns[i].apply(CUBE * scales[i]) + moves[i] for i in range(3)]) * [-2, 1, 1]
    mesh = scene.read()
    assert np.allclose(mesh.vertices, inner @ outer[:3, :3].T + outer[:3, 3], atol=2e-3)
    assert volume(mesh) == pytest.approx(2 * abs(np.linalg.det(outer)) * np.abs(scales.prod(1)).sum(), rel=1e-5)


def test_strided_quantized_sparse_and_morphed_positions():
    scene = Scene()
    padded = np.uint8(np.pad(255 * CUBE, [(0, 0), (1, 0)], constant_values=7))
    stored = {"bufferView": scene.view(padded, byteStride=4), "byteOffset": 1, "componentType": 5121}
    scene.document["accessors"][0] |= stored | {"normalized": True}
    top = {"bufferView": scene.view(np.uint8([1, 3, 5, 7])), "componentType": 5121}
    sparse = {"count": 4, "indices": top, "values": {"bufferView": scene.view(np.float32([[0, 0, 4]] * 4))}}
    scene.document["accessors"].append({"componentType": 5126, "count": 8, "type": "VEC3", "sparse": sparse})
    scene.primitive["targets"] = [{"POSITION": 2}]
    assert np.array_equal(scene.read().vertices, CUBE)
    scene.document["meshes"][0]["weights"] = [0.5]
    assert np.array_equal(scene.read().vertices, CUBE * [1, 1, 3])


@pytest.mark.parametrize("totals", [[1] * 8, [0, 0.5, 2, 1, 0.25, 4, 1, 0.5]])
def test_a_skinned_mesh_follows_its_joints_and_not_its_node_whatever_its_weights_add_up_to(totals):
    scene = Scene()
    weights = np.float32([[1 - z / 2, z / 2, 0, 0] for z in CUBE[:, 2]]) * np.float32(totals)[:, None]
    scene.primitive["attributes"] |= {
        "JOINTS_0": scene.add(np.uint8([[0, 1, 0, 0]] * 8)),
        "WEIGHTS_0": scene.add(weights),
    }
    unbind = np.float32([np.eye(4), np.eye(4)])
    unbind[1, 3, 2] = -1  # in column-major order
    scene.document["skins"] = [{"joints": [1, 2], "inverseBindMatrices": scene.add(unbind)}]
    scene.document["nodes"] += [{"children": [2]}, {"translation": [0, 0, 3]}]
    scene.node |= {"skin": 0, "scale": [9, 9, 9]}
    del scene.document["scenes"]
    assert np.array_equal(scene.read().vertices, CUBE * [1, 1, 2])


def test_a_scene_that_trimesh_wrote_as_gltf():
    ring = trimesh.creation.torus(2, 0.5)
    for name, content in trimesh.Scene(ring).export(file_type="gltf").items():
        write(Path(name), content)
    assert volume(read_geometry(Path("model.gltf"))) == pytest.approx(ring.volume)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.document.update(extensionsRequired=["KHR_draco_mesh_compression"]), "KHR_draco_mesh_compression"),
        (lambda s: s.document.update(extensionsRequired=["ACME_bend"]), "requires the extension ACME_bend"),
        (lambda s: s.document.update(asset={"version": "1.0"}), "glTF 1.0"),
        (lambda s: s.primitive.update(mode=7), "mode 7"),
        (lambda s: s.document["accessors"][1].update(count=35), "35 corners"),
        (lambda s: s.document["accessors"][0].update(count=7), "not among its 7"),
        (lambda s: s.document["accessors"][0].update(count=10**12), "past the limit"),
        (lambda s: s.node.update(children=[0]), "its own ancestor"),
        (lambda s: s.node.update(mesh=5), "not a valid glTF"),
        (lambda s: setattr(s, "data", s.data[:-8]), "a buffer ends"),
    ],
)
def test_gltf_that_cannot_be_read_in_full_is_refused(change, message):
    change(scene := Scene())
    with pytest.raises(InputError, match=rf"a\.glb: .*{message}"):
        scene.read()


def test_the_limit_counts_every_instance(monkeypatch):
    scene = Scene()
    attributes = {"SCALE": scene.add(np.ones((3, 3), np.float32))}
    scene.node["extensions"] = {"EXT_mesh_gpu_instancing": {"attributes": attributes}}
    monkeypatch.setattr(gltf, "MAX_ELEMENTS", 60)
    assert len(scene.read().faces) == 36
    monkeypatch.setattr(gltf, "MAX_ELEMENTS", 59)
    with pytest.raises(InputError, match="limit of 59"):
        scene.read()


@pytest.mark.parametrize(("uri", "message"), [("gone.bin", r"gone\.bin is missing"), ("file:a.bin", "a relative path")])
def test_a_buffer_must_lie_beside_its_file(uri, message):
    with pytest.raises(InputError, match=message):
        read_geometry(Scene().save("linked", uri))


def test_cached_labels_follow_a_linked_buffer():
    scene = Scene()
    for height in (0.5, 0.25):
        scene.data = np.float32(CUBE * [1, 1, height]).tobytes() + scene.data[CUBE.nbytes :]
        scene.save("linked")
        assert Shapes("in", label_points=1000)[0]["surface"][:, 2].max() == pytest.approx(height)


FACES = [[3, *face] for face in TRIANGLES]
HEADER = ply_header("ascii", CORNERS, TRIANGLES)  # of 10 lines


@pytest.mark.parametrize(
    "body",
    [
        rows([*corner, 200] for corner in CORNERS) + rows(FACES),
        rows(CORNERS) + rows([*face, *[0] * (number % 3)] for number, face in enumerate(FACES)),
        rows(CORNERS).replace("\n", " red\n\n") + rows(FACES),
        (rows(CORNERS) + rows(FACES)).replace(" ", "\n"),
        (rows(CORNERS) + rows(FACES)).replace("\n", " "),
    ],
    ids=["longer vertices", "longer faces", "words", "a line for each value", "one line"],
)
def test_text_ply_is_read_by_its_lines(body):
    mesh = read_geometry(write(Path("a.ply"), HEADER + body))
    assert np.array_equal(mesh.vertices, CORNERS) and np.array_equal(mesh.faces, TRIANGLES)


STL = bytes(80) + struct.pack("<I", 10) + struct.pack("<12fH", *range(12), 0) * 12


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ply", HEADER + "1 2\n3 4 5 6\n" + rows(CORNERS[2:]) + rows(FACES), "line 11 has fewer values"),
        ("a.ply", HEADER + rows(CORNERS) + "3 0 1\n" + rows(FACES[1:]), "line 19 has fewer values"),
        ("a.ply", HEADER + "1 two 3\n" + rows(CORNERS[1:]) + rows(FACES), "line 11 should hold numbers, not 'two'"),
        ("a.ply", HEADER + rows(CORNERS) + rows(FACES) + "3 0 1 2\n", "line 31 lies beyond"),
        ("a.ply", HEADER + rows(CORNERS) + rows(FACES[1:]), "ends before"),
        ("a.ply", HEADER.replace("face", "tristrips") + rows(CORNERS) + rows(FACES), "tristrips"),
        ("a.ply", ply_binary(CORNERS).replace(b"vertex 8", b"vertex 7"), "24 bytes more"),
        ("a.off", off_text(CORNERS, QUADS).replace("8 6 0", "8 5 0"), "line 16 is a face beyond the 5"),
        ("a.obj", obj_text(CORNERS, QUADS) + "surf 0 1 0 1 1 2 3 4\n", "line 15 gives a free-form surface"),
        ("a.stl", STL, "2 facets beyond the 10"),
        ("a.xyz", "0.5 foo bar\n1 2 3\n4 5 6\n", "line 1: expected a number, not 'foo'"),
        ("a.xyz", "x,y,z\n-1e-3,oops,oops\n4,5,6\n", "line 2: expected a number, not 'oops'"),
    ],
    ids=lambda value: value if len(value) < 45 else "",
)
def test_nothing_that_a_file_holds_is_dropped_or_shifted(name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_geometry(write(Path(name), content))


@pytest.mark.parametrize(
    ("above", "doubtful_line"),
    [
        *(("1 foo bar", 1), ("foo bar 3", 1), ("0.5", 1), ("-1.#IND -1.#IND -1.#IND", 1), ("x y z\nfoo bar baz", 2)),
        *(("My first scan\nx y z", None), ("2", None), ("# 1 foo bar", None), ("Scan 3", None)),
    ],
)
def test_a_title_that_may_be_a_row_is_refused(tmp_path, above, doubtful_line):
    path = write(tmp_path / "a.xyz", f"{above}\n1 2 3\n4 5 6")
    if doubtful_line:
        with pytest.raises(InputError, match=f"line {doubtful_line} may be a title"):
            read_geometry(path)
    else:
        assert read_geometry(path).vertices.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_split_list_is_also_looked_for_under_the_root(tmp_path, capsys):
    root = tmp_path / "data"
    under_root, relative = write(root / "lists/a.txt", "x"), Path("lists/a.txt")
    assert find_split(relative, root) == find_split(relative.absolute(), root) == under_root  # as a config gives it
    assert not capsys.readouterr().err
    assert find_split(tmp_path / "started/here" / relative, root) == under_root
    assert f"so {under_root} is read" in capsys.readouterr().err
    assert find_split(write(relative, "y"), root) == relative
    with pytest.raises(InputError, match=r"no split list b\.txt, nor one of that name under"):
        find_split(Path("b.txt"), root)
