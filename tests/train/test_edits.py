"""Parameters that are frozen, unfrozen, replaced or resized in mid-run, against plain PyTorch loops."""

import gc
import os
import signal
import weakref
from pathlib import Path

import pytest
import schedulefree
import torch
from plain import PAIRS, X, Y, assert_close_state, assert_same_state, logged, mlp, seeded, supervised, take_steps
from ranks import Job, on_ranks
from safetensors.torch import load_file
from torch import nn
from toys import assert_identical, assert_same_run, fit, saved, saved_steps, trainer

import accel_train as at
from accel_train.cli import main

WHOLE = {"batch_size": 16, "micro_batch_size": 3, "log_every": 1}
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, weight_decay=0)


def trunk_frozen():
    net = mlp()
    net[0].requires_grad_(False)
    return net


def new_values(*shape):
    return torch.linspace(-0.5, 0.5, torch.Size(shape).numel()).view(shape)


def widen(net, _):
    """Through `.data`, which leaves the optimizer with state of the old shape."""
    for parameter, shape in ((net[2].weight, (5, 8)), (net[2].bias, (5,)), (net[4].weight, (2, 5))):
        parameter.data, parameter.grad = new_values(*shape), None


def prune_with_state(net, optimizer):
    """As splatting libraries do."""
    for module, name, index in (
        (net[2], "weight", slice(5)),
        (net[2], "bias", slice(5)),
        (net[4], "weight", (..., slice(5))),
    ):
        old = getattr(module, name)
        setattr(module, name, new := nn.Parameter(old.detach()[index].clone()))
        optimizer.state[new] = {k: v[index] if v.ndim else v for k, v in optimizer.state.pop(old).items()}
        for group in optimizer.param_groups:
            group["params"] = [new if each is old else each for each in group["params"]]


def add_with_own_rate(net, optimizer):
    net[4].gain = nn.Parameter(torch.ones(2))
    optimizer.add_param_group({"params": [net[4].gain], "lr": 0.005, "betas": (0.5, 0.9)})


def tie(net, _):
    net[2].bias = net[0].bias.requires_grad_(True)


# Each is made after the steps that it is listed under.
EDITS = {
    "unfrozen": {2: lambda net, _: net[0].requires_grad_(True)},
    "frozen for a while": {
        2: lambda net, _: net[2].requires_grad_(False),
        4: lambda net, _: net[2].requires_grad_(True),
    },
    "new head": {2: lambda net, _: net.__setitem__(4, seeded(lambda: Gained(8, 2)))},
    "removed": {2: lambda net, _: setattr(net[4], "bias", None)},
    "resized": {2: widen},
    "pruned with its state": {2: prune_with_state},
    "own group": {2: add_with_own_rate},
    "tied": {2: tie},
}


class Gained(nn.Linear):
    def forward(self, x):
        return super().forward(x) * getattr(self, "gain", 1)


def editable():
    net = trunk_frozen()
    net[4] = Gained(8, 2)
    return net


def train_plainly(edits):
    net = seeded(editable)
    optimizer = adamw(net.parameters())
    for step in range(1, 7):
        take_steps(net, optimizer, 1)
        edits.get(step, lambda *_: None)(net, optimizer)
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if new := [parameter for parameter in net.parameters() if parameter not in held]:
            optimizer.add_param_group({"params": new})
        for parameter, state in list(optimizer.state.items()):
            if state["exp_avg"].shape != parameter.shape:
                del optimizer.state[parameter]
    return net


def train(edits, **settings):
    running = trainer(supervised(editable), PAIRS, **WHOLE, ema=0.5, **settings)
    optimizer = None
    for step in running.steps():
        optimizer = optimizer or running.optimizers["main"]
        edits.get(step, lambda *_: None)(running.task.model, optimizer)
    return running.task


