"""The Engine on its own: gradients that can be computed again, and rebuilding in mid-run."""

import copy

import pytest
import torch
from plain import assert_same_state
from ranks import on_ranks
from toys import Masked, Points, Regression, assert_identical

import accel_train as at
from accel_train.runtime.distributed import Distributed
from accel_train.train.state import TrainState


def started(task, data, **settings):
    distributed = Distributed()
    config = at.TrainConfig(**{"steps": 6, "batch_size": 16, "micro_batch_size": 3, "lr": 0.05} | settings)
    with distributed.active():
        state = TrainState(task, data, {}, config, distributed, None, None)
        for batch in state.data.batches(0, 6):
            yield state, list(batch)


class Scribbling(Masked):
    """Changes its batch, as augmentation on the device often does."""

    def predict(self, batch):
        return self.net(batch["x"].mul_(2))


class Meeting(Regression):
    loss, batch_loss = at.Task.loss, torch.var


def repeat_gradients():
    for kind in (Scribbling, Meeting):
        task, once = (kind(dropout=0.5, norm=True) for _ in range(2))
        for state, batch in started(task, Points(), batch_size=12):
            seen = []
            for _ in range(3):
                state.engine.compute_gradients(batch)
                seen.append(copy.deepcopy([[p.grad for p in task.parameters()], list(task.buffers())]))
            assert_identical(seen[1:], seen[:1] * 2)
            assert seen[0][0][0].any()
            break
        for state, batch in started(once, Points(), batch_size=12):
            state.take_step(batch)
            break
        assert_identical(list(task.buffers()), list(once.buffers()))


@pytest.mark.parametrize("count", [1, 3])
def test_gradients_can_be_computed_again_and_buffers_move_once(count):
    on_ranks(count, repeat_gradients)


def test_rebuilding_an_unchanged_task_changes_no_bit():
    tasks = [Masked(dropout=0.2, norm=True) for _ in range(2)]
    for task in tasks:
        for state, batch in started(task, Points(), batch_size=12, weight_decay=0.1):
            if task is tasks[0] and state.step == 3:
                state.engine.rebuild()
            state.take_step(batch)
    assert_same_state(*tasks)
