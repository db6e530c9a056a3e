"""Parameters and buffers that change their form, and state that is easily changed by accident."""

import copy
import json

import pytest
import torch
from plain import PAIRS, X, Y, assert_close_state, assert_same_state, mlp, seeded, supervised, take_steps
from ranks import Job, on_ranks
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_identical, assert_same_run, fit, trainer

import accel_train as at

LARGE = 2**17  # values


def resize(net):
    for parameter, shape in ((net[2].weight, (4096, 8)), (net[2].bias, (4096,)), (net[4].weight, (2, 4096))):
        parameter.data, parameter.grad = torch.zeros(shape), None


def resize_within_a_step():
    task = supervised()
    calls = iter(range(100))
    task.model.register_forward_pre_hook(lambda net, _: resize(net) if next(calls) == 3 else None)
    with pytest.raises(at.InputError, match="resized"):
        fit(task, PAIRS)


def test_a_parameter_resized_by_the_forward_pass_never_reaches_the_fused_kernel():
    Job(resize_within_a_step).results()  # apart, as the kernel would crash the interpreter


class Remembering(nn.Module):
    """Passes its input on, and writes it to a buffer in one of the ways that models do."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        if way == "broadcast":
            self.register_buffer("memory", torch.zeros(1, 4).expand(3, 4))
        elif way == "strided":
            self.register_buffer("memory", torch.zeros(4, 2)[:, 0])
        elif way == "starts as None":
            self.register_buffer("memory", None)
        elif way == "starts as an integer":
            self.register_buffer("memory", torch.tensor(0))
        elif way != "appears":
            self.register_buffer("memory", torch.zeros(LARGE // 4 if "large" in way else 1, 4))

    @torch.no_grad()
    def forward(self, x):
        mean = x.mean(0)
        if self.way == "grows":
            self.memory = torch.cat([self.memory, mean[None]])
        elif self.way == "resized in place":
            self.memory.resize_(len(self.memory) + 1, 4)[-1] = mean
        elif self.way == "appears":
            self.register_buffer(f"memory_{len(list(self.buffers()))}", mean)
        elif self.way in ("reassigned", "large, reassigned"):
            self.memory = self.memory + mean
        elif self.way == "starts as None":
            self.memory = mean if self.memory is None else self.memory + mean
        elif self.way == "starts as an integer":
            self.memory = self.memory + mean.sum()
        elif self.way == "broadcast":
            self.memory[0] += mean
        elif self.way in ("through .data", "large, through .data"):
            self.memory.data += mean
        elif self.way == ".data assigned":
            self.memory.data = self.memory + mean
        elif self.way == "large, seldom":
            if mean.isnan().any():
                self.memory += mean
        else:
            self.memory += mean
        return x


WAYS = ["grows", "resized in place", "appears", "reassigned", "broadcast", "strided", "through .data", ".data assigned"]
WAYS += ["starts as None", "starts as an integer"]
WAYS += ["large", "large, reassigned", "large, through .data", "large, seldom"]


def skip_some_steps(way, run_dir="run", **settings):
    """One of each epoch's four batches holds a NaN."""
    x = X.clone()
    x[3] = torch.nan
    task = supervised(lambda: nn.Sequential(Remembering(way), mlp()))
    before, skipped = copy.deepcopy(task.state_dict()), 0
    for _ in trainer(
        task, TensorDataset(x, Y), run_dir=run_dir, batch_size=4, steps=12, log_every=1, **settings
    ).steps():
        now = copy.deepcopy(task.state_dict())
        if torch.equal(now["model.1.0.weight"], before["model.1.0.weight"]):
            skipped += 1
            if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
                assert_identical(now, before)  # the others take the main one's buffers before each step
        assert all(value.isfinite().all() for value in now.values()), way
        before = now
    assert skipped == 3, way
    assert any(buffer.any() for buffer in task.buffers()) != (way == "large, seldom")


@pytest.mark.parametrize("way", WAYS)
def test_a_skipped_step_leaves_no_trace_in_a_buffer(way):
    skip_some_steps(way)


def skip_in_every_way():
    for way in WAYS:
        skip_some_steps(way, way, local_buffers=["*.memory*"])


