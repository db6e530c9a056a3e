"""Promise 3: the gradient is that of the one big batch, however it is split."""

import copy
import gc
from functools import partial

import pytest
import torch
from ranks import on_ranks
from torch.utils.data import default_collate
from toys import Masked, Points, Regression, TwoMasks, assert_identical, fit, rows, saved, trainer

import accel_train as at
from accel_train.data.order import stream

SGD = partial(torch.optim.SGD, momentum=0.9)  # Adam would hide a gradient of the wrong size


class Branching(Masked):
    """Leaves the network out when the mask is empty."""

    def loss(self, outputs, batch):
        return super().loss(outputs, batch)["loss"] if batch["mask"].any() else at.Mean(0.0, 0)


TASKS = [Regression, Masked, TwoMasks, Branching]


def plain_loss(task, batch):
    outputs, mask = task.net(batch["x"]), batch["mask"]
    error = (outputs - batch["y"]).square()
    if isinstance(task, TwoMasks):
        return error[mask].mean() + 0.5 * error[~mask].mean() + 0.1 * outputs.abs().mean()
    return error[mask].mean() if isinstance(task, Masked) else error.mean()


def plain_pytorch(task, make_optimizer, batch_size=11, steps=6, clip=0.8, before_step=None):
    data, optimizer, losses, norms = Points(), make_optimizer(task.parameters()), [], []
    for step in range(steps):
        if before_step:
            before_step(optimizer, step)
        batch = default_collate([data[i] for i in stream(0, len(data), step * batch_size, (step + 1) * batch_size)[0]])
        optimizer.zero_grad()
        (loss := plain_loss(task, batch)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(task.parameters(), clip).item())
        optimizer.step()
        losses.append(loss.item())
    return task.state_dict(), losses, norms


def train(kind, micro):
    name = f"{kind.__name__}-{micro}"
    fit(kind(), run_dir=name, batch_size=11, micro_batch_size=micro, optimizer=SGD, clip_norm=0.8, log_every=1)


def check(kind, micro):
    weights, losses, norms = plain_pytorch(kind(), partial(SGD, lr=0.05))
    name = f"{kind.__name__}-{micro}"
    assert max(norms) > 0.8
    torch.testing.assert_close(saved(name), dict(weights), rtol=1e-5, atol=1e-6)
    assert [row["train/loss"] for row in rows(name)] == pytest.approx(losses, rel=1e-5)
    assert [row["train/grad_norm"] for row in rows(name)] == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("micro", [1, 4, 11])
@pytest.mark.parametrize("kind", TASKS)
def test_accumulation_equals_the_big_batch(kind, micro):
    train(kind, micro)
    check(kind, micro)


def train_all():
    for kind in TASKS:
        for micro in (1, 3, 6):  # on three ranks: 4, 4 and 3 turns; 2, 1 and 1; and one rank with none
            train(kind, micro)


def test_three_processes_equal_the_big_batch():
    on_ranks(3, train_all)
    for kind in TASKS:
        for micro in (1, 3, 6):
            check(kind, micro)


def ddp_wrapper_of(task):
    wrappers = (item for item in gc.get_objects() if type(item) is torch.nn.parallel.DistributedDataParallel)
    return next(wrapper for wrapper in wrappers if task in wrapper.modules())


def count_reductions():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    calls, running = [], trainer(Masked(), batch_size=16, micro_batch_size=2)
    for step in running.steps():
        if step == 1:
            model = ddp_wrapper_of(running.task)
            model.register_comm_hook(None, lambda state, bucket: calls.append(1) or allreduce_hook(state, bucket))
    return len(calls)


def test_gradients_are_reduced_once_a_step():
    assert on_ranks(2, count_reductions) == [5, 5]