def edit_and_resume(name):
    task = train(EDITS[name], run_dir=f"{name}/unbroken")
    assert_close_state(task.model, train_plainly(EDITS[name]), **CLOSE)
    for stop in (1, 2, 3, None):
        train(EDITS[name], run_dir=f"{name}/run", stop_after=stop)
    assert_same_run(f"{name}/run", f"{name}/unbroken")
    assert_same_state(at.load(f"{name}/run", supervised(editable)), task)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_steps_equals_a_plain_loop_and_resumes(name):
    edit_and_resume(name)


def test_a_task_that_holds_the_runs_optimizers_resumes():
    for run_dir, stop in (("unbroken", None), ("run", 2), ("run", None)):
        running = trainer(supervised(editable), PAIRS, run_dir=run_dir, stop_after=stop)
        for _ in running.steps():
            running.task.optimizers = running.optimizers
    assert_same_run("run", "unbroken")


def test_an_edit_before_a_break_or_after_the_last_step_is_saved():
    running = trainer(supervised(editable), PAIRS, PAIRS, eval_every=1, save_every=1)
    for step in running.steps():
        if step == 2:
            widen(running.task.model, None)
            break
    assert_identical(saved("run")["model.2.bias"], new_values(5))
    running = trainer(supervised(editable), PAIRS, PAIRS)
    for step in running.steps():
        if step == 6:
            running.task.model[4].bias = None
    assert "model.4.bias" not in saved("run") and saved_steps()[-1] == 6


def test_a_module_that_training_adds_has_to_be_built_for_a_resume():
    def grow(net, _=None):
        return net.append(seeded(lambda: nn.Linear(2, 2)))

    train({2: grow}, run_dir="unbroken")
    train({2: grow}, stop_after=3)
    with pytest.raises(at.InputError, match=r"model\.5 \(Linear\).*same change"):
        train({})
    grow((task := supervised(editable)).model)
    fit(task, PAIRS, **WHOLE, ema=0.5)
    assert_same_run("run", "unbroken")


def test_the_same_task_goes_on_in_a_new_trainer_and_takes_an_earlier_checkpoint():
    edits = EDITS["unfrozen"] | {3: widen}
    train(edits, run_dir="unbroken")
    task = train(edits, stop_after=4, save_every=1, keep=None)
    fit(task, PAIRS, **WHOLE, ema=0.5)
    assert_same_run("run", "unbroken")
    early = "run/checkpoints/step-00000001"
    assert_same_state(at.load(early, task), at.load(early, supervised(editable)))


def test_a_schedule_free_optimizer_keeps_its_state_when_more_is_unfrozen():
    net = seeded(editable)
    optimizer = schedulefree.AdamWScheduleFree(net.parameters(), lr=0.05)
    optimizer.train()
    take_steps(net, optimizer, 2)[0].requires_grad_(True)
    take_steps(net, optimizer, 4)
    optimizer.eval()
    assert_close_state(train(EDITS["unfrozen"], optimizer=schedulefree.AdamWScheduleFree).model, net, **CLOSE)


# Stages


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


STAGES = {"model": 4, "model.[23]": 2, "!model.4": 0}


def test_stages_unfreeze_with_their_batch_norm_and_resume():
    net = seeded(normed).requires_grad_(False).eval()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    average = torch.optim.swa_utils.AveragedModel(net, use_buffers=True)
    for part in (net[4:], net[2:], net):
        part.requires_grad_(True).train()
        for _ in range(2):
            average.update_parameters(take_steps(net, optimizer, 1))
    settings = {"unfreeze": STAGES, "batch_size": 16, "ema": 0.999}
    settings["optimizer"] = {"class_path": "SGD", "init_args": {"momentum": 0.9}}
    fit(task := supervised(normed), PAIRS, PAIRS, run_dir="unbroken", eval_every=1, **settings)
    assert_close_state(task.model, net, **CLOSE)
    for name, tensor in saved("unbroken", "ema.safetensors").items():
        torch.testing.assert_close(tensor, average.module.state_dict()[name.removeprefix("model.")], **CLOSE)
    for stop in (1, 2, 3, 4, 5, None):
        fit(supervised(normed), PAIRS, PAIRS, stop_after=stop, eval_every=1, **settings)
    assert_same_run("run", "unbroken")


