import csv
import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from toys import Points, Regression, assert_identical, assert_same_run, rows, saved

import accel_train as at
from accel_train.cli import main
from accel_train.config.files import bundled, dump_config, override, parse_options, read_config
from accel_train.config.settings import config_from

CONFIG = """\
task: {class_path: toys.Regression, init_args: {width: 5}}
train_data:
  class_path: toys.Points  # données
  init_args: {noisy: yes}
val_data: {class_path: toys.Points, init_args: {seed: 1}}
run_dir: run
steps: 1e1
batch_size: 1_0
lr: 1e-2
"""
MINE = """
import torch, toys, pathlib
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): yield 1
class Folder(torch.utils.data.Dataset):
    def __init__(self, root: pathlib.Path): self.files = list(root.iterdir())
    def __len__(self): return len(self.files)
    def __getitem__(self, index): return index
class Unreduced(toys.Regression):
    def loss(self, outputs, batch): return (outputs - batch["y"]).square()
class Rows(toys.Regression):
    def evaluate(self, batch):
        print("chatter")
        return {"first": batch["x"][:, 0]}
class Plain:
    def __len__(self): return 3
    def __getitem__(self, index): return toys.Points()[index]
class Sloppy(toys.Regression):
    def __init__(self, act=torch.nn.GELU, scale: int = 0.5, size=(1, 2), **rest):
        super().__init__(**rest)
        assert (act, scale, size) == (torch.nn.GELU, 0.5, (1, 2))
class Halving(toys.at.Schedule):
    def __init__(self, start): self.start = start
    def __call__(self, step, total_steps): return self.start / 2**step
class Formulas(toys.Points):
    def sample_name(self, index): return f"=SUM({index}),a"
"""


