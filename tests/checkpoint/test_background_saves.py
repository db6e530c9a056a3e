"""Saves that do not hold training up: the buffers, their preparation, and the same for a plain loop."""

import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from plain import assert_same_state, mlp, seeded
from ranks import on_ranks
from toys import Regression, saved_steps, trainer

import accel_train as at
from accel_train.checkpoint import format, staging
from accel_train.checkpoint.staging import BufferSpec, allocate


@pytest.fixture(autouse=True)
def _nothing_left_running():
    yield
    at.wait_for_checkpoint()


@pytest.mark.parametrize("seed", range(5))
def test_staging_buffers_have_their_form_and_never_overlap(seed):
    chooser = random.Random(seed)
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
    shapes = [torch.Size(chooser.choices([0, 1, 3, 17, 64], k=chooser.randint(0, 3))) for _ in range(60)]
    specs = {key: BufferSpec(shape, chooser.choice(dtypes), is_pinned=False) for key, shape in enumerate(shapes)}
    buffers = allocate(specs)
    for key, buffer in buffers.items():
        buffer.fill_(key)
    for key, spec in specs.items():
        assert buffers[key].is_contiguous()
        torch.testing.assert_close(buffers[key], torch.full(spec.shape, key).to(spec.dtype))


def test_a_vit_bs_state_takes_one_copy_of_memory_even_if_requests_are_rounded_up():
    block = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072), *[(768,)] * 5]
    shapes = [(768, 768), (197, 768), (1000, 768), *block * 12] * 3
    specs = {key: BufferSpec(torch.Size(shape), torch.float32, is_pinned=False) for key, shape in enumerate(shapes)}
    blocks = {b.untyped_storage().data_ptr(): b.untyped_storage().nbytes() for b in allocate(specs).values()}
    assert all(size.bit_count() == 1 for size in blocks.values())
    assert sum(blocks.values()) < 1.02 * sum(spec.nbytes for spec in specs.values())


def test_the_first_save_finds_its_buffers_made_by_another_thread(monkeypatch):
    threads = []

    def noted(specs):
        threads.extend([threading.current_thread()] * bool(specs))
        return allocate(specs)

    monkeypatch.setattr(staging, "allocate", noted)
    trainer(Regression(), save_every=3).fit()
    assert saved_steps() == [3, 6] and len(threads) == 1 and threads[0] is not threading.main_thread()


def test_a_plain_loop_goes_on_while_its_copy_is_written(monkeypatch):
    may_write, write = threading.Event(), format.write
    monkeypatch.setattr(format, "write", lambda *arguments: may_write.wait(60) and write(*arguments))
    net = seeded()
    path = at.save_checkpoint("run", net, step=1, background=True)
    torch.nn.init.zeros_(net[0].weight)
    assert not path.exists()
    may_write.set()
    at.save_checkpoint("other", net, step=2, background=True)
    for run_dir, wanted in (("run", seeded()), ("other", net)):
        at.load_checkpoint(run_dir, loaded := mlp())
        assert_same_state(loaded, wanted)


@pytest.mark.parametrize(
    "then",
    [
        at.wait_for_checkpoint,
        lambda: at.save_checkpoint("run", mlp(), step=3),
        lambda: at.load_checkpoint("run", mlp()),
    ],
)
def test_a_failed_background_save_is_raised_once_and_costs_no_checkpoint(then):
    net = mlp()
    at.save_checkpoint("run", net, step=1, keep=1, background=True)
    torch.nn.init.constant_(net[0].weight, torch.nan)
    at.save_checkpoint("run", net, step=2, keep=1, background=True)
    with pytest.raises(at.RunError, match="step 2 was not saved"):
        then()
    at.wait_for_checkpoint()
    assert saved_steps() == [1]


@pytest.mark.slow
def test_a_program_that_ends_finishes_its_save_or_says_why_not():
    script = """
import torch, accel_train as at
net = torch.nn.Linear(2, 2)
at.save_checkpoint("run", net, step=2, background=True)
at.save_checkpoint("run", net, step=1, background=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "already holds step 2" in done.stderr and saved_steps() == [2]


def save_on_ranks():
    from accelerate import Accelerator

    Accelerator(cpu=True)
    path = at.save_checkpoint("run", seeded(), step=1, background=True)
    with pytest.raises(at.InputError, match="wait_for_checkpoint"):
        at.load_checkpoint("run", mlp())
    at.wait_for_checkpoint()
    assert at.load_checkpoint("run", mlp()).step == 1
    with pytest.raises(at.InputError, match="already holds step 1"):
        at.save_checkpoint("run", mlp(), step=1)
    for then in (at.wait_for_checkpoint, lambda: at.save_checkpoint("run", mlp(), step=2)):
        at.save_checkpoint("run", mlp(), step=0, background=True)
        with pytest.raises(at.InputError, match="already holds step 1"):
            then()
    for run_dir, save_every in (("at the next save", 1), ("at the next step", 2), ("at the end", None)):
        running = trainer(Regression(), run_dir=run_dir, save_every=save_every)
        with pytest.raises(at.RunError, match="could not write"):
            for _ in running.steps():
                Path(run_dir, "checkpoints").touch()
    return Path(path, "model.safetensors").exists()


def test_every_process_can_read_a_save_or_gets_its_error():
    assert on_ranks(2, save_on_ranks) == [True, True]
