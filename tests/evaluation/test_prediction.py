"""`predict`, against the Task called on the whole dataset at once."""

import collections
import json
import resource
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from safetensors.torch import load_file
from toys import Points, Regression, assert_identical, fit

import accel_train as at
from accel_train.cli import main
from accel_train.evaluation import prediction

Pair = collections.namedtuple("Pair", ["first", "second"])


class Various(Regression):
    def predict(self, batch):
        assert not self.training and not torch.is_grad_enabled()
        index = batch["index"]
        return {
            "y": self.net(batch["x"]),
            "pyramid": [index[:, None] * level for level in range(3)],  # as long as a batch of three
            "boxes": [{"corners": torch.full((i % 4, 2), i), "label": f"#{i}"} for i in index.tolist()],
            "names": [f"point {i}" for i in index.tolist()],
            "scale": torch.tensor(0.3),
            "nothing": None,
        }


def whole(data):
    with torch.no_grad():
        return Various().eval().predict({"x": data.x, "index": torch.arange(len(data))})


def assert_same_outputs(a, b):
    def split(outputs):
        tensors = {key: outputs[key] for key in ("y", "pyramid", "scale")}
        return tensors | {"boxes": [each["corners"] for each in outputs["boxes"]]}

    torch.testing.assert_close(split(a), split(b))
    assert (a["names"], a["nothing"], a["boxes"][-1]["label"]) == (b["names"], None, b["boxes"][-1]["label"])


def predict_in_many_ways():
    for length, size in ((10, 3), (9, 3), (2, 4), (5, 1)):
        assert_same_outputs(at.predict(Various(), Points(length), batch_size=size), whole(Points(length)))
    buckets = at.Buckets(Points(10), list("abcabcabca"))
    assert_same_outputs(at.predict(Various(), {"one": buckets}, batch_size=2)["one"], whole(Points(10)))
    prediction.PART_BYTES = 400
    return at.predict(Various(), Points(10), batch_size=2, out="out")


@pytest.mark.parametrize("count", [1, 3])
def test_outputs_are_joined_in_dataset_order_in_memory_and_in_files(count):
    files, expected = on_ranks(count, predict_in_many_ways)[-1], whole(Points(10))
    assert files == sorted(Path("out").glob("*.safetensors")) and len(files) == 2
    assert len(list(Path("out").iterdir())) == 4
    parts, notes = list(map(load_file, files)), [json.loads(f.with_suffix(".json").read_text()) for f in files]
    torch.testing.assert_close(torch.cat([part["y"] for part in parts]), expected["y"])
    assert_identical(torch.cat([part["pyramid.2"] for part in parts]), expected["pyramid"][2])
    assert_identical(parts[1]["boxes.9.corners"], expected["boxes"][9]["corners"])
    assert [index for note in notes for index in note["samples"]] == list(range(10))
    assert [name for note in notes for name in note["outputs"]["names"]] == expected["names"]
    assert notes[1]["outputs"]["boxes.9.label"] == "#9"


def test_tuples_keep_their_type_and_rows_of_other_shapes_become_a_list():
    task = Regression()
    task.predict = lambda batch: Pair(batch["x"].bfloat16(), batch["x"][:, : 1 + batch["index"].max() // 2])
    outputs = at.predict(task, Points(4), batch_size=2)
    assert_identical(outputs.first, Points(4).x.bfloat16().float())
    assert [len(row) for row in outputs.second] == [1, 1, 2, 2]


def test_the_samples_may_be_on_another_axis_and_a_tensor_without_one_is_left_out(capsys):
    task = Regression()
    task.predict = lambda batch: {"flows": batch["x"].expand(12, -1, -1), "views": batch["x"].repeat(2, 1)}
    assert_identical(
        at.predict(task, Points(8), batch_size=3), {"flows": Points(8).x.expand(12, -1, -1), "views": None}
    )
    assert "predict()'s views has no axis that is plainly the samples'" in capsys.readouterr().err


def test_what_cannot_be_joined_is_refused_and_leaves_no_file():
    task = Regression()
    task.predict = lambda batch: torch.zeros(12, 3)
    with pytest.raises(at.InputError, match="output has no axis"):
        at.predict(task, Points(8), batch_size=4, out="out")
    assert not list(Path("out").glob("part-*"))
    at.predict(Regression(), Points(8), out="out")
    with pytest.raises(at.InputError, match="not an empty folder"):
        at.predict(Regression(), Points(8), out="out")


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_lists_and_axes_that_are_as_long_as_the_batch_by_chance(size):
    def outputs(x):
        return {
            "masks": [row[None] for row in x],
            "boxes": [{"corners": row.expand(4, 4)} for row in x],
            "split": list(x.flatten().split(4)),
            "levels": [x * level for level in range(4)],
            "flows": x.expand(2, -1, -1),
        }

    task = Regression()
    task.predict = lambda batch: outputs(batch["x"]) | {"cache": object()}
    assert_identical(at.predict(task, Points(8), batch_size=size), outputs(Points(8).x) | {"cache": None})


def peak_growth_mib():
    task = Regression()
    task.predict = lambda batch: torch.ones(len(batch["x"]), 2**18)  # 1 MiB for each sample
    at.predict(task, Points(4))
    prediction.PART_BYTES = 8 * 2**20
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for file in at.predict(task, Points(300), batch_size=4, out="out"):
        file.unlink()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


@pytest.mark.skipif(not Path("/proc").exists(), reason="ru_maxrss is in KiB on Linux")
def test_files_are_written_in_bounded_memory():
    assert on_ranks(1, peak_growth_mib)[0] < 100


def test_the_command(capsys):
    fit(Regression(), ema=0.9)
    assert main(["predict", "run", "--out", "out", "--ema", "--val_data", "toys.Points"]) == 0
    assert capsys.readouterr().out == "out/part-00000.safetensors\n"
    expected = at.load("run", ema=True).net(Points().x)
    torch.testing.assert_close(load_file("out/part-00000.safetensors"), {"output": expected})
