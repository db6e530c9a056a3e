"""A small transformer that predicts bytes, read from tar shards, with Muon (Jordan et al., 2024) on its matrices.

Data: the source of Python's standard library (Python Software Foundation). Every tenth module is held out.
"""

import argparse
import io
import math
import sysconfig
import tarfile
from pathlib import Path

import torch
from filelock import FileLock
from torch import nn
from torch.nn import functional as F

import accel_train as at

LENGTH, WIDTH = 64, 64


def write_shard(path, modules):
    """In WebDataset's layout: one member for each sample."""
    with tarfile.open(path, "w") as tar:
        for module in modules:
            text = module.read_bytes()[:20_000]
            for start in range(0, len(text) - LENGTH, LENGTH):
                member = tarfile.TarInfo(f"{module.stem}-{start}.txt")
                member.size = LENGTH + 1
                tar.addfile(member, io.BytesIO(text[start : start + LENGTH + 1]))


def as_tokens(sample):
    return torch.tensor(list(sample["txt"]))


class ByteModel(at.Task):
    def __init__(self):
        super().__init__()
        self.embed, self.position_embed = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        settings = {"nhead": 4, "dim_feedforward": 4 * WIDTH, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, **settings) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def predict(self, tokens):
        x = self.embed(tokens[:, :-1]) + self.position_embed
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)

    def loss(self, logits, tokens):  # in bits for each byte
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / math.log(2)


def main(steps, out):
    modules, folder = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")), Path(out, "shards")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # the first process writes them, while the others wait
        if not (folder / "9.tar").exists():
            for number in range(10):
                write_shard(folder / f"{number}.tar", modules[number::10])
    train, val = at.Shards(f"{folder}/{{1..9}}.tar", as_tokens), at.Shards(f"{folder}/0.tar", as_tokens)

    def fit(name, **settings):
        torch.manual_seed(0)
        lr = at.Linear(1e-2, warmup_fraction=0.05, decay_fraction=0.4)
        config = at.TrainConfig(run_dir=f"{out}/{name}", steps=steps, batch_size=16, lr=lr, clip_norm=1.0, **settings)
        return at.Trainer(ByteModel(), train, config, val_data=val).fit().metrics["val/loss"]

    matrices = ["blocks.*.self_attn.*weight", "blocks.*.linear?.weight"]
    muon = {"parameters": matrices, "optimizer": "Muon", "lr": at.Linear(0.03, decay_fraction=0.4)}
    with_muon, without = fit("muon", optimizers={"matrices": muon}), fit("adamw")
    print(f"bits per byte: {with_muon:.3f} with Muon and AdamW, {without:.3f} with AdamW alone")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", default="runs/muon")
    main(**vars(parser.parse_args()))