def test_a_norm_that_the_config_froze_moves_again_once_its_weights_train():
    running = trainer(supervised(normed), PAIRS, freeze=["model", "!model.4"])
    for step in running.steps():
        if step == 2:
            running.task.model[3].requires_grad_(True)
    assert [running.task.model[n].num_batches_tracked for n in (1, 3)] == [0, 4]


def test_patterns_take_names_out_again():
    assert at.freeze(mlp(), ["*", "!4", "4.bias", "!0.b*"]) == ["0.weight", "2.weight", "2.bias", "4.bias"]
    assert at.freeze(mlp(), ["![02]"]) == ["4.weight", "4.bias"]
    with pytest.raises(at.InputError, match="'5' matches nothing"):
        at.freeze(mlp(), ["*", "!5"])
    running = trainer(supervised(), PAIRS, optimizers={"body": {"parameters": ["model", "!model.4"]}})
    running.fit()
    assert {name: sum(len(g["params"]) for g in o.param_groups) for name, o in running.optimizers.items()} == {
        "main": 2,
        "body": 4,
    }


def test_an_optimizer_warms_up_from_its_start_step_and_logs_no_rate_before():
    late = {"parameters": ["model.0"], "start_step": 3, "lr": at.Linear(0.1, 0.1, warmup_steps=2, offset=-3)}
    fit(supervised(), PAIRS, optimizers={"late": late}, log_every=1)
    assert logged("train/late/lr") == {4: 0.0, 5: 0.05, 6: 0.1}


# A forward pass that switches requires_grad


class Adapters(at.Supervised):
    """Chooses its adapter by the step, or by the micro-batch, as peft's `set_adapter` does."""

    def __init__(self, by_batch):
        super().__init__(seeded(lambda: nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)])), nn.functional.mse_loss)
        self.model[1].requires_grad_(False)
        self.by_batch = by_batch

    def predict(self, batch):
        chosen = int(batch[0][0, 0] > 0.8) if self.by_batch else self.global_step // 2 % 2
        for number, adapter in enumerate(self.model):
            adapter.requires_grad_(number == chosen)
        return self.model[chosen](batch[0])


def switch_in_the_forward_pass(by_batch):
    plain = Adapters(by_batch)
    optimizer = adamw(plain.parameters())
    for plain.global_step in range(6):
        optimizer.zero_grad()
        for x, y in PAIRS:
            (plain.loss(plain.predict((x[None], y[None])), (x[None], y[None])) / 16).backward()
        optimizer.step()
    settings = WHOLE | {"micro_batch_size": 1}
    fit(task := Adapters(by_batch), PAIRS, run_dir=f"{by_batch}/unbroken", **settings)
    assert_close_state(task, plain, **CLOSE)
    for stop in (2, 3, None):
        fit(Adapters(by_batch), PAIRS, run_dir=f"{by_batch}/run", stop_after=stop, **settings)
    assert_same_run(f"{by_batch}/run", f"{by_batch}/unbroken")


@pytest.mark.parametrize("by_batch", [False, True])
def test_a_forward_pass_may_switch_requires_grad(by_batch):
    switch_in_the_forward_pass(by_batch)


# Rows


class Bumps(at.Task):
    """A sum of bumps, which drops the one with the least gradient and clones the two with the most."""

    def __init__(self, rows: int = 4):
        super().__init__()
        self.centres, self.heights = nn.Parameter(new_values(rows, 4)), nn.Parameter(new_values(rows, 2))
        self.register_buffer("pull", torch.zeros(rows))

    def predict(self, batch):
        return (-(batch[0][:, None] - self.centres).square().sum(2)).exp() @ self.heights

    def loss(self, outputs, batch):
        return nn.functional.mse_loss(outputs, batch[1])

    def choose(self):
        order = self.pull.argsort()
        rows = {"centres": self.centres[order[-2:]] + 0.1, "heights": self.heights[order[-2:]] / 2}
        return self.pull > self.pull.min(), rows

    def after_update(self):
        self.pull += self.centres.grad.norm(dim=1)
        if self.global_step % 2:
            self.edit_rows(["centres", "heights", "pull"], *self.choose())


