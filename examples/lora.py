"""Fine-tune a pretrained DINOv2 with LoRA, an EMA and balanced classes, on handwritten digits of which five are rare.

Data: scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998). Model: Oquab et al., 2023.
"""

import argparse

import peft
import torch
import transformers
from sklearn.datasets import load_digits
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import accel_train as at


class Classifier(at.Task):
    def __init__(self, backbone: str = "facebook/dinov2-small"):
        super().__init__()
        base = transformers.AutoModelForImageClassification.from_pretrained(backbone, num_labels=10)
        adapter = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", modules_to_save=["classifier"])
        self.model = peft.get_peft_model(base, adapter)  # which freezes the rest

    def predict(self, batch):
        pictures = F.interpolate(batch[0], size=42, mode="bilinear").expand(-1, 3, -1, -1)
        return self.model(pixel_values=pictures).logits

    def loss(self, logits, batch):
        return F.cross_entropy(logits, batch[1])

    def evaluate(self, batch):
        return {"accuracy": (self.predict(batch).argmax(1) == batch[1]).float()}


def main(steps, out):
    digits = load_digits()
    pictures, labels = torch.tensor(digits.images[:, None] / 8 - 1).float(), torch.tensor(digits.target)
    kept = [index for index in range(1400) if labels[index] < 5 or index % 7 == 0]
    train = at.Weighted(TensorDataset(pictures[kept], labels[kept]), classes=labels[kept])
    val = TensorDataset(pictures[1400:], labels[1400:])

    def fit(name, lr, **settings):
        torch.manual_seed(0)
        config = at.TrainConfig(
            run_dir=f"{out}/{name}",
            steps=steps,
            batch_size=16,
            eval_batch_size=100,
            lr=at.Cosine(lr, warmup_fraction=0.1),
            clip_norm=1.0,
            ema=0.9,
            save_frozen=False,  # a checkpoint holds the adapter, and takes the backbone from the Hub
            **settings,
        )
        return at.Trainer(Classifier(), train, config, val_data=val).fit()

    tuned = fit("lora", lr=2e-3)
    probe = fit("head-only", lr=2e-3, freeze=["*.lora_?"])
    at.load(tuned.run_dir, Classifier(), ema=True).model.save_pretrained(f"{out}/adapter")
    scores = [run.metrics["val/accuracy_ema"] for run in (tuned, probe)]
    print(f"accuracy: {scores[0]:.3f} with LoRA, {scores[1]:.3f} with only the head trained")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--out", default="runs/lora")
    main(**vars(parser.parse_args()))
