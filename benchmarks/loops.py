"""One training job in five loops: AdamW, a linearly falling LR, and the same samples in the same order.

Each takes `tick`, to call after every step, and a setting: "default", "fused" (nothing else changed), "compiled", or
"graphs" (reduce-overhead for the peers, cuda_graph for us). A GPU runs in bf16.
"""

import math

import torch
from accelerate import Accelerator
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset

import accel_train as at
from accel_train.data.order import stream

GPU = torch.cuda.is_available()
MODES = {"compiled": "default", "graphs": "reduce-overhead"}


def in_our_order(case, data):
    return stream(0, len(data), 0, case.total_steps * case.batch_size)[0]


def loader(case, data):
    return DataLoader(data, case.batch_size, sampler=in_our_order(case, data))


def adamw(case, model, fused):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": case.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, case.lr, fused=fused or None)


def falling(case, optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / case.total_steps)


def compiled(model, setting):
    return torch.compile(model, mode=MODES[setting]) if setting in MODES else model


def ours(case, model, data, setting, tick):
    config = at.TrainConfig(
        steps=case.total_steps,
        batch_size=case.batch_size,
        lr=at.Linear(case.lr),
        weight_decay=case.weight_decay,
        clip_norm=case.clip_norm,
        precision="bf16" if GPU else "fp32",
        compile=setting in MODES,
        cuda_graph=setting == "graphs",
        save_every=None,
    )
    for _ in at.Trainer(at.Supervised(model, F.cross_entropy), data, config).steps():
        tick()


def mae(case, model, data, setting, tick):
    device = "cuda" if GPU else "cpu"
    optimizer, scaler = adamw(case, model.to(device), setting != "default"), torch.amp.GradScaler(enabled=GPU)
    forward = compiled(model, setting)
    for step, (inputs, targets) in enumerate(loader(case, data)):
        for group in optimizer.param_groups:
            group["lr"] = case.lr * (1 - step / case.total_steps)
        with torch.autocast(device, torch.bfloat16, enabled=GPU):
            loss = F.cross_entropy(forward(inputs), targets)
        if not math.isfinite(loss.item()):
            raise FloatingPointError(step)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), case.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if GPU:
            torch.cuda.synchronize()
        tick()


def accelerate(case, model, data, setting, tick):
    accelerator = Accelerator(mixed_precision="bf16" if GPU else "no")
    optimizer = adamw(case, model.to(accelerator.device), setting != "default")
    parts = compiled(model, setting), optimizer, loader(case, data), falling(case, optimizer)
    model, optimizer, batches, scheduler = accelerator.prepare(*parts)
    for inputs, targets in batches:
        accelerator.backward(F.cross_entropy(model(inputs), targets))
        accelerator.clip_grad_norm_(model.parameters(), case.clip_norm)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        tick()


def lightning(case, model, data, setting, tick):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = compiled(model, setting)

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            tick()

        def configure_optimizers(self):  # Lightning refuses to clip with a fused optimizer under mixed precision
            optimizer = adamw(case, model, setting != "default" and not GPU)
            return [optimizer], [{"scheduler": falling(case, optimizer), "interval": "step"}]

    quiet = {} if setting == "default" else {"logger": False, "enable_progress_bar": False}
    precision = "bf16-mixed" if GPU else "32-true"
    trainer = L.Trainer(max_epochs=1, devices=1, precision=precision, gradient_clip_val=case.clip_norm, **quiet)
    trainer.fit(Module(), loader(case, data))


def transformers(case, model, data, setting, tick):
    import transformers as hf

    class WithLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, inputs, labels):
            return {"loss": F.cross_entropy(self.model(inputs), labels)}

    class Ticks(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            tick()

    class InOrder(hf.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    best = {} if setting == "default" else {"disable_tqdm": True, "logging_nan_inf_filter": False}
    arguments = hf.TrainingArguments(
        max_steps=case.total_steps,
        per_device_train_batch_size=case.batch_size,
        learning_rate=case.lr,
        weight_decay=case.weight_decay,
        max_grad_norm=case.clip_norm,
        bf16=GPU,
        torch_compile_mode=MODES.get(setting),
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        **best,
    )

    def collate(samples):
        return dict(zip(("inputs", "labels"), torch.utils.data.default_collate(samples), strict=True))

    InOrder(WithLoss(), arguments, collate, Subset(data, in_our_order(case, data)), callbacks=[Ticks()]).train()


LOOPS = {loop.__name__: loop for loop in (ours, mae, accelerate, lightning, transformers)}
