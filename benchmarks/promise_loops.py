"""One small job, a masked classification of pixels, as each of four libraries would have it written.

Each loop continues from the checkpoint in `run/` if there is one, keeps all checkpoints, and returns its last
validation score. It uses what its library offers, which its docstring lists, and no machinery of our own.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from transformers.trainer_utils import get_last_checkpoint

import accel_train as at

FEATURES, PIXELS, CLASSES = 8, 12, 3
IGNORED = -100  # the label of a masked pixel, as torch and transformers have it
MICRO_BATCH_SIZE = 4
VAL_SAMPLES = 11
LR, MOMENTUM = 0.1, 0.9
RUN, PAUSED = Path("run"), Path("paused")
PASSES = []  # one entry for each training pass of this start. A resume would restore a counter on the network


@dataclass(frozen=True)
class Job:
    processes: int = 1
    samples: int = 48
    batch_size: int = 8
    steps: int = 15
    width: int = 16
    dropout: float = 0.0
    augmentation: float = 0.0
    val_augmentation: float = 0.0
    has_masks: bool = False
    has_dice: bool = False
    has_nan: bool = False
    frozen_steps: int = 0
    """The hidden layer trains only after these, which are whole epochs."""
    save_every: int = 100
    eval_every: int | None = None
    pause_in_step: int | None = None
    """In this step the job waits for background writes, creates `PAUSED`, and goes on when that is removed."""

    @property
    def accumulation(self):
        return self.batch_size // MICRO_BATCH_SIZE // self.processes

    def loss(self, logits, labels):
        """As it is usually written."""
        return F.cross_entropy(logits, labels) + (dice(logits, labels) if self.has_dice else 0)

    def train_data(self):
        data = Pixels(self.samples, self.augmentation, self.has_masks)
        if self.has_nan:
            data.inputs[5, 0] = torch.nan
        return data

    def val_data(self):
        return Pixels(VAL_SAMPLES, self.val_augmentation, has_masks=False) if self.eval_every else None


class Pixels(torch.utils.data.Dataset):
    def __init__(self, count, augmentation, has_masks):
        generator = torch.Generator().manual_seed(count)
        self.augmentation = augmentation
        self.inputs = torch.randn(count, FEATURES, generator=generator)
        self.labels = torch.randint(CLASSES, (count, PIXELS), generator=generator)
        if has_masks:
            valid_pixels = torch.randint(1, PIXELS + 1, (count, 1), generator=generator)
            self.labels[torch.arange(PIXELS) >= valid_pixels] = IGNORED

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        if self.augmentation:
            inputs = inputs + self.augmentation * torch.randn(FEATURES)
        return {"inputs": inputs, "labels": self.labels[index]}


class Net(nn.Module):
    """Starts from the same weights every time. `scale` never changes, so it can be found in any checkpoint."""

    def __init__(self, job):
        super().__init__()
        torch.manual_seed(0)
        self.job = job
        self.register_buffer("scale", 1 + torch.rand(FEATURES))
        self.hidden = nn.Linear(FEATURES, job.width)
        self.head = nn.Linear(job.width, CLASSES * PIXELS)

    def forward(self, inputs):
        if self.training:
            self.count_pass()
        hidden = F.dropout(self.hidden(inputs * self.scale).tanh(), self.job.dropout, self.training)
        return {"logits": self.head(hidden / self.job.width**0.5).view(-1, CLASSES, PIXELS)}

    def count_pass(self):
        job = self.job
        if job.pause_in_step and len(PASSES) == (job.pause_in_step - 1) * job.accumulation:
            time.sleep(1)
            PAUSED.touch()
            while PAUSED.exists():
                time.sleep(0.005)
        PASSES.append(None)


def dice(logits, labels):
    guess, truth = logits.softmax(1)[:, 1] * (labels != IGNORED), labels == 1
    return 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum())


def sample_losses(logits, labels):
    """Their mean is the validation score."""
    return F.cross_entropy(logits, labels, reduction="none").mean(1)


def sgd(parameters):
    return torch.optim.SGD(parameters, LR, MOMENTUM)


def with_accel_train(job, net):
    """The defaults, and `unfreeze`."""

    class Task(at.Task):
        def __init__(self):
            super().__init__()
            self.net = net

        def predict(self, batch):
            return self.net(batch["inputs"])["logits"]

        def loss(self, outputs, batch):
            return job.loss(outputs, batch["labels"])

        def evaluate(self, batch):
            return {"score": sample_losses(self.predict(batch), batch["labels"])}

    config = at.TrainConfig(
        run_dir=RUN,
        steps=job.steps,
        batch_size=job.batch_size,
        micro_batch_size=MICRO_BATCH_SIZE,
        optimizer={"class_path": "torch.optim.SGD", "init_args": {"momentum": MOMENTUM}},
        lr=LR,
        save_every=job.save_every,
        keep=None,
        unfreeze={"net.hidden": job.frozen_steps},
        eval_every=job.eval_every,
    )
    return at.Trainer(Task(), job.train_data(), config, val_data=job.val_data()).fit().metrics.get("val/score")


def with_accelerate(job, net):
    """`set_seed`, the seedable sampler, `skip_first_batches`, `accumulate`, `gather_for_metrics`, and `save_state` with
    automatic names and safetensors. Each loader has its own generator, so that starting it draws no global noise.
    To unfreeze, DDP is built on all parameters with `find_unused_parameters`, and `requires_grad` is set in each step.
    """
    set_seed(0, deterministic=True)
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_steps=job.accumulation,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0),
        kwargs_handlers=[accelerate.DistributedDataParallelKwargs(find_unused_parameters=bool(job.frozen_steps))],
        project_config=ProjectConfiguration(str(RUN), automatic_checkpoint_naming=True),
    )
    loader = DataLoader(job.train_data(), MICRO_BATCH_SIZE, shuffle=True, generator=torch.Generator())
    model, optimizer, loader = accelerator.prepare(net, sgd(net.parameters()), loader)

    def evaluate():
        batches = accelerator.prepare(DataLoader(job.val_data(), MICRO_BATCH_SIZE, generator=torch.Generator()))
        model.eval()
        with torch.no_grad():
            losses = (sample_losses(model(batch["inputs"])["logits"], batch["labels"]) for batch in batches)
            gathered = [accelerator.gather_for_metrics(rows) for rows in losses]
        model.train()
        return torch.cat(gathered).mean().item()

    saves = len(list(RUN.glob("checkpoints/*")))
    if saves:
        accelerator.load_state()
        accelerator.project_configuration.iteration = saves
    step, score = saves * job.save_every, None
    while step < job.steps:
        epoch, done = divmod(step * job.accumulation, len(loader))
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, done) if done else loader:
            net.hidden.requires_grad_(step >= job.frozen_steps)
            with accelerator.accumulate(model):
                accelerator.backward(job.loss(model(batch["inputs"])["logits"], batch["labels"]))
                optimizer.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            step += 1
            if step % job.save_every == 0:
                accelerator.save_state()
            if job.eval_every and step % job.eval_every == 0:
                score = evaluate()
            if step == job.steps:
                break
    return score


def with_lightning(job, net):
    """`seed_everything`, `deterministic`, `ModelCheckpoint` with `ckpt_path="last"`, torchdata's stateful loader and
    sampler, `sync_dist`, `BaseFinetuning`, and `detect_anomaly` where there is a NaN. Each loader has its own
    generator.
    """

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def train_dataloader(self):
            data = job.train_data()
            sampler = StatefulDistributedSampler(data, job.processes, self.global_rank)
            return StatefulDataLoader(data, MICRO_BATCH_SIZE, sampler=sampler, generator=torch.Generator())

        def training_step(self, batch):
            return job.loss(self.net(batch["inputs"])["logits"], batch["labels"])

        def validation_step(self, batch):
            losses = sample_losses(self.net(batch["inputs"])["logits"], batch["labels"])
            self.log("score", losses.mean(), batch_size=len(losses), sync_dist=True)

        def configure_optimizers(self):
            return sgd([parameter for parameter in self.parameters() if parameter.requires_grad])

    class Unfreezing(lightning.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(net.hidden)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == job.frozen_steps * job.batch_size // job.samples:
                self.unfreeze_and_add_param_group(net.hidden, optimizer, lr=LR)

    lightning.seed_everything(0, workers=True)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        RUN, every_n_train_steps=job.save_every, save_top_k=-1, save_last="link"
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job.processes,
        strategy="ddp" if job.processes > 1 else "auto",
        max_steps=job.steps,
        accumulate_grad_batches=job.accumulation,
        val_check_interval=job.eval_every and job.eval_every * job.accumulation,
        callbacks=[saving, Unfreezing()] if job.frozen_steps else [saving],
        deterministic=True,
        detect_anomaly=job.has_nan,
        logger=False,
        enable_progress_bar=False,
    )
    batches = DataLoader(job.val_data(), MICRO_BATCH_SIZE, generator=torch.Generator()) if job.eval_every else []
    trainer.fit(Module(), val_dataloaders=batches, ckpt_path="last")
    return trainer.callback_metrics["score"].item() if job.eval_every else None


def with_transformers(job, net):
    """`full_determinism`, `data_seed`, `num_items_in_batch` with `average_tokens_across_devices`, `compute_metrics`,
    `get_last_checkpoint`, safetensors, and `debug="underflow_overflow"` where there is a NaN. To unfreeze, a callback
    sets `requires_grad` in each step, under `ddp_find_unused_parameters`.
    """

    class Unfreezing(transformers.TrainerCallback):
        def on_step_begin(self, arguments, state, control, **_):
            net.hidden.requires_grad_(state.global_step >= job.frozen_steps)

    def loss(outputs, labels, num_items_in_batch):
        return job.loss(outputs["logits"], labels) * (labels != IGNORED).sum() / num_items_in_batch

    def metrics(gathered):
        losses = sample_losses(torch.tensor(gathered.predictions), torch.tensor(gathered.label_ids))
        return {"score": losses.mean().item()}

    arguments = transformers.TrainingArguments(
        output_dir=os.fspath(RUN),
        use_cpu=True,
        ddp_backend="gloo" if job.processes > 1 else None,
        ddp_find_unused_parameters=bool(job.frozen_steps),
        max_steps=job.steps,
        per_device_train_batch_size=MICRO_BATCH_SIZE,
        per_device_eval_batch_size=MICRO_BATCH_SIZE,
        gradient_accumulation_steps=job.accumulation,
        average_tokens_across_devices=True,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        full_determinism=True,
        seed=0,
        data_seed=0,
        save_steps=job.save_every,
        eval_strategy="steps" if job.eval_every else "no",
        eval_steps=job.eval_every,
        debug="underflow_overflow" if job.has_nan else "",
        label_names=["labels"],
        remove_unused_columns=False,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        net,
        arguments,
        train_dataset=job.train_data(),
        eval_dataset=job.val_data(),
        compute_loss_func=loss,
        compute_metrics=metrics,
        callbacks=[Unfreezing()],
        optimizers=(sgd(net.parameters()), None),
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(RUN) if RUN.exists() else None)
    scores = [row["eval_score"] for row in trainer.state.log_history if "eval_score" in row]
    return scores[-1] if scores else None


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    train: Callable


LIBRARIES = {
    "accel_train": Library("accel_train", at.__version__, with_accel_train),
    "accelerate": Library("Accelerate", accelerate.__version__, with_accelerate),
    "lightning": Library("Lightning", lightning.__version__, with_lightning),
    "transformers": Library("transformers.Trainer", transformers.__version__, with_transformers),
}
