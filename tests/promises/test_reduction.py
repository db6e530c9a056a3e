"""Promise 3 under DDP: unused parameters, sparse gradients, checkpointed activations and the user's own settings."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs
from plain import assert_close_state, logged, seeded
from ranks import Job, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Regression, assert_same_run, fit, trainer

import accel_train as at
from accel_train.data.order import stream

STEPS, BATCH = 8, 6


def exchanges_in_a_step(task, run_dir, **settings):
    """Over the device's group."""
    running, counts = trainer(task, run_dir=run_dir, batch_size=12, **settings), []
    for _ in running.steps():
        counts.append(dist.group.WORLD._get_sequence_number_for_group())
    return counts[3] - counts[2]


def count_exchanges():
    return [exchanges_in_a_step(Regression(), f"run-{size}", micro_batch_size=size) for size in (4, 1)]


def test_accumulation_adds_no_exchange_to_a_step():
    for plain, accumulated in on_ranks(3, count_exchanges):
        assert 0 < plain == accumulated


def leave_on_one_process():
    running = trainer(Regression())
    for step in running.steps():
        if step == 2 and running.accelerator.process_index == 1:
            break
    return at.Run("run").step


def test_a_process_that_leaves_its_loop_stops_and_saves_all():
    assert on_ranks(3, leave_on_one_process) == [2] * 3


def die_between_steps():
    running = trainer(Regression())
    for step in running.steps():
        if step == 2 and running.accelerator.process_index == 1:
            os._exit(3)


def test_a_process_that_dies_between_steps_ends_the_others():
    job = Job(die_between_steps, count=3)
    assert job.exit_codes(60) == [1, 3, 1]
    assert job.output.count("another process has ended") == 2


class GivesNone(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class Choosy(at.Task):
    """Each sample names the layers that it goes through, in order. The last two layers never get a gradient."""

    def __init__(self, recomputed: bool = False):
        super().__init__()
        self.recomputed = recomputed
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        self.halves = nn.ParameterList(torch.randn(2) for _ in range(2))
        self.table = nn.Embedding(3, 4, sparse=True)
        self.calls = []
        self.layers[5].weight.register_hook(self.calls.append)

    def predict(self, batch):
        [x], [route] = batch["x"], batch["route"].tolist()
        x = GivesNone.apply(x.clone().requires_grad_(), self.layers[4].weight)
        for layer in (self.layers[number] for number in route if number < 4):
            x = (checkpoint(layer, x, use_reentrant=False) if self.recomputed else layer(x)).tanh()
        if route[0] % 2:  # their gradients are views of one tensor
            x = x + torch.cat(list(self.halves))
        elif route[0] == 0:
            x = x + self.halves[0].sum() + self.table(torch.tensor(1, device=x.device))
        return x

    def loss(self, outputs, batch):
        return (outputs - 1).square().mean()


def routed_samples(seed):
    generator = torch.Generator().manual_seed(seed)
    routes = [torch.randperm(16, generator=generator)[:2] for _ in range(STEPS * BATCH)]
    return [{"x": torch.randn(4, generator=generator), "route": route} for route in routes]


def choosy(recomputed=False):
    return seeded(lambda: Choosy(recomputed))


def plain_choosy(samples):
    """With momentum, under which a gradient of zeros moves a weight and a missing one does not."""
    task = choosy()
    optimizer = torch.optim.SGD(task.parameters(), lr=0.05, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        for index in stream(0, len(samples), step * BATCH, (step + 1) * BATCH)[0]:
            batch = torch.utils.data.default_collate([samples[index]])
            (task.loss(task.predict(batch), batch) / BATCH).backward()
        optimizer.step()
    return task


def with_ddp(**settings):
    return Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(**settings)])


SGD = {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.9}}
ONE_BY_ONE = {"steps": STEPS, "batch_size": BATCH, "micro_batch_size": 1, "optimizer": SGD}


