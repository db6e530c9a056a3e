"""How long a save holds training up, beside `accelerator.save_state`, and how much host memory it adds."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time

import torch
from accelerate import Accelerator
from cases import Block

import accel_train as at

SAVES = 6


def build(blocks):
    """ViT-B's blocks, whose sizes are no powers of two."""
    return torch.nn.Sequential(*(Block(768) for _ in range(blocks)))


def timed(function, *arguments, **options):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def in_the_trainer(blocks, folder):
    """Returns the stalls, and the memory that the buffers took. Saves are further apart than a write takes."""
    task, data = at.Supervised(build(blocks), torch.nn.functional.mse_loss), [(torch.ones(1, 768), torch.ones(1, 768))]
    config = at.TrainConfig(run_dir=folder, steps=2 * SAVES + 1, batch_size=1, save_every=2, keep=1, lr=1e-5)
    trainer = at.Trainer(task, data, config)
    stalls, store = [], trainer._store
    for step in trainer.steps():
        store.wait()
        if step % 2 == 0:
            stalls.append(timed(trainer._saves.save))
    storages = (buffer.untyped_storage() for buffer in store.buffers._buffers.values())
    return stalls[:SAVES], sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def in_a_plain_loop(blocks, folder):
    """The stalls of `save_checkpoint(background=True)` and of `save_state`, in turn, and the state's size."""
    accelerator = Accelerator()
    model = build(blocks).to(accelerator.device)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    model(torch.ones(1, 1, 768, device=accelerator.device)).sum().backward()
    optimizer.step()
    ours, theirs = [], []
    for step in range(SAVES):
        ours.append(timed(at.save_checkpoint, f"{folder}/ours", model, optimizer, step=step, keep=1, background=True))
        at.wait_for_checkpoint()
        with tempfile.TemporaryDirectory(dir=folder) as place:
            theirs.append(timed(accelerator.save_state, place))
    return ours, theirs, 3 * sum(parameter.nbytes for parameter in model.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=42 if torch.cuda.is_available() else 7, help="of 7M parameters")
    blocks = parser.parse_args().blocks
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.redirect_stderr(io.StringIO()):
        trainer, buffer_bytes = in_the_trainer(blocks, f"{folder}/trainer")
        plain, theirs, size = in_a_plain_loop(blocks, folder)
    print(f"{size / 2**30:.2f} GiB of state on {'cuda' if torch.cuda.is_available() else 'cpu'}")
    reference = statistics.median(theirs[1:])
    for name, stalls in {"Trainer": trainer, "save_checkpoint": plain, "save_state": theirs}.items():
        later = statistics.median(stalls[1:])
        print(f"{name}: first {stalls[0]:.3f} s, later {later:.3f} s, which is 1/{reference / later:.1f} of save_state")
    print(f"host memory for the buffers: {buffer_bytes / size:.2f} copies of the state")


if __name__ == "__main__":
    main()
