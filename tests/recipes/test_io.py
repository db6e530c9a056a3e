"""The readers of archives, tables and split lists, which every recipe shares."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from recipes.triplane_files import box_shape, write_layout

from accel_train import InputError
from accel_train.recipes.io import events
from accel_train.recipes.io.arrays import list_npz, read_npz
from accel_train.recipes.io.meshes import read_geometry
from accel_train.recipes.io.splits import read_split
from accel_train.recipes.io.tables import read_table
from accel_train.recipes.pointmap.frames import find_sequences
from accel_train.recipes.triplane import Shapes


def saved(text, encoding="utf-8"):
    path = Path("a.txt")
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_gives_the_arrays_asked_for_and_leaves_the_others_unread(save):
    save("a.npz", t=np.array([2**62 + 1]), p=np.float16([0.5]), names=["cat"], pickled=np.array([{}], object))
    arrays = read_npz(Path("a.npz"), "t", optional=["p", "names", "absent"], any_dtype=["names"])
    assert {key: array.tolist() for key, array in arrays.items()} == {"t": [2**62 + 1], "p": [0.5], "names": ["cat"]}
    assert arrays["p"].dtype == np.float16
    assert list(list_npz(Path("a.npz"))) == ["t", "p", "names", "pickled"]


def test_an_archives_members_need_no_extension():
    with zipfile.ZipFile("a.npz", "w") as archive, archive.open("x", "w") as member:
        np.save(member, [1, 2])
    assert read_npz(Path("a.npz"), "x")["x"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("key", "message"),
    [("absent", "lacks the key absent. Its keys are: names"), ("names", "numbers are"), ("pickled", "not a plain")],
)
def test_a_wrong_array_is_refused(key, message):
    np.savez("a.npz", names=["cat"], pickled=np.array([{}], object))
    with pytest.raises(InputError, match=rf"a\.npz.*{message}"):
        read_npz(Path("a.npz"), key, any_dtype=["pickled"])


@pytest.mark.parametrize("damage", ["cut", "changed", "password", "absent"])
def test_a_damaged_archive_is_named(damage):
    np.savez("good.npz", x=np.arange(100))
    data = bytearray(Path("good.npz").read_bytes())
    if damage == "changed":
        data[500] ^= 1
    if damage == "password":
        data[data.index(b"PK\1\2") + 8] |= 1
    if damage != "absent":
        Path("a.npz").write_bytes(data[:-30] if damage == "cut" else data)
    with pytest.raises(InputError, match=r"a\.npz"):
        read_npz(Path("a.npz"), "x")


def test_limits_hold_for_what_an_archive_unpacks_to(monkeypatch):
    np.savez_compressed("a.npz", **dict.fromkeys("xytp", np.zeros(2**16)))
    with pytest.raises(InputError, match=r"a\.npz holds 2 MiB, and the limit is 1 MiB"):
        read_npz(Path("a.npz"), "x", max_bytes=2**20)
    monkeypatch.setattr(events, "MAX_EVENTS", 2**16)
    assert len(events.read_events(Path("a.npz"), 1, 1).t) == 2**16
    monkeypatch.setattr(events, "MAX_EVENTS", 2**15)
    with pytest.raises(InputError, match="limit of 32,768 events"):
        events.read_events(Path("a.npz"), 1, 1)


@pytest.mark.parametrize("read", [read_table, read_split])
def test_text_has_a_limit(read):
    with pytest.raises(InputError, match=r"a\.txt holds 2 MiB, and the limit is 1 MiB"):
        read(saved("1\n" * 2**20), max_bytes=2**20)


@pytest.mark.parametrize(
    "text",
    [
        "[[1.5, 2, 3],\n [4, 5, -6]]",
        "[1,5 2 3],\n[4 5 −6]",
        '"1.5,2,3"\n"4,5,-6"',
        '"1,5","2","3"\n"4","5","-6"',
        "'1.5'|'2'|'3'\n4|5|-6",
        "1.5,2,3,\n4,5,-6",
        ";1,5;2;3\n;;;\n;4;5;-6",
        "1.5 2 \\\n 3\n4 5 -6\x1a",
        "3D scan\n2\n1.5 2 3\n% half way\n// nearly\n4 5 -6",
        "Points x y z\nwidth 640 height 480\n1.5 2 3\r\r\n4 5 -6\0",
    ],
)
def test_matrices_and_point_clouds_take_the_same_forms(text):
    path = saved(text)
    assert [column.tolist() for column in read_table(path).columns] == [[1.5, 4], [2, 5], [3, -6]]
    assert read_geometry(path).vertices.tolist() == [[1.5, 2, 3], [4, 5, -6]]


@pytest.mark.parametrize(
    "text",
    [
        "//Z,X,Y\n3,1.5,2,0\n-6,4,5,0",
        "# id x y z\n7 1.5 2 3\n8 4 5 -6",
        "# Format: x y z\n1.5 2 3 0\n4 5 -6 0",
        "% z x y\n3 1.5 2\n-6 4 5",
        "# columns are x y z\n1.5 2 3 0 0 0\n4 5 -6 0 0 0",
        "z (m) x [m] y(m)\n3 1.5 2\n-6 4 5",
        "Point ID\tx\ty\tz\tred\n7\t1.5\t2\t3\t0\n8\t4\t5\t-6\t0",
        "a,b,c,x,y,z,d\nleg,oak,old,1.5,2,3,\nseat,,new,4,5,-6,ok",
        "x y z\n1.5 2 3 255\n4 5 -6 255",
    ],
)
def test_a_header_picks_the_columns(text):
    assert read_geometry(saved(text)).vertices.tolist() == [[1.5, 2, 3], [4, 5, -6]]


def test_events_keep_every_digit_of_their_times_beside_other_columns():
    path = saved(f"camera;x;y;Time (ns);pol\nleft;1;2;{2**62 + 1};1\nleft;3;4;{2**62 + 2};0")
    columns = [column.tolist() for column in events.read_events(path, 9, 9)]
    assert columns == [[1, 3], [2, 4], [2**62 + 1, 2**62 + 2], [1, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n#N/A,#N/A,#N/A\n4,5,6",
        "x y z\n0.5 n/a n/a\n4 5 6",
        "1,2,3,4\n5,,7,8",
        "\n1 250,5;2;3\n4 250,5;5;6",
        '\n"1,250.5",2,3\n"4,250.5",5,6',
        "\n1\xa0250,5\t2\t3\n4\xa0250,5\t5\t6",
        "\n1:2:3\n4:5:6",
        "\n(1 2)\n(4 5)",
    ],
)
@pytest.mark.parametrize("names", [(), ("x", "y", "z")])
def test_no_doubtful_row_is_dropped_or_shifted(text, names):
    with pytest.raises(InputError, match=r"a\.txt, line 2"):
        read_table(saved(text), names)


def test_an_unnamed_index_is_not_taken_for_x():
    with pytest.raises(InputError, match="seems to number the rows"):
        read_geometry(saved("\tx\ty\tz\n0\t1.5\t2\t3\n1\t4\t5\t-6"))


SPLIT = '# ours\r\n\r\n"é 1",,\r\n  b\\c # good\r\n;;\r\nd#2;\x1a'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_split_list_gives_names_with_their_lines(encoding):
    entries = read_split(saved(SPLIT, encoding))
    assert [(entry.line, entry.name) for entry in entries] == [(3, "é 1"), (4, "b/c"), (6, "d#2")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be"])
def test_a_split_list_whose_encoding_has_no_mark_is_refused(encoding):
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read_split(saved(SPLIT, encoding))


def test_sequences_and_shapes_take_the_same_split_list(tmp_path):
    names = ["é 1", "b/c", "d#2"]
    for name in [*names, "take", "take # 2"]:
        folder = Path("frames", name)
        folder.mkdir(parents=True)
        (folder / "a.color.png").touch()
        (folder / "a.depth.png").touch()
        np.savetxt(folder / "a.pose.txt", np.eye(4))
    found = find_sequences(Path("frames"), saved(f"{SPLIT}\ntake # 2"))
    assert list(found) == [Path("frames", name) for name in [*names, "take # 2"]]

    root = write_layout(tmp_path / "shapes", "labelled", {name: box_shape(0) for name in [*names, "other"]})
    saved(SPLIT).rename(root / "chair/val.lst")
    shapes = Shapes(root)
    assert [shapes.sample_name(index) for index in range(len(shapes))] == [f"chair/{name}" for name in names]
    saved("take").rename("frames/under_root.txt")
    assert list(find_sequences(Path("frames"), Path("under_root.txt").absolute())) == [Path("frames/take")]