def train_choosy(seed):
    samples = routed_samples(seed)
    for name, settings in {"usual": {}, "views": {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}}.items():
        for recomputed in (False, True):
            task = choosy(recomputed)
            fit(task, samples, None, with_ddp(**settings), run_dir=f"{name}-{recomputed}", **ONE_BY_ONE)
            assert_close_state(task, plain_choosy(samples))
            assert not task.calls
    for stop_after in (3, 5, None):
        accelerator = with_ddp(gradient_as_bucket_view=True, bucket_cap_mb=1e-4)
        fit(choosy(), samples, None, accelerator, stop_after=stop_after, **ONE_BY_ONE)
    assert_same_run("run", "views-False")


@pytest.mark.parametrize(
    ("count", "seed"), [(3, 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, 0), (4, 2)])]
)
def test_parameters_that_come_and_go_match_plain_pytorch_and_resume_exactly(count, seed):
    on_ranks(count, train_choosy, seed)


class Reentrant(Regression):
    def predict(self, batch):
        return self.net[4](checkpoint(self.net[:4], batch["x"].requires_grad_(), use_reentrant=True))


def train_reentrant():
    fit(Reentrant())


def test_reentrant_checkpointing_fails_with_the_remedy():
    job = Job(train_reentrant, count=2)
    assert all(job.exit_codes()) and "needs use_reentrant=False" in job.output


class NanWithoutAGradient(Regression):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + torch.where((batch["index"] == 5).any(), torch.nan, 0.0)


def skip_on_all():
    setups = [
        {},
        {"find_unused_parameters": True},
        {"static_graph": True},
        {"comm_hook": DDPCommunicationHookType.FP16},
    ]
    weights = []
    for number, settings in enumerate(setups):
        task = NanWithoutAGradient()
        fit(task, None, None, with_ddp(**settings), run_dir=f"run-{number}", steps=4, batch_size=8, log_every=1)
        weights.append(task.net[0].weight.tolist())
    return weights, [logged("train/skipped_steps", f"run-{number}")[4] for number in range(len(setups))]


def test_a_nan_on_one_process_skips_the_step_on_all_however_ddp_is_set_up():
    skipped = sum(5 in stream(0, 23, start, start + 8)[0] for start in range(0, 32, 8))
    first, second = on_ranks(2, skip_on_all)
    assert first == second and skipped and first[1] == [skipped] * 4


class AddsAnEmbedding(at.Task):
    """The embedding's sparse gradient begins as a view of the one that goes on into the layer."""

    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(4, 4), nn.Embedding(3, 4, sparse=True)

    def predict(self, batch):
        return self.layer(batch["x"]) + self.table(batch["index"] % 3)

    def loss(self, outputs, batch):
        return outputs.square().mean()


def add_an_embedding(run_dir, **settings):
    accelerator = with_ddp(**settings) if settings else None
    fit(task := seeded(AddsAnEmbedding), None, None, accelerator, run_dir=run_dir, optimizer="SGD", micro_batch_size=4)
    return dict(task.state_dict())


def add_an_embedding_both_ways():
    return [add_an_embedding("usual"), add_an_embedding("searched", find_unused_parameters=True)]


def test_dividing_a_sparse_gradient_leaves_the_dense_ones_alone():
    torch.testing.assert_close(on_ranks(2, add_an_embedding_both_ways), [[add_an_embedding("alone")] * 2] * 2)


def over_nccl():
    """Without the sparse table, which NCCL cannot reduce."""
    tasks = [choosy(), choosy()]
    for task, (run_dir, stops) in zip(tasks, {"unbroken": [None], "run": [3, None]}.items(), strict=True):
        task.table.sparse = False
        for stop_after in stops:
            fit(task, routed_samples(0), run_dir=run_dir, stop_after=stop_after, tf32=False, **ONE_BY_ONE)
    fit(NanWithoutAGradient(), run_dir="nan", steps=3, precision="bf16")
    return dist.get_backend(), tasks[0].layers[0].weight.cpu(), logged("train/skipped_steps", "nan")[3]


@pytest.mark.gpu
def test_on_two_cards():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    wanted = plain_choosy(routed_samples(0)).layers[0].weight
    for backend, weight, skipped in on_ranks(2, over_nccl):
        assert backend == "nccl" and skipped == sum(5 in stream(0, 23, start, start + 8)[0] for start in (0, 8, 16))
        torch.testing.assert_close(weight, wanted, rtol=1e-4, atol=1e-4)
    assert_same_run("run", "unbroken")
