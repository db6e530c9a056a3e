"""Segmentation from sparse labels, with cross-entropy and a Dice loss over the whole batch, written as usual.

The batch of 32 runs in micro-batches of 8, and many pictures have no label at all. The gradient is still that of the
whole batch. Each picture holds four digits, and each pixel is background or the ink of one of ten classes.

Data: scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998).
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import accel_train as at

CLASSES, UNLABELLED = 11, 255


class Sheets(torch.utils.data.Dataset):
    def __init__(self, pictures, digits, labelled):
        self.pictures, self.labelled = pictures, labelled
        self.masks = torch.where(pictures > 0.3, digits[:, None, None] + 1, 0)

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        chosen = torch.randint(len(self), (2, 2))
        picture, mask = (each[chosen].transpose(1, 2).reshape(16, 16) for each in (self.pictures, self.masks))
        share = self.labelled(index)
        return picture[None], mask.masked_fill(torch.rand(16, 16) >= share, UNLABELLED)


def scores(guess, mask):
    """Each class's intersection and union, which the Trainer adds up over the whole set."""
    guess, truth = (F.one_hot(each, CLASSES).bool() for each in (guess, mask))
    return at.Mean((guess & truth).sum((0, 1, 2)), (guess | truth).sum((0, 1, 2)))


class Segmenter(at.Task):
    def __init__(self, width: int = 32):
        super().__init__()
        blocks = [
            (nn.Conv2d(width if n else 1, width, 3, padding=1), nn.GroupNorm(4, width), nn.GELU()) for n in range(4)
        ]
        self.net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(width, CLASSES, 1))

    def predict(self, batch):
        return self.net(batch[0])

    def loss(self, logits, batch):
        mask = batch[1]
        cross_entropy = F.cross_entropy(logits, mask, ignore_index=UNLABELLED)
        valid = (mask != UNLABELLED)[:, None]
        truth = F.one_hot(mask.clamp(max=CLASSES - 1), CLASSES).permute(0, 3, 1, 2) * valid
        guess = logits.softmax(1) * valid
        dice = 1 - ((2 * (guess * truth).sum((0, 2, 3)) + 1) / ((guess + truth).sum((0, 2, 3)) + 1)).mean()
        return {"loss": cross_entropy + dice, "cross_entropy": cross_entropy, "dice": dice}

    def evaluate(self, batch):
        pictures, mask = batch
        threshold = (pictures[:, 0] > 0.3).long()  # finds all ink, and calls it a zero
        return {"iou": scores(self.predict(batch).argmax(1), mask), "iou_baseline": scores(threshold, mask)}


def main(steps, out):
    data = load_digits()
    pictures, digits = torch.tensor(data.images / 16).float(), torch.tensor(data.target)
    train = Sheets(pictures[:1400], digits[:1400], labelled=lambda index: (0.0, 0.0, 0.1, 0.9)[index % 4])
    val = Sheets(pictures[1400:], digits[1400:], labelled=lambda index: 1.0)
    config = at.TrainConfig(run_dir=out, steps=steps, batch_size=32, micro_batch_size=8, lr=at.Cosine(1e-2))
    torch.manual_seed(0)
    metrics = at.Trainer(Segmenter(), train, config, val_data=val).fit().metrics
    print(f"mean IoU: {metrics['val/iou']:.3f}, and {metrics['val/iou_baseline']:.3f} for a threshold with no network")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", default="runs/segmentation")
    main(**vars(parser.parse_args()))
