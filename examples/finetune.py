"""Fine-tune a pretrained ResNet-18 in stages: the head first, then the last block, then all, with mixup and an EMA.

Data: Fashion-MNIST (Xiao et al., 2017), from `apt install dataset-fashion-mnist`, or any folder with its four files.
Model: He et al., 2016, with the weights of Wightman et al., 2021. mixup: Zhang et al., 2018.
"""

import argparse
import gzip
from pathlib import Path

import timm
import torch
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset

import accel_train as at


def read(folder, split):
    def content(name, header):
        return torch.frombuffer(bytearray(gzip.decompress(Path(folder, name).read_bytes())[header:]), dtype=torch.uint8)

    pictures, labels = content(f"{split}-images-idx3-ubyte.gz", 16), content(f"{split}-labels-idx1-ubyte.gz", 8)
    return TensorDataset(pictures.view(-1, 1, 28, 28), labels.long())


class Classifier(at.Task):
    def __init__(self, backbone: str = "resnet18.a1_in1k", mixup: float = 0.2):
        super().__init__()
        self.model, self.mixup = timm.create_model(backbone, pretrained=True, num_classes=10, in_chans=1), mixup

    def predict(self, batch):
        pictures = F.interpolate((batch[0] / 255 - 0.45) / 0.225, size=56, mode="bilinear")
        targets = F.one_hot(batch[1], 10).float()
        if self.training:  # each picture is mixed with its neighbour in the batch
            share = torch.distributions.Beta(self.mixup, self.mixup).sample().item()
            pictures, targets = (each.lerp(each.roll(1, 0), share) for each in (pictures, targets))
        return self.model(pictures), targets

    def loss(self, outputs, batch):
        return F.cross_entropy(*outputs)

    def evaluate(self, batch):
        return {"accuracy": (self.predict(batch)[0].argmax(1) == batch[1]).float()}


def main(steps, out, data, scored, held_out):
    everything = read(data, "train")
    train = Subset(everything, range(50_000))
    val = Subset(everything, range(60_000 - scored, 60_000)) if held_out else Subset(read(data, "t10k"), range(scored))

    def fit(name, lr, **settings):
        torch.manual_seed(0)
        config = at.TrainConfig(
            run_dir=f"{out}/{name}",
            steps=steps,
            batch_size=32,
            eval_batch_size=100,
            lr=at.Cosine(lr, warmup_fraction=0.05),
            clip_norm=1.0,
            ema=0.9,
            **settings,
        )
        return at.Trainer(Classifier(), train, config, val_data=val).fit().metrics["val/accuracy_ema"]

    tuned = fit(
        "staged",
        lr=1e-2,
        unfreeze={"model": steps // 4, "model.layer4": steps // 10, "model.fc": 0},
        lr_scales={"model.conv1": 0.3, "model.bn1": 0.3, "model.layer[12]": 0.3},  # early layers learn more slowly
    )
    probe = fit("head-only", lr=1e-2, freeze=["model", "!model.fc"])
    print(f"accuracy: {tuned:.3f} unfrozen in stages, {probe:.3f} with only the head trained")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", default="runs/finetune")
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--scored", type=int, default=1000, help="how many images to score, up to 10,000")
    parser.add_argument("--held_out", action="store_true", help="score unused training images, to choose settings")
    main(**vars(parser.parse_args()))
