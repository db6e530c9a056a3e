"""The field's dataset folders: which shapes a split reads, their categories, and what is said of those left out."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from recipes.triplane_files import (
    CORNERS,
    QUADS,
    add_lasa_extras,
    box_shape,
    off_text,
    save,
    write,
    write_layout,
)
from torch.utils.data import Subset
from toys import Regression, trainer

import accel_train as at
from accel_train import InputError
from accel_train.cli import main
from accel_train.recipes.triplane import GeneratedShapes, Shapes
from accel_train.recipes.triplane.samples import category_id

SHAPES = {name: box_shape(number) for number, name in enumerate("abc")}
MODELNET = ["chair/train/chair_0.off", "chair/test/chair_1.off", "desk/train/desk_2.off", "desk/test/desk_3.off"]


def boxes(*paths, root="data"):
    """A box of another height in each file."""
    for number, path in enumerate(paths):
        write(Path(root, path), off_text(CORNERS * [1, 1, 0.9 - number / 10], QUADS))


def shapes(root="data", **options):
    return Shapes(root, label_points=1000, surface_points=50, near_queries=8, category_names=True, **options)


def names(root="data", **options):
    data = shapes(root, **options)
    return [data.sample_name(index) for index in range(len(data))]


def test_modelnet_is_split_within_each_category(capsys):
    boxes(*MODELNET)
    trained, scored = shapes(training=True), shapes(split="test")
    assert [sample["category"] for sample in scored] == ["chair", "desk"] and len(trained) == 2
    assert "warning" not in capsys.readouterr().err
    assert (names(training=True), names(split="test")) == (MODELNET[::2], MODELNET[1::2])
    assert names(split="test", categories=["desk"]) == MODELNET[3:]
    assert main(["label", "data", "labels", "--points", "1000", "--workers", "1"]) == 0
    assert names("labels", split="test") == ["chair/test/chair_1", "desk/test/desk_3"]
    for split in (None, "val", "tset"):
        with pytest.raises(InputError, match="folders for the splits test, train, but none for"):
            shapes(split=split)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (["x/y/chair/Training/a.off"], ["x/y/chair/TEST/b.off"]),
        (["chair/train/a.off", "desk/train/b.off"], ["chair/test/c.off"]),
        (["chair/train/a.off"], ["desk/test/b.off"]),
        (["bus/train/a.off", "train/train/b.off"], ["bus/test/c.off", "train/test/d.off"]),  # a category called train
        (["x/train/train/a.off"], ["x/test/train/b.off"]),
    ],
)
def test_a_split_is_honoured_at_any_depth(train, test):
    boxes(*train, *test)
    assert (names(training=True), names(split="test")) == (train, test)


def test_a_category_called_train_is_no_split():
    boxes("bus/a.off", "train/b.off")
    assert names(training=True) == ["bus/a.off", "train/b.off"]
    for category in ("bus", "train"):
        write_layout(Path("listed/deep/down"), "onet", SHAPES, category)
        write(Path("listed/deep/down", category, "val.lst"), "b\n")
    assert names("listed", split="val") == ["deep/down/bus/b", "deep/down/train/b"]


def test_a_split_that_the_folder_does_not_have(capsys):
    boxes("held/a.off", "val/b.off", "only/chair/train/c.off")
    assert names("data/val", split="val") == ["b.off"] and "warning" not in capsys.readouterr().err
    for split in ("val", "vla"):
        with pytest.raises(InputError, match=f"no folder or list for the split '{split}'"):
            shapes("data/held", split=split)
    with pytest.raises(InputError, match="none for 'test'"):
        shapes("data/only", split="test")


def test_shapes_in_no_split_are_counted(capsys):
    boxes("train/a.off", "val/b.off", "c.off")
    write(Path("data/old/val.lst"), "gone")
    assert names() == ["b.off"] and re.search(r"left out 1 shapes .*c\.off", capsys.readouterr().err)


def test_an_empty_list_is_not_silent(capsys):
    for category in ("chair", "table"):
        write_layout(Path("data"), "onet", SHAPES, category)
    write(Path("data/chair/val.lst"), "# none yet\n")
    assert len(names()) == 3 and re.search(r"empty: .*chair/val\.lst", capsys.readouterr().err)
    with pytest.raises(InputError, match=r"chair/val\.lst lists none"):
        shapes(categories=["chair"])


def test_a_split_may_be_a_file_here_or_under_the_root():
    boxes(*MODELNET)
    write(Path("data/lists/mine.txt"), "desk_3\r\nchair\\train\\chair_0.off\r\n".encode("utf-8-sig"))
    assert names(split="lists/mine.txt") == [MODELNET[3], MODELNET[0]]
    write(Path("lists/mine.txt"), "chair")
    with pytest.raises(InputError, match=r"lists 'chair', which fits .*chair_1\.off, .*chair_0\.off"):
        shapes(split="lists/mine.txt")
    with pytest.raises(InputError, match=r"no split list other\.lst"):
        shapes(split="other.lst")


@pytest.mark.parametrize("file", ["models/model_normalized.off", "model.off"])
def test_shapenet_has_a_folder_for_each_shape(file):
    ids = ["1a6f615e8b1b5ae4dbbc9440457e303e", "2b74a83fa6d24b3cacd67ce2c72c02e"]
    boxes(*(f"0300/{name}/{file}" for name in ids))
    assert names() == [f"0300/{name}" for name in ids] and shapes("data/0300")[0]["category"] == "0300"
    assert main(["label", "data", "labels", "--points", "1000", "--workers", "1"]) == 0
    for root in ("data", "labels"):
        write(Path(root, "0300/val.lst"), ids[1])
        assert names(root) == [f"0300/{ids[1]}"]
        assert shapes(root)[0]["truth"][:, 2].max() == pytest.approx(0.8)


def test_occupancy_networks_without_lists(capsys):
    root = write_layout(Path("data"), "onet", SHAPES)
    for name in SHAPES:
        save(root / "chair" / name / "img_choy2016/cameras.npz", world_mat_0=np.eye(4))
    save(root / "chair/a/voxels.npz", grid=np.ones(8))
    listed = shapes()[1]
    for path in root.glob("chair/*.lst"):
        path.unlink()
    assert names() == ["chair/a", "chair/b", "chair/c"] and shapes()[1]["labels"].equal(listed["labels"])
    assert "warning" not in capsys.readouterr().err
    (root / "chair/c/points.npz").unlink()
    boxes("new.off")
    assert names(training=True) == ["chair/a", "chair/b"]
    printed = capsys.readouterr().err
    assert all(words in printed for words in ("c/pointcloud.npz", "new.off", "volume queries take their place"))


def test_a_run_never_trains_on_a_shape_that_it_is_scored_on():
    def assert_refused(train_data, val_data, message):
        with pytest.raises(InputError, match=message):
            trainer(Regression(), train_data, val_data)

    boxes("one/a.off", "one/b.off", "other/c.off")
    trained = shapes("data/one", training=True)
    trainer(Regression(), trained, shapes("data/other"))
    trainer(Regression(), Subset(trained, [0]), Subset(trained, [1]))
    assert_refused(trained, shapes("data/one"), "2 of the 2 shapes in val_data ")
    assert_refused(shapes("data/one"), None, "Set `training: true`")
    shutil.copy("data/one/b.off", "data/other/renamed.off")
    assert_refused(at.Mix({"a": trained}), {"new": shapes("data/other")}, r"1 of the 2 .*val_data/new .*renamed\.off")
    write_layout(Path("listed"), "vecset", SHAPES)
    write(Path("listed/ShapeNetV2_point/chair/train.lst"), "a\nc")
    assert_refused(shapes("listed", training=True), shapes("listed"), "2 of the 3 shapes")
    assert_refused(GeneratedShapes(count=3, training=True), GeneratedShapes(count=5), "3 of the 5 shapes")


def test_training_on_one_root_for_both_sets_is_refused(capsys):
    boxes("a.off", "b.off")
    command = "train triplane-vae-meshes --steps 1 --batch_size 2 --task.surface_metrics false --task.resolution 12"
    command += " --task.mesh_resolution 9"
    for key in ("train_data", "val_data"):
        command += f" --{key}.root data --{key}.label_points 1000 --{key}.surface_points 200"
    assert main(shlex.split(command)) == 2 and "are also in train_data" in capsys.readouterr().err
    with pytest.raises(InputError, match="category_map names '03001627'"):
        shapes(category_map={"data": "box", "03001627": "chair"})


def lasa(*folders):
    for folder in folders:
        add_lasa_extras(write_layout(Path("data"), "lasa", SHAPES, folder), SHAPES, folder)


def test_lasa_rows_that_lack_what_is_asked_for_are_left_out_and_counted(capsys):
    lasa("arkit_chair")
    listed = json.loads((path := Path("data/occ_data/arkit_chair/val_par_img.json")).read_text())
    listed[0]["partial_filenames"], listed[1]["image_filenames"] = [], None
    write(path, json.dumps(listed))
    for options, kept, warning in [
        ({"partial_points": 9}, "bc", r"left out: 1 of the 3 shapes .*\(arkit_chair/a\) list no scan"),
        ({"views": 2}, "ac", r"left out: 1 of the 3 shapes .*\(arkit_chair/b\) list no images"),
        ({"partial_points": 9, "views": 2}, "c", "(?s)no scan.*no images"),
        ({"partial_points": 9, "stored_scans": False}, "abc", "^$"),
        ({}, "abc", "^$"),
    ]:
        assert names(**options) == [f"arkit_chair/{name}" for name in kept]
        assert re.search(warning, capsys.readouterr().err)
    write(path, json.dumps([{"model_id": "a"}]))
    with pytest.raises(InputError, match="lists no scans"):
        shapes(partial_points=9)
    assert len(names(partial_points=9, stored_scans=False)) == 1
    with pytest.raises(InputError, match="set views to 0"):
        shapes(views=1)
    write(path, json.dumps([{"model_id": "a", "partial_filenames": "scan.ply"}]))
    with pytest.raises(InputError, match="must list file names"):
        shapes()


def test_an_augmented_scan_never_stands_in_for_a_scored_one():
    lasa("arkit_chair")
    (scan := Path("data/other_data/arkit_chair/5_partial_points/a/scan.ply")).rename(scan.with_name("aug7_scan.ply"))
    with pytest.raises(InputError, match=r"a/scan\.ply"):
        shapes(partial_points=9)[0]


def test_lasa_folders_make_up_its_categories():
    lasa("03001627", "ABO_bed", "arkit_oven", "arkit_stool", "future_chair", "lamps")
    chairs = list(shapes(categories=["chair"]))
    assert len(chairs) == 9 and {int(sample["category_id"]) for sample in chairs} == {category_id("chair")}
    assert int(chairs[0]["folder_id"]) == category_id("03001627") and len(names(categories=["arkit_stool"])) == 3
    codes = {sample["category"]: sample["category_code"].tolist() for sample in shapes()}
    one_hot = np.eye(6).tolist()
    assert codes == {"chair": one_hot[0], "cabinet": one_hot[3], "bed": one_hot[4], "lamps": [0] * 6}
    own = shapes(categories=["sofa"], category_map={"arkit_stool": "sofa", "lamps": "sofa"})
    assert len(own) == 6 and all(sample["category_code"].tolist() == one_hot[1] for sample in own)
    assert all(sample["folder_id"] == 0 for sample in own)


def test_shapenet_keeps_its_own_categories():
    for synset in ("02933112", "03207941"):  # cabinets and dishwashers, which LASA merges
        write_layout(Path("data"), "vecset", {"a": SHAPES["a"]}, synset)
    found = [(sample["category"], int(sample["category_code"].argmax())) for sample in shapes()]
    assert found == [("02933112", 3), ("03207941", 3)]


@pytest.mark.parametrize("views", [0, 5])
def test_the_manuals_example_scores_a_model_with_the_originals_methods(views):
    """The model reads the original's keys, and answers with the true box."""
    lasa("arkit_table")
    Path("data").rename("lasa")
    Path("data").mkdir()
    Path("lasa").rename("data/lasa")

    class Model:
        def prepare_eval_data(self, batch):
            return {"samples": batch["points"], "labels": batch["labels"]}

        def prepare_sample_data(self, batch):
            assert batch["category_code"].tolist() == [[0, 0, 1, 0, 0, 0]] * 3
            if views:
                assert batch["image"].shape[:2] == batch["valid_frames"].shape == (3, 5)
                assert (batch["proj_mat"][~batch["valid_frames"]] == torch.eye(4)).all()
            return batch["par_points"]

        def sample(self, scans):
            return scans.abs().amax(1)[:, :, None, None]

        def decode(self, planes, points):
            return (planes[:, None, :, 0, 0] - points.abs()).amin(2) - 1e-4

    page = (Path(__file__).parents[2] / "docs/recipes/triplane-diffusion.md").read_text()
    example = re.search(r"(?s)## Scoring your own model.*?```python\n(.*?)```", page)[1]
    scope = {"model": Model(), "ae": Model()}
    exec(example.replace("partial_points=2048", f"partial_points=2048, views={views}"), scope)
    assert scope["scores"]["iou"] == 1