@pytest.fixture(autouse=True)
def _files(monkeypatch):
    Path("c.yaml").write_text(CONFIG)
    Path("mine.py").write_text(MINE)
    Path("empty").mkdir()
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batchsize 4", "unknown key batchsize. Did you mean 'batch_size'?"),
        ("--task.widht 4", "unknown key task.widht. Did you mean 'width'?"),
        ("--wandb.projcet x", "Did you mean 'project'?"),
        ("--steps many", "steps must be a whole number, not 'many'"),
        ("--steps 1.5", "steps must be a whole number"),
        ("--steps true", "steps must be a whole number"),
        ("--batch_size 0", "batch_size must be positive"),
        ("--lr -1", "lr must be 0 or more"),
        ("--lr fast", "lr must be a number or"),
        ("--clip_norm 0", "clip_norm must be positive"),
        ("--precision fp8", "precision must be fp32 or bf16 or fp16"),
        ("--optimizer Adamm", "Did you mean 'Adam'"),
        ("--optimizer.lr 3", "overruled"),
        ("--task.class_path nowhere.Task", "cannot import nowhere.Task"),
        ("--task.class_path toys.Points", "must be a subclass of Task"),
        ("--task.class_path mine.Unreduced", "must be a scalar, but has shape [10, 3]"),
        ("--train_data.class_path mine.Stream --epochs 1", "iterable"),
        ("--val_data.class_path mine.Stream", "iterable"),
        ("--train_data.class_path mine.Folder", "train_data.root is required"),
        ("--train_data.class_path mine.Folder --train_data.root absent", "absent"),
        ("--train_data.class_path mine.Folder --train_data.root empty", "train_data is empty"),
        ("--freeze net", "nothing to train"),
        ("--freeze nte", "Did you mean 'net'"),
        ("--load_weights absent.pth", "absent.pth does not exist"),
        ("--best_metric val/iou", "best_mode"),
        ("--best_metric loss", "must start with val/"),
        ("--schedules.beta1 1.5", "out of its range"),
        ("--compile fastest", "compile must be"),
        ("--run_dir c.yaml", "not a run"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(options, message, capsys):
    assert main(["train", "c.yaml", "--run_dir", "runs/new", *options.split()]) == 2
    *before, last = capsys.readouterr().err.splitlines()
    assert last.startswith("error: ") and message in last
    assert all(" on cpu, " in line or " on cuda, " in line for line in before)
    assert not Path("runs").exists()


def test_a_precision_that_the_device_lacks(capsys, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert main(["train", "c.yaml", "--precision", "fp16"]) == 2
    assert "fp16 is not available on cpu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "lr: 1\n", "line 10: duplicate key 'lr'"),
        (CONFIG.replace("{width: 5}", "{width: 5, width: 6}"), "line 1: duplicate key 'width'"),
        (CONFIG.replace("  class", "\tclass"), "not tabs"),
        (CONFIG + "seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
        ("", "key: value"),
        ("a: &a [*a]", "not valid YAML"),
    ],
)
def test_bad_yaml(text, message, capsys):
    Path("c.yaml").write_text(text)
    assert main(["train", "c.yaml"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(encoding):
    Path("saved.yaml").write_bytes(CONFIG.replace("\n", " \t\r\n").replace("lr: ", "lr:\t").encode(encoding))
    config = config_from(read_config("saved.yaml"))
    assert config == config_from(read_config("c.yaml"))
    assert (config.steps, config.batch_size, config.lr) == (10, 10, 0.01) and type(config.steps) is int


@pytest.mark.parametrize(("encoding", "message"), [("cp1252", "Save it as UTF-8"), ("utf-32", "not valid YAML")])
def test_a_config_in_another_encoding_is_refused_and_not_misread(encoding, message):
    Path("saved.yaml").write_bytes(CONFIG.encode(encoding))
    with pytest.raises(at.InputError, match=message):
        read_config("saved.yaml")


def test_overrides(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    words = "--run_dir ~/1e3 --epochs=2 --task.width 7 --optimizer.betas [0.8,0.9] --freeze *.bias --cuda-graph"
    words += " --lr.class_path Cosine --lr.start 1e-3 --lr_scales.net.0 0.5 --wandb 007 --seed -1"
    config = config_from(override(read_config("c.yaml"), parse_options(words.split())))
    assert (config.run_dir, config.steps, config.epochs, config.seed) == (tmp_path / "1e3", None, 2, -1)
    assert (config.task["init_args"], config.optimizer["init_args"]) == ({"width": 7}, {"betas": (0.8, 0.9)})
    assert (config.freeze, config.cuda_graph, config.wandb) == (["*.bias"], True, "007")
    assert (config.lr, config.lr_scales) == (at.Cosine(1e-3), {"net.0": 0.5})
    assert config_from({"steps": 1} | parse_options(["--run_dir", "1e3"])).run_dir.name == "1e3"


def test_written_configs_read_back():
    values = {"text": ["1e3", "no", "None", "007", "1_0", "12:30", "", "é"], "numbers": [1e-8, 1e20, 3], "none": None}
    Path("out.yaml").write_text(dump_config(values), encoding="utf-8")
    assert read_config("out.yaml") == values == yaml.safe_load(dump_config(values))


def test_the_resolved_config_repeats_the_run():
    assert main(["train", "c.yaml", "--lr", "{class_path: Cosine, init_args: {start: 1e-2, warmup_epochs: 1}}"]) == 0
    assert main(["train", "run/config.yaml", "--run_dir", "again"]) == 0
    assert_same_run("run", "again")
    assert main(["train", "run/config.yaml"]) == 0


def test_eval_repeats_the_runs_own_score_and_writes_a_safe_table(capsys):
    options = ["--task.class_path=mine.Rows", "--val_data.class_path=mine.Formulas"]
    assert main(["train", "c.yaml", *options]) == 0
    capsys.readouterr()
    assert main(["eval", "--eval_batch_size", "3", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == rows()[-1]
    with open("run/evaluations/step-00000010-val.csv", newline="") as file:
        table = list(csv.DictReader(file))
    assert [float(row["first"]) for row in table] == Points().x[:, 0].tolist()
    assert table[2]["sample"] == "'=SUM(2),a"


def test_users_classes_need_no_polish(capsys):
    options = "--task.class_path mine.Sloppy --val_data mine.Plain --lr.class_path mine.Halving --lr.start 1"
    assert main(["train", "c.yaml", *options.split(), "--task.wdith", "3"]) == 2
    assert main(["train", "c.yaml", *options.split(), "--stop_after", "2"]) == 0
    assert main(["train", "run"]) == main(["eval", "run"]) == 0
    assert main(["eval", "run", "--task.scale", "big"]) == 2
    assert rows()[0]["train/lr"] == 2**-9
    assert main(["train", "run", "--lr.start", "2"]) == 2 and "lr.start: 1 -> 2" in capsys.readouterr().err


def test_named_sets_export_and_inspect(capsys):
    sets = "{a: {class_path: toys.Points}, b: {class_path: toys.Points, init_args: {seed: 2}}}"
    assert main(["train", "c.yaml", "--val_data", sets, "--val_data.b.length", "3"]) == 0
    assert rows()[-1].keys() == {"step", "val/a/loss", "val/b/loss"}
    assert main(["export", "run", "all.safetensors"]) == main(["export", "run", "a.safetensors", "--module=net.0"]) == 0
    assert_identical(load_file("all.safetensors"), saved("run"))
    assert_identical(load_file("a.safetensors"), dict(at.load("run").net[0].state_dict()))
    capsys.readouterr()
    assert main(["inspect", "run"]) == 0
    assert "43 values in 4 tensors" in capsys.readouterr().out
    assert main(["inspect", "empty"]) == main(["eval", "absent"]) == main(["infer", "run", "c.yaml", "--out=o"]) == 2


def test_python_input_is_checked_too():
    with pytest.raises(ValueError, match="iterable"):
        at.Trainer(Regression(), iter(Points()), at.TrainConfig(epochs=1))
    with pytest.raises(ValueError, match="steps and epochs"):
        at.TrainConfig(steps=1, epochs=1)


def test_help_covers_every_key_without_importing_torch():
    code = (
        "import sys, accel_train.cli as c\ntry: c.main(['train', '--help'])\nfinally: assert 'torch' not in sys.modules"
    )
    text = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"  --{field.name}\n " in text for field in dataclasses.fields(at.TrainConfig))


def test_the_help_of_label_has_each_option_with_its_default(capsys):
    from accel_train.recipes.triplane.label import label_folder

    with pytest.raises(SystemExit):
        main(["label", "--help"])
    shown = dict(re.findall(r"--(\w+) .*\(default: (.*)\)", capsys.readouterr().out))
    assert shown == {name: str(default) for name, default in label_folder.__kwdefaults__.items()}


def test_bundled_configs_are_valid_and_can_be_copied_out(capsys):
    assert main(["configs"]) == 0
    listing = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in listing] == list(bundled()) and all(len(line.split()) > 3 for line in listing)
    for name in bundled():
        if "/" not in name:
            assert not config_from(read_config(name)).cuda_graph  # not until it has been seen to work on a GPU
    assert main(["configs", "triplane-vae-tiny", "."]) == 0
    assert read_config("triplane-vae-tiny.yaml") == read_config("triplane-vae-tiny")
    assert main(["configs", "triplane-vae-tiny", "."]) == 2
