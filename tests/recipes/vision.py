"""Helpers for the I-JEPA, pointmap and flow tests."""

import json
from pathlib import Path

import h5py
import numpy as np
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import Dataset, default_collate
from toys import saved

from accel_train.cli import main
from accel_train.config.describing import describe
from accel_train.config.files import read_config
from accel_train.config.settings import config_from
from accel_train.config.specs import build
from accel_train.recipes.flow import MovingLayers
from accel_train.recipes.flow.events import simulate
from accel_train.recipes.io.flow import write_flo
from accel_train.task import loss_terms


def reference_case(test_data, recipe):
    """The sizes, weights and tensors (inputs, `given.*` and `expected.*`) of a reference case."""
    folder = test_data / "reference"
    case = json.loads((folder / f"{recipe}.json").read_text())

    def values(specs):
        return {
            name: torch.from_numpy(
                np.float32(
                    spec["mean"] + spec["std"] * np.random.RandomState(spec["seed"]).standard_normal(spec["shape"])
                )
            )
            for name, spec in specs.items()
        }

    return case["sizes"], values(case["weights"]), values(case["inputs"]) | load_file(folder / f"{recipe}.safetensors")


def load_in_order(task, weights, computed=("pos_embed", "num_batches_tracked")):
    """Load reference weights, whose names and order must be the Task's."""
    assert [name for name in task.state_dict() if not name.endswith(computed)] == list(weights)
    task.load_state_dict(weights, strict=False)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual.detach() - expected).norm() <= tolerance * expected.norm()


def grad_norm(task):
    return torch.stack([p.grad.norm() for p in task.parameters() if p.grad is not None]).norm()


def run(*words):
    """Run a command that must succeed."""
    assert main([str(word) for word in words]) == 0


def refusal(capsys, *words):
    """What a command that must fail says."""
    capsys.readouterr()
    assert main([str(word) for word in words]) != 0
    return capsys.readouterr().err


def bundled(name):
    """A bundled config, and its Task."""
    config = config_from(read_config(name))
    return config, build(config.task, "task")


def scores(run_dir):
    """The last logged value of each key."""
    rows = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return {key: value for row in rows for key, value in json.loads(row).items()}


def batch_of(dataset, count=2):
    return default_collate([dataset[i] for i in range(count)])


def trained_optimizer(task, groups, batch, **settings):
    """A plain AdamW after three updates."""
    optimizer = torch.optim.AdamW(groups, lr=1e-3, **settings)
    for _ in range(3):
        plain_step(task, optimizer, batch)
    return optimizer


def plain_step(task, optimizer, batch):
    optimizer.zero_grad()
    loss_terms(task, batch)["loss"].value.backward()
    optimizer.step()


class Repeated(Dataset):
    """The samples in a file. A batch that holds them all is the same at every step."""

    def __init__(self, path: Path):
        self.samples = torch.load(path)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


def assert_continues(task, optimizer, samples, checkpoint, /, **settings):
    """Convert a checkpoint from after three updates on `samples`: our fourth must be plain PyTorch's fourth."""
    torch.save(checkpoint, "old.pth")
    torch.save(samples, "samples.pt")
    config = {
        "task": describe(task),
        "train_data": {"class_path": "recipes.vision.Repeated", "init_args": {"path": "samples.pt"}},
        **{"steps": 4, "batch_size": len(samples), "lr": 1e-3},
        **settings,
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))
    run("convert", "old.pth", "new", "--config", "config.yaml")
    run("train", "config.yaml", "--run_dir", "new")
    before = {name: p.detach().clone() for name, p in task.named_parameters() if p.requires_grad}
    plain_step(task, optimizer, default_collate(samples))
    # Biases before a norm, and those of attention's keys, have gradients that are rounding noise.
    ours, plain = (
        torch.cat([(state[name] - start).flatten() for name, start in before.items() if start.ndim > 1])
        for state in (saved("new"), task.state_dict())
    )
    assert_near(ours, plain, 1e-3)


def write_chairs(split, count, size):
    """Generated scenes in the current folder, in the layout of FlyingChairs2."""
    for folder in (split, f"events_{split}"):
        Path(folder).mkdir()
    for i, sample in enumerate(MovingLayers(count, size, events=False, seed=len(split))):
        images = torch.stack([sample["image1"], sample["image2"]]).permute(0, 2, 3, 1).byte().numpy()
        for frame, (direction, key) in enumerate((("01", "flow_gt"), ("10", "flow10_gt"))):
            Image.fromarray(images[frame]).save(f"{split}/{i:07}-img_{frame}.png")
            write_flo(Path(f"{split}/{i:07}-flow_{direction}.flo"), sample[key].numpy())
        with h5py.File(f"events_{split}/{i:07}-event.hdf5", "w") as file:
            file.update(simulate(images, sample["flow_gt"].numpy(), 0.2)._asdict())