def bumps_plainly():
    task = Bumps()
    optimizer, average = adamw(task.parameters()), {}
    for step in range(6):
        optimizer.zero_grad()
        task.loss(task.predict((X, Y)), (X, Y)).backward()
        optimizer.step()
        with torch.no_grad():
            task.pull += task.centres.grad.norm(dim=1)
            if step % 2:
                keep, rows = task.choose()
                task.pull, states = torch.cat([task.pull[keep], torch.zeros(2)]), {}
                for name, old in list(task.named_parameters()):
                    setattr(task, name, new := nn.Parameter(torch.cat([old[keep], rows[name]])))
                    grown = lambda v: torch.cat([v[keep], 0 * rows[name]]) if v.ndim else v  # noqa: B023, E731
                    states[new] = {key: grown(value) for key, value in optimizer.state[old].items()}
                    average[name] = torch.cat([average[name][keep], rows[name]])
                (optimizer := adamw(task.parameters())).state.update(states)
            average = {name: (average.get(name, p) + p) / 2 for name, p in task.named_parameters()}
    return task, average


def edit_rows_and_resume():
    plain, average = bumps_plainly()
    fit(task := Bumps(), PAIRS, run_dir="unbroken", ema=0.5, **WHOLE)
    assert len(task.centres) == 7
    assert_close_state(task, plain, **CLOSE)
    torch.testing.assert_close(saved("unbroken", "ema.safetensors"), average, **CLOSE)
    for stop in (1, 2, 3, None):
        fit(Bumps(), PAIRS, stop_after=stop, ema=0.5, **WHOLE)
    assert_same_run("run", "unbroken")
    return task


def test_rows_move_with_their_moments_and_average_and_the_run_loads_exports_replays_and_branches():
    task = edit_rows_and_resume()
    assert_same_state(at.load("run"), task)
    assert_identical(at.load("run", Bumps(), ema=True).centres.detach(), saved("run", "ema.safetensors")["centres"])
    assert main(["export", "run", "bumps.safetensors"]) == 0
    assert_identical(load_file("bumps.safetensors"), dict(task.state_dict()))
    running = trainer(Bumps(), PAIRS, run_dir="unbroken", ema=0.5, **WHOLE)
    assert running.check() and running.replay(4).matches_log
    assert_same_state(at.load(running.branch("branch", 3).fit().run_dir), task)


def test_replay_repeats_a_switch_of_the_users_loop_and_refuses_to_cross_a_resize():
    train(EDITS["unfrozen"] | {4: widen}, keep_every=5)
    running = trainer(supervised(editable), PAIRS, **WHOLE, ema=0.5)
    assert running.replay(4).matches_log and running.replay(6).matches_log
    with pytest.raises(at.InputError, match="own loop changed the parameters after step 4"):
        running.replay(5)


def killed_at(step, where):
    class Killed(Bumps):
        def after_update(self):
            if self.global_step == step and where == "before":
                os.kill(os.getpid(), signal.SIGKILL)
            super().after_update()
            if self.global_step == step:
                os.kill(os.getpid(), signal.SIGKILL)

    fit(Killed(), PAIRS, PAIRS, save_every=1, eval_every=1, ema=0.5, **WHOLE)


@pytest.mark.slow
def test_a_run_that_is_killed_around_an_edit_ends_the_same():
    for step, where in ((1, "before"), (1, "after"), (2, "before"), (3, "after")):
        assert Job(killed_at, step, where).exit_codes() == [-signal.SIGKILL]
    for run_dir in ("run", "unbroken"):
        Job(killed_at, 99, run_dir).results()
        Path("run").rename(f"{run_dir}-done")
    assert_same_run("run-done", "unbroken-done")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": torch.ones(3, dtype=torch.bool)}, "mask of the 4 rows"),
        ({"keep": [4]}, "vector of their indices"),
        ({"append": {"centres": torch.ones(1, 4)}}, "no rows for heights"),
        ({"append": {"centres": torch.ones(1, 4), "heights": torch.ones(2, 2)}}, "same number of rows"),
        ({"append": {"centres": torch.ones(1, 4), "heights": torch.ones(1, 3)}}, r"heights has rows of \[2\]"),
        ({"append": {"centers": torch.ones(1, 4)}}, "centres"),
    ],
)
def test_a_bad_edit_changes_nothing(arguments, message):
    with pytest.raises(at.InputError, match=message):
        (task := Bumps()).edit_rows("*", **arguments)
    assert_same_state(task, Bumps())