def test_adamw_with_schedules_is_bitwise_plain_pytorch():
    lr, decay, beta = at.Cosine(0.1, warmup_steps=2), at.Linear(0.1, 0.4), at.Linear(0.9, 0.8)

    def adamw(parameters):
        parameters = list(parameters)
        return torch.optim.AdamW([{"params": parameters[::2]}, {"params": parameters[1::2]}], fused=True)

    def schedule(optimizer, step):
        for group, factor in zip(optimizer.param_groups, (1, 0), strict=True):
            group.update(lr=lr(step, 6) * 0.5, weight_decay=decay(step, 6) * factor, betas=(beta(step, 6), 0.999))

    weights, _, _ = plain_pytorch(Regression(), adamw, clip=1e9, before_step=schedule)
    fit(Regression(), batch_size=11, lr=lr, lr_reference_batch_size=22, weight_decay=decay, schedules={"beta1": beta})
    assert_identical(saved("run"), dict(weights))


def test_a_batch_with_nothing_valid_is_a_step_with_a_gradient_of_zero():
    """So momentum and weight decay still move the weights, as they do in plain PyTorch."""
    data, task, plain = Points(16), Masked(), Masked()
    valid, empty = stream(0, 16, 0, 8)[0], stream(0, 16, 8, 16)[0]
    data.mask[empty] = False
    running = trainer(task, data, steps=2, micro_batch_size=3, optimizer=SGD, log_every=1)
    first, second = (copy.deepcopy(task.state_dict()) for _ in running.steps())

    optimizer = SGD(plain.parameters(), lr=0.05)
    plain_loss(plain, default_collate([data[index] for index in valid])).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    torch.testing.assert_close(second, plain.state_dict())
    assert not torch.equal(first["net.0.weight"], second["net.0.weight"])
    assert [rows()[1][f"train/{key}"] for key in ("loss", "grad_norm", "skipped_steps")] == [0, 0, 0]


def test_the_logged_loss_is_weighted_by_its_counts():
    task, data = Masked(), Points()
    fit(task, data, lr=0, batch_size=1, steps=23, log_every=23)
    assert rows()[0]["train/loss"] == pytest.approx(plain_loss(task, vars(data)).item())


class Sum(Regression):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def loss(self, outputs, batch):
        error, mask = (outputs - batch["y"]).square(), batch["mask"]
        inside = at.Mean((error * mask).sum(), mask.sum())
        return {
            "other count": lambda: inside + at.Mean(error.sum(), error.numel()),
            "scalar": lambda: inside + error.mean(),
            "equal count": lambda: sum([0.25 * inside, at.Mean((error * mask).sum(), mask.sum()) * 0.75]),
        }[self.form]()


@pytest.mark.parametrize("form", ["other count", "scalar"])
def test_a_sum_of_different_means_needs_no_counts(form):
    fit(Sum(form), micro_batch_size=3, optimizer=SGD)
    fit(Sum(form), run_dir="whole", optimizer=SGD)
    torch.testing.assert_close(saved("run"), saved("whole"))


def test_means_with_equal_counts_add_up_without_them():
    fit(Sum("equal count"), micro_batch_size=3, optimizer=SGD)
    fit(Masked(), run_dir="masked", optimizer=SGD)
    torch.testing.assert_close(saved("run"), saved("masked"))


def test_wrong_counts_are_refused():
    task = TwoMasks()
    task.counts = lambda batch: [batch["mask"].sum(), batch["mask"].numel()]
    with pytest.raises(ValueError, match=r"counts\(batch\) gave 12"):
        fit(task, micro_batch_size=4)


def test_a_parameter_that_is_a_slice_trains_like_any_other():
    sliced = Regression()
    sliced.net[0].weight.data = sliced.net[0].weight.data.repeat(1, 2)[:, :4]
    fit(sliced)
    fit(Regression(), run_dir="dense")
    assert_identical(saved("run"), saved("dense"))


def test_an_optimizer_functions_own_rate_is_not_overruled_silently():
    with pytest.raises(ValueError, match=r"optimizer\.lr would be overruled"):
        fit(Regression(), optimizer=lambda groups: SGD(groups, lr=0.3))
    fit(Regression(), optimizer=lambda groups: SGD(groups))
    fit(Regression(), run_dir="partial", optimizer=SGD)
    assert_identical(saved("run"), saved("partial"))
