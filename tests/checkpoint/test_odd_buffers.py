"""Any tensor that torch accepts as a buffer can be trained with, resumed, loaded and exported."""

import pytest
import torch
from plain import PAIRS, X, Y, mlp, seeded
from ranks import on_ranks
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_identical, fit

import accel_train as at
from accel_train.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta state|prototype|experimental|invariant checks)")

KINDS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
    "quantized": lambda x: torch.quantize_per_tensor(x, x.max().item() / 100, 0, torch.qint8),
    "per_channel": lambda x: torch.quantize_per_channel(x, torch.ones(4), torch.ones(4).long(), 0, torch.quint8),
    "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
    "jagged": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged),
    "complex128": lambda x: x.to(torch.complex128) * 1j,
    "conjugate": lambda x: (x * 1j).conj(),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "uint16": lambda x: x.to(torch.uint16),
    "bool": lambda x: x > 1,
}


def values(tensor):
    if tensor.is_nested:
        return torch.cat(tensor.unbind())
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).to(torch.complex128)


def matrix(count):
    return torch.eye(4) + (torch.arange(16.0).view(4, 4) < count) * count


class Holding(at.Supervised):
    """Each kind is there as a constant, and as a buffer that moves, persistent and not."""

    def __init__(self):
        super().__init__(seeded(mlp), nn.functional.mse_loss)
        self.count = 0
        for name, build in KINDS.items():
            for use in ("constant", "moving", "transient"):
                self.register_buffer(f"{use}_{name}", build(matrix(0)), persistent=use != "transient")

    def predict(self, batch):
        self.count += 1
        for name, build in KINDS.items():
            for use in ("moving", "transient"):
                setattr(self, f"{use}_{name}", build(matrix(self.count)))
        return super().predict(batch)


def assert_at(task, count, uses=("moving", "transient")):
    for name, build in KINDS.items():
        for use, expected in {"constant": build(matrix(0)), **dict.fromkeys(uses, build(matrix(count)))}.items():
            found = getattr(task, f"{use}_{name}")
            assert (found.layout, found.dtype) == (expected.layout, expected.dtype)
            assert_identical(values(found), values(expected))


def train():
    spoiled = X.clone()
    spoiled[3] = torch.nan
    for stop in (3, None):  # every other batch is skipped
        fit(task := Holding(), TensorDataset(spoiled, Y), PAIRS, stop_after=stop, eval_every=2)
    assert_at(task, 3)


def test_every_kind_is_undone_resumed_loaded_and_exported():
    train()
    assert_at(at.load("run", Holding()), 3)
    main(["export", "run", "out.safetensors"])
    at.load_weights(task := Holding(), "out.safetensors")
    assert_at(task, 3, uses=["moving"])


@pytest.mark.slow
def test_every_kind_on_two_ranks():
    on_ranks(2, train)