def test_state_that_cannot_follow_its_rows_is_refused():
    with pytest.raises(at.InputError, match="Rprop's 'prev'"):
        fit(Bumps(), PAIRS, optimizer="Rprop")


def test_old_parameters_do_not_pile_up():
    running, old = trainer(Bumps(), PAIRS, steps=40, ema=0.5), []
    for _ in running.steps():
        old.append(weakref.ref(running.task.centres))
    gc.collect()
    assert len({id(ref()) for ref in old if ref() is not None}) <= 3  # of 21: the first, for replay, and the last two


def test_a_plain_loop_loads_other_shapes_on_request():
    task = Bumps(6)
    optimizer = adamw(task.parameters())
    task.loss(task.predict((X, Y)), (X, Y)).backward()
    optimizer.step()
    at.save_checkpoint("run", task, optimizer, step=1)
    other = adamw((small := Bumps()).parameters())
    with pytest.raises(at.InputError, match="shapes differ"):
        at.load_checkpoint("run", small, other)
    at.load_checkpoint("run", small, other, resize=True)
    assert_same_state(small, task)
    assert_identical(other.state[small.centres], optimizer.state[task.centres])


def edit_on_ranks():
    for name in EDITS:
        edit_and_resume(name)
    for by_batch in (False, True):
        switch_in_the_forward_pass(by_batch)
    edit_rows_and_resume()
    rank = torch.distributed.get_rank()
    disagreements = [
        lambda task: rank == 1 and task.edit_rows("*", keep=[0, 1]),
        lambda task: task.edit_rows("*", keep=[0, 1 + rank]),
        lambda task: task.centres.requires_grad_(rank > 0),
    ]
    for number, disagree in enumerate(disagreements):
        running = trainer(Bumps(), PAIRS, run_dir=f"apart-{number}", **WHOLE)
        with pytest.raises(at.InputError, match=r"processes have changed centres.* in different ways"):
            for _ in running.steps():
                disagree(running.task)


@pytest.mark.slow
def test_every_kind_on_three_ranks_which_must_agree():
    on_ranks(3, edit_on_ranks)


# global_step


def test_global_step_counts_finished_steps_and_gives_way_to_the_tasks_own():
    seen = []

    class Noting(at.Supervised):
        def predict(self, batch):
            seen.append(self.global_step)
            return super().predict(batch)

        def after_update(self):
            seen.append(self.global_step)

    assert supervised().global_step == 0
    for stop in (1, 2):
        running = trainer(supervised(kind=Noting), PAIRS, stop_after=stop)
        assert [running.task.global_step for _ in running.steps()] == [stop]
    assert seen == [0, 0, 1, 1] and at.load("run", supervised(kind=Noting)).global_step == 2
    own = [supervised(), supervised()]
    own[0].global_step = 7
    own[1].register_buffer("global_step", torch.tensor(7))
    for task in own:
        fit(task, PAIRS, run_dir=None)
        assert task.global_step == 7


@pytest.mark.slow
def test_a_compiled_task_sees_each_global_step():
    class Ramped(at.Supervised):
        def predict(self, batch):
            return super().predict(batch) * (1 + self.global_step)

    fit(plain := supervised(kind=Ramped), PAIRS, run_dir="plain", steps=12)
    fit(compiled := supervised(kind=Ramped), PAIRS, compile="eager", steps=12)
    assert_close_state(compiled, plain)
