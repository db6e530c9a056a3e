"""An autoencoder with a critic, as in VQGAN (Esser et al., 2021), with R1's gradient penalty (Mescheder et al., 2018).

Squared error alone makes digits blurry. The critic trades some error for reconstructions that look real, which the
Fréchet distance between the real and the reconstructed pixels measures.

Data: scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998).
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import accel_train as at


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, outputs))


class Autoencoder(at.Task):
    def __init__(self, critic_weight: float):
        super().__init__()
        self.critic_weight = critic_weight
        self.encoder, self.decoder, self.critic = mlp(64, 2), mlp(2, 64), mlp(64, 1)

    def predict(self, real):
        return self.decoder(self.encoder(real))

    def loss(self, fake, real):
        # No detach and no requires_grad_ on weights: only the running phase's parameters get gradients.
        if self.phase == "critic":
            score = self.critic(real.requires_grad_())
            [slope] = torch.autograd.grad(score.sum(), real, create_graph=True)
            mistaken = F.softplus(-score).mean() + F.softplus(self.critic(fake)).mean()
            return mistaken + 0.5 * slope.square().sum(1).mean()
        error, caught = F.mse_loss(fake, real), F.softplus(-self.critic(fake)).mean()
        last = self.decoder[-1].weight  # VQGAN's adaptive weight makes both terms pull equally hard on it
        pulls = [torch.autograd.grad(term, last, retain_graph=True)[0].norm() for term in (error, caught)]
        return {"loss": error + self.critic_weight * pulls[0] / (pulls[1] + 1e-4) * caught, "error": error}

    def evaluate(self, real):
        return {"real": real, "fake": self.predict(real)}

    def summarize(self, rows):
        real, fake = rows["real"].double(), rows["fake"].double()
        a, b = real.T.cov(), fake.T.cov()
        spread = (a + b).trace() - 2 * torch.linalg.eigvals(a @ b).real.clamp(min=0).sqrt().sum()
        return {"frechet": (real.mean(0) - fake.mean(0)).square().sum() + spread, "error": F.mse_loss(fake, real)}


def main(steps, out):
    pixels = torch.tensor(load_digits().data / 8 - 1).float()

    def fit(name, critic_weight):
        torch.manual_seed(0)
        config = at.TrainConfig(
            run_dir=f"{out}/{name}",
            steps=steps,
            batch_size=64,
            optimizer={"class_path": "AdamW", "init_args": {"betas": [0.5, 0.99]}},
            lr=at.Linear(3e-3, decay_fraction=0.3),
            optimizers={"critic": {"parameters": ["critic"], "phase": "critic"}},
            log_every=500,
        )
        return at.Trainer(Autoencoder(critic_weight), pixels[:1400], config, val_data=pixels[1400:]).fit().metrics

    judged, alone = fit("with-critic", 1.0), fit("without", 0.0)
    print(f"Fréchet distance: {judged['val/frechet']:.3f} with the critic, {alone['val/frechet']:.3f} without")
    print(f"squared error: {judged['val/error']:.3f} with the critic, {alone['val/error']:.3f} without")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", default="runs/critic")
    main(**vars(parser.parse_args()))
