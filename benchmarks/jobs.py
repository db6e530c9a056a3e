"""Whole training jobs, each in four loops. whole_job.py runs this file as: jobs.py JOB LOOP [LAST_STEP].

Every loop uses fused AdamW and clips. All but the limit load, log, evaluate and save, and resume a run that they find.
The limit does the same arithmetic on one ready batch, and nothing else.
"""

import contextlib
import io
import json
import os
import resource
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, default_collate

LOG_EVERY = 10
RANKS = int(os.environ.get("WORLD_SIZE", 1))


class Vit(nn.Module):
    """Sixteen patches of 32 px images in, and a class or a depth for each patch out."""

    def __init__(self, width=96, depth=4, is_dense=False):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, width, 8, 8), nn.Linear(width, 1 if is_dense else 10)
        self.position, self.is_dense = nn.Parameter(torch.zeros(16, width)), is_dense
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, width // 32, 4 * width, **options) for _ in range(depth))
        self.blocks = nn.Sequential(*layers)

    def forward(self, images):
        tokens = self.blocks(self.embed(images).flatten(2).mT + self.position)
        return self.head(tokens)[..., 0] if self.is_dense else self.head(tokens.mean(1))


class Pictures(Dataset):
    def __init__(self, length, is_dense=False):
        self.images = torch.randint(256, (length, 3, 36, 36), dtype=torch.uint8)
        self.targets = torch.randn(length, 16) if is_dense else torch.randint(10, (length,))

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        y, x, flip = torch.randint(4, (3,)).tolist()
        image = self.images[index, :, y : y + 32, x : x + 32] / 255
        return image.flip(2) if flip % 2 else image, self.targets[index]


class Jpegs(Dataset):
    """The files that whole_job.py has written."""

    def __init__(self, length):
        self.length, self.files = length, sorted(Path(os.environ["JPEGS"]).iterdir())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        import numpy as np
        from PIL import Image

        x, y = torch.randint(64, (2,)).tolist()
        image = Image.open(io.BytesIO(self.files[index % len(self.files)].read_bytes()))
        image = image.resize((32, 32), Image.Resampling.BILINEAR, (x, y, x + 256, y + 256))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, index % 10


def masked_l1(outputs, depths):
    return (outputs - depths).abs()[depths > 0].mean()


class Job:
    """A small ViT with augmentation. `batch` is that of one forward pass."""

    steps, batch, accumulation, workers, eval_every, save_every, val_samples = 150, 64, 1, 0, 50, 50, 512
    model, data, loss = Vit, Pictures, staticmethod(F.cross_entropy)

    def parts(self):
        torch.manual_seed(0)
        return self.model(), self.data(self.steps * self.batch * self.accumulation * RANKS), self.data(self.val_samples)

    def loader(self, data, shuffle=False):
        return DataLoader(data, self.batch, shuffle, num_workers=self.workers, persistent_workers=bool(self.workers))


class TwoRanks(Job):
    steps, batch, accumulation, eval_every, save_every = 75, 32, 4, 25, 25
    loss = staticmethod(masked_l1)

    def model(self):
        return Vit(is_dense=True)

    def data(self, length):
        return Pictures(length, is_dense=True)


class Decoding(Job):
    workers, data = 2, Jpegs

    def model(self):
        return Vit(32, 1)


class Saving(Job):
    """101M parameters, and so 1.2 GB in a checkpoint."""

    steps, batch, eval_every, save_every, val_samples = 24, 2, 24, 2, 2

    def model(self):
        return Vit(1024, 8)


