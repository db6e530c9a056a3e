"""Fit a photograph with Gaussians that are cloned, split and pruned as they train (Kerbl et al., 2023, here in 2D).

Data: scikit-image's photographs. The astronaut is NASA's. The fits are written to previews/ in each run's folder.
"""

import argparse
import math

import skimage
import torch
from torch import nn

import accel_train as at

SIZE = 96
PIXELS = (torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE)) + 0.5) / SIZE


class Splats(at.Task):
    def __init__(self, count: int = 100, grow_until: int = 0, every: int = 50):
        super().__init__()
        start = {"means": torch.rand(count, 2), "log_scales": torch.full((count, 2), math.log(0.5 / count**0.5))}
        start |= {"angles": torch.zeros(count), "colours": torch.zeros(count, 3), "opacities": torch.zeros(count)}
        self.splats = nn.ParameterDict({name: nn.Parameter(rows) for name, rows in start.items()})
        self.register_buffer("pull", torch.zeros(count))
        self.grow_until, self.every = grow_until, every

    def axes(self):
        cos, sin = self.splats.angles.cos(), self.splats.angles.sin()
        return torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)

    def render(self, pixels):
        splats = self.splats
        to_local = self.axes() / splats.log_scales.exp()[:, None]
        u, v = (pixels @ axis.T - (splats.means * axis).sum(1) for axis in to_local.unbind(2))
        alpha = 0.99 * splats.opacities.sigmoid() * (-0.5 * (u * u + v * v)).clamp(min=-20).exp()
        light = (1 - alpha).cumprod(-1) / (1 - alpha)  # what the rows in front let through
        return (alpha * light) @ splats.colours.sigmoid()

    def predict(self, batch):
        return self.render(batch[0])

    def loss(self, colours, batch):
        return (colours - batch[1]).square().mean()

    def preview(self, batch):
        return {"fit": self.render(PIXELS.to(batch[0].device)).view(SIZE, SIZE, 3)}

    def after_update(self):
        self.pull += self.splats.means.grad.norm(dim=1)
        step = self.global_step + 1
        if step % self.every == 0 and step <= self.grow_until:
            self.densify()
            if step % (5 * self.every) == 0:  # those that do not recover from this are pruned
                self.splats.opacities.clamp_(max=-2)

    def densify(self):
        """Of those that are pulled most, clone the small ones, and split the large ones in two."""
        splats, scales = self.splats, self.splats.log_scales.exp()
        is_pulled = self.pull > self.pull.quantile(0.8)
        is_split = is_pulled & (scales.amax(1) > 2 / SIZE)
        parents = torch.cat([is_pulled.nonzero()[:, 0], is_split.nonzero()[:, 0]])
        new, halves = {name: rows[parents] for name, rows in splats.items()}, is_split[parents, None]
        offsets = scales[parents] * torch.randn_like(new["means"]) * halves
        new["means"] += torch.einsum("nij,nj->ni", self.axes()[parents], offsets)
        new["log_scales"] -= math.log(1.6) * halves
        keep = ~is_split & (splats.opacities.sigmoid() > 0.05)
        self.edit_rows(["splats", "pull"], keep, {f"splats.{name}": rows for name, rows in new.items()})
        self.pull.zero_()


def main(steps, out, photo):
    picture = skimage.transform.resize(getattr(skimage.data, photo)(), (SIZE, SIZE))
    groups = torch.randperm(SIZE**2, generator=torch.Generator().manual_seed(0)).view(-1, 64)  # a sample is 64 pixels
    data = torch.utils.data.TensorDataset(PIXELS[groups], torch.tensor(picture).float().view(-1, 3)[groups])

    def fit(name, **growth):
        torch.manual_seed(0)
        task, lr = Splats(**growth), at.Exponential(0.1, 0.01, decay_fraction=0.4)
        settings = {"lr": lr, "lr_scales": {"splats.means": 0.03}, "weight_decay": 0}
        config = at.TrainConfig(run_dir=f"{out}/{name}", steps=steps, batch_size=8, **settings)
        error = at.Trainer(task, data, config, val_data=data).fit().metrics["val/loss"]
        return f"{-10 * math.log10(error):.2f} dB with {len(task.pull)} Gaussians"

    print(f"PSNR: {fit('grown', grow_until=steps * 3 // 5, every=steps // 20)}, {fit('fixed')} in a fixed pool")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", default="runs/splats")
    parser.add_argument("--photo", default="astronaut", help="a name in skimage.data")
    main(**vars(parser.parse_args()))
