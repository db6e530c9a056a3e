"""Helpers for the I-JEPA, pointmap and flow tests."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file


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
