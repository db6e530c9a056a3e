"""`at.batches`, and a plain Accelerate loop made of the thin modules."""

import itertools
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from orders import ORDERS, write_files
from ranks import on_ranks
from stored_runs import Shuffled
from toys import Points, Regression, assert_identical, fit

import accel_train as at


@pytest.mark.parametrize("data", [lambda: Points(noisy=True), ORDERS["weighted"], ORDERS["mixed shards"], Shuffled])
def test_the_samples_and_the_noise_are_the_trainers_from_any_step(data):
    write_files()
    seen = []

    class Noting(Regression):
        def predict(self, batch):
            seen.append((batch["x"], torch.rand(2)))
            return super().predict(batch)

    fit(Noting(), data(), seed=3)
    for start in (0, 4):
        ours = itertools.islice(at.batches(data(), 8, seed=3, start_step=start), 6 - start)
        assert_identical([(batch["x"], torch.rand(2)) for batch in ours], seen[start:])


def loop(accelerator, run_dir, stop, workers=0):
    task = Regression(width=64, dropout=0.3, norm=True)
    model, optimizer = accelerator.prepare(task.net, torch.optim.AdamW(at.parameter_groups(task, 0.1)))
    start, seen = at.load_checkpoint(run_dir, task, optimizer, missing_ok=True).step, []
    batches = at.batches(Points(noisy=True), 9, start_step=start, accelerator=accelerator, workers=workers)
    for step, batch in zip(range(start, stop), batches, strict=False):
        at.apply_schedules(optimizer, step, 7, lr=at.Cosine(0.05))
        optimizer.zero_grad()
        accelerator.backward(task.loss(model(batch["x"]), batch))
        optimizer.step()
        seen.append(batch["index"])
    at.save_checkpoint(run_dir, task, optimizer, step=stop)
    return list(task.parameters()), torch.stack(seen)


def broken_and_unbroken():
    accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
    unbroken, seen = loop(accelerator, "unbroken", 7)
    loop(accelerator, "broken", 4)
    before = set(multiprocessing.active_children())
    assert_identical(loop(accelerator, "broken", 7, workers=1)[0], unbroken)
    assert set(multiprocessing.active_children()) <= before
    if accelerator.num_processes > 1:
        with pytest.raises(at.InputError, match="batch_size of 9"):
            at.batches(Points(), 8, accelerator=accelerator)
    return seen


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_plain_loop_resumes_bit_for_bit_in_mid_epoch(ranks):
    seen = torch.cat(on_ranks(ranks, broken_and_unbroken), dim=1).flatten()
    assert sorted(seen[:23].tolist()) == sorted(seen[23:46].tolist()) == list(range(23))


def launched_but_not_joined():
    os.environ.pop("ACCELERATE_USE_CPU", None)
    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(at.parameter_groups(net))  # an Accelerator may still join them
    assert Accelerator().num_processes == 1
    calls = [
        lambda: at.parameter_groups(net),
        lambda: at.apply_schedules(optimizer, 0, 1, lr=0.1),
        lambda: at.batches(Points(), 8),
        lambda: at.freeze(net),
        lambda: at.ema_update(net, net, 0.9),
        lambda: at.save_checkpoint("run", net, step=1),
        lambda: at.load_checkpoint("run", net, missing_ok=True),
        lambda: at.evaluate_occupancy(None, None, Points()),
    ]
    for call in calls:
        with pytest.raises(at.InputError, match="cpu=True"):
            call()
    assert not Path("run").exists()


@pytest.mark.slow
def test_processes_that_a_plain_accelerator_has_not_joined_are_refused():
    on_ranks(2, launched_but_not_joined)


def with_extras():
    rank, net = Accelerator(cpu=True).process_index, torch.nn.Linear(1, 1)
    mine = {"rng": torch.Generator().manual_seed(rank).get_state(), "rank": rank}
    at.save_checkpoint("own", net, step=1, extra=mine)
    at.save_checkpoint("equal", net, step=1, extra=[torch.ones(2), 3])
    assert_identical(at.load_checkpoint("own", net).extra, mine)


@pytest.mark.slow
def test_each_process_gets_its_own_extra_back():
    on_ranks(2, with_extras)
    net = torch.nn.Linear(1, 1)
    assert_identical(at.load_checkpoint("equal", net).extra, [torch.ones(2), 3])
    loaded = at.load_checkpoint("own", net)
    assert [extra["rank"] for extra in loaded.extras] == [0, 1]
    with pytest.raises(at.InputError, match="each of 2 processes, but there are now 1"):
        _ = loaded.extra