@pytest.mark.slow
def test_a_skipped_step_leaves_no_trace_in_a_buffer_on_two_ranks():
    on_ranks(2, skip_in_every_way)


@pytest.mark.parametrize("way", WAYS)
def test_a_run_with_such_a_buffer_resumes_and_loads(way):
    def new_task():
        return supervised(lambda: nn.Sequential(Remembering(way), mlp()))

    fit(unbroken := new_task(), PAIRS, run_dir="unbroken")
    fit(new_task(), PAIRS, stop_after=3)
    fit(new_task(), PAIRS)
    assert_same_run("run", "unbroken")
    assert_same_state(at.load("run", new_task()), unbroken)


def test_a_buffer_of_another_size_is_refused_where_the_task_is_another():
    class Queued(at.Task):
        def __init__(self, length):
            super().__init__()
            self.net = mlp()
            self.register_buffer("queue", torch.zeros(length))

    at.save_checkpoint("run", Queued(3), step=1)
    with pytest.raises(at.InputError, match="shapes differ for queue"):
        at.load("run", Queued(4))


def test_a_large_constant_that_a_late_step_spoils_through_data_is_put_back():
    task = supervised()
    task.register_buffer("table", torch.zeros(LARGE))
    calls = iter(range(1, 100))

    def spoil(net, inputs, outputs):
        if next(calls) == 6:
            task.table.data.fill_(torch.nan)

    task.model.register_forward_hook(spoil)
    assert fit(task, PAIRS, steps=7).metrics["train/skipped_steps"] == 1
    assert not task.table.any()


def spectral_blocks():
    normed = nn.utils.parametrizations.spectral_norm
    blocks = [nn.Sequential(normed(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(4, 2))


def test_recomputed_activations_see_the_buffers_that_the_forward_pass_saw():
    net, task = seeded(spectral_blocks), supervised(spectral_blocks)
    take_steps(net, torch.optim.SGD(net.parameters(), lr=0.1), 3)
    fit(task, PAIRS, optimizer="SGD", lr=0.1, steps=3, batch_size=16, activation_checkpointing=["model.0", "model.1"])
    assert_close_state(task.model, net)


def with_frozen_norm():
    return nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 2))


def test_a_batch_norm_frozen_by_hand_keeps_its_statistics(capsys):
    for stop in (2, None):
        run = fit(task := supervised(with_frozen_norm), PAIRS, PAIRS, eval_every=1, stop_after=stop)
        assert_same_state(task.model[0], nn.BatchNorm1d(4))
    assert "model.0 stay in eval mode" in capsys.readouterr().err
    assert json.loads((run.last_checkpoint / "manifest.json").read_text())["held_norms"] == ["model.0"]
    fit(task := supervised(with_frozen_norm), PAIRS, run_dir="moving", update_frozen_statistics=True)
    assert task.model[0].num_batches_tracked == 6


def test_a_model_that_arrives_in_eval_mode_trains_its_statistics():
    fit(task := supervised(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()), PAIRS)
    assert task.model[0].num_batches_tracked == 6


class Adapted(at.Supervised):
    """A block whose `forward` is replaced, which counts, has its own generator, and whose hook notes its outputs."""

    def __init__(self, model, loss_fn):
        super().__init__(model, loss_fn)
        self.noted, block = [], model[0]
        block.calls, block.noise, inner = 0, torch.Generator(), block.forward

        def forward(x):
            block.calls += 1
            return x + inner(x * block.calls) * torch.rand(x.shape, generator=block.noise)

        block.forward = forward
        block[0].register_forward_hook(lambda _, inputs, outputs: self.noted.append(outputs))

    def loss(self, outputs, batch):
        noted, self.noted = self.noted, []
        return super().loss(outputs, batch) + sum(each.square().mean() for each in noted)


def test_recomputed_activations_change_no_result():
    def build():
        return supervised(lambda: nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 2)), Adapted)

    fit(plain := build(), PAIRS)
    fit(task := build(), PAIRS, run_dir="recomputed", activation_checkpointing=["model.0"])
    assert_same_state(task, plain)
    for each in (plain, task):  # a later Trainer gives the block its own forward back
        fit(each, PAIRS, run_dir=None)
    assert_same_state(task, plain)