def limit(job, last_step, mark):
    model, train, _ = job.parts()
    x, y = default_collate([train[index] for index in range(job.batch)])
    optimizer, network = torch.optim.AdamW(model.parameters(), fused=True), model
    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
        network = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in range(1, last_step + 1):
        for left in reversed(range(job.accumulation)):
            with network.no_sync() if left and RANKS > 1 else contextlib.nullcontext():
                job.loss(network.train()(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        mark()
        if step % job.eval_every == 0:
            with torch.no_grad():
                [job.loss(model.eval()(x), y) for _ in range(job.val_samples // job.batch // RANKS)]


def accelerate(job, last_step, mark):
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.utils import ProjectConfiguration

    model, train, val = job.parts()
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=job.accumulation,
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
        project_config=ProjectConfiguration(".", automatic_checkpoint_naming=True, total_limit=3),
    )
    optimizer, step = torch.optim.AdamW(model.parameters(), fused=True), 0
    model, optimizer, train, val = accelerator.prepare(model, optimizer, job.loader(train, True), job.loader(val))
    if Path("checkpoints").exists():
        accelerator.load_state()
        step = job.save_every * len(os.listdir("checkpoints"))
        train = accelerator.skip_first_batches(train, step * job.accumulation)
    for x, y in train:
        with accelerator.accumulate(model):
            accelerator.backward(loss := job.loss(model.train()(x), y))
            if not accelerator.sync_gradients:
                continue
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        step += 1
        mark()
        if step % LOG_EVERY == 0:
            accelerator.print(accelerator.reduce(loss.detach(), "mean").item())
        if step % job.eval_every == 0:
            with torch.no_grad():
                accelerator.print(accelerator.reduce(sum(job.loss(model.eval()(x), y) for x, y in val)))
        if step % job.save_every == 0:
            accelerator.save_state()
        if step == last_step:
            break


def lightning(job, last_step, mark):
    import lightning.pytorch as pl

    model, train, val = job.parts()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.log("loss", loss := job.loss(self.model(batch[0]), batch[1]))
            return loss

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % job.accumulation == 0:
                mark()

        def validation_step(self, batch):
            self.log("val", job.loss(self.model(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    trainer = pl.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=pl.strategies.DDPStrategy(gradient_as_bucket_view=True) if RANKS > 1 else "auto",
        max_steps=last_step,
        accumulate_grad_batches=job.accumulation,
        gradient_clip_val=1.0,
        val_check_interval=job.eval_every * job.accumulation,
        num_sanity_val_steps=0,
        log_every_n_steps=LOG_EVERY,
        logger=pl.loggers.CSVLogger("."),
        callbacks=[pl.callbacks.ModelCheckpoint("checkpoints", every_n_train_steps=job.save_every)],
        plugins=[pl.plugins.io.AsyncCheckpointIO()] if isinstance(job, Saving) else None,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    saved = next(Path("checkpoints").glob("*.ckpt"), None)
    trainer.fit(Module(), job.loader(train, True), job.loader(val), ckpt_path=saved)


def ours(job, last_step, mark):
    import accel_train as at

    model, train, val = job.parts()
    config = at.TrainConfig(
        run_dir="run",
        steps=job.steps,
        stop_after=last_step,
        batch_size=job.batch * job.accumulation * RANKS,
        micro_batch_size=job.batch,
        clip_norm=1.0,
        workers=job.workers,
        log_every=LOG_EVERY,
        eval_every=job.eval_every,
        save_every=job.save_every,
    )
    for _ in at.Trainer(at.Supervised(model, job.loss), train, config, val_data=val).steps():
        mark()


JOBS = {"vit": Job, "two-ranks": TwoRanks, "jpeg": Decoding, "saving": Saving}
LOOPS = {loop.__name__: loop for loop in (limit, accelerate, lightning, ours)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    job, marks = JOBS[sys.argv[1]](), []
    last_step = int(sys.argv[3]) if sys.argv[3:] else job.steps
    LOOPS[sys.argv[2]](job, last_step, lambda: marks.append(time.monotonic()))
    if os.environ.get("RANK", "0") == "0":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        Path("result.json").write_text(json.dumps({"marks": marks, "last_step": last_step, "peak_mib": peak}))
