"""`extends`."""

from pathlib import Path

import pytest

import accel_train as at
from accel_train.cli import main
from accel_train.config.files import read_config


def write(**files):
    for name, text in files.items():
        path = Path(name.replace("__", "/") + ".yaml")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def test_mappings_merge_and_all_else_replaces():
    write(
        shared__base="""
            task: toys.Regression
            train_data: {class_path: toys.Points, init_args: {length: 9, broken: [1, 2]}}
            val_data: {class_path: toys.Points}
            epochs: 3
            lr: {class_path: Cosine, init_args: {start: 1.0, end: 0.1, warmup_steps: 5}}
            weight_decay: {class_path: Cosine, init_args: {start: 1.0, end: 0.1}}
            lr_scales: {net.0: 2}
            clip_norm: 1
            seed: 1""",
        shared__size="extends: base.yaml\nbatch_size: 4\nseed: 2",
        other="seed: 3",
        mine="""
            extends: [shared/size.yaml, other.yaml]
            task: {init_args: {width: 3}}
            train_data: {init_args: {broken: []}}
            val_data: {a: {class_path: toys.Points}}
            steps: 2
            lr: {init_args: {start: 0.5, warmup_fraction: 0.5}}
            weight_decay: {class_path: Constant, init_args: {value: 0.1}}
            lr_scales: {}
            clip_norm: null""",
    )
    assert read_config("mine.yaml") == {
        "task": {"class_path": "toys.Regression", "init_args": {"width": 3}},
        "train_data": {"class_path": "toys.Points", "init_args": {"length": 9, "broken": []}},
        "val_data": {"a": {"class_path": "toys.Points"}},
        "steps": 2,
        "lr": {"class_path": "Cosine", "init_args": {"start": 0.5, "end": 0.1, "warmup_fraction": 0.5}},
        "weight_decay": {"class_path": "Constant", "init_args": {"value": 0.1}},
        "lr_scales": {},
        "clip_norm": None,
        "batch_size": 4,
        "seed": 3,
    }
    assert main(["train", "mine.yaml", "--run_dir", "run", "--stop_after", "1"]) == 0
    for path in list(Path().glob("*.yaml")) + list(Path("shared").iterdir()):
        path.unlink()
    assert main(["train", "run"]) == 0 and at.Run("run").step == 2


def test_a_file_may_extend_the_bundled_config_of_its_own_name():
    write(**{"jepa-tiny": "extends: jepa-tiny\nsteps: 7"})
    assert read_config("jepa-tiny.yaml") == read_config("jepa-tiny") | {"steps": 7}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "extends: b.yaml", "b": "extends: ./a.yaml"}, "in a circle: a.yaml -> b.yaml -> a.yaml"),
        ({"a": "extends: jepa-tinny"}, "Did you mean 'jepa-tiny'"),
        ({"a": "extends: {x: 1}"}, "takes a path or a bundled name"),
        ({"a": "extends: [b.yaml, b.yaml]", "b": f"extends: [{'c.yaml, ' * 60}]", "c": "seed: 1"}, "more than 100"),
    ],
)
def test_a_bad_one_is_refused(files, message):
    write(**files)
    with pytest.raises(at.InputError, match=message):
        read_config("a.yaml")
