"""Several optimizers and phases, against plain PyTorch loops on the whole batch."""

import json
import re
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from plain import PAIRS, X, Y, assert_close_state, assert_same_state, logged, mlp, seeded, supervised, take_steps
from ranks import Job, on_ranks
from torch import nn
from torch.nn import functional as F
from toys import Regression, assert_same_run, fit, rows, saved, saved_steps, trainer

import accel_train as at
from accel_train.cli import main


class Gan(at.Task):
    """With a gradient penalty, and with `adaptive` VQGAN's weight, which depends on the micro-batch."""

    def __init__(self, adaptive: bool = False, noisy: bool = False):
        super().__init__()
        self.adaptive, self.noise = adaptive, 0.1 * noisy
        middle = nn.BatchNorm1d(8) if noisy else nn.Identity()
        self.generator = seeded(lambda: nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Linear(8, 2)))
        self.critic = seeded(lambda: nn.Sequential(nn.Linear(2, 8), nn.Softplus(), nn.Linear(8, 1)))

    def predict(self, batch):
        return self.generator(batch[0] + self.noise * torch.randn_like(batch[0]))

    def loss(self, fake, batch):
        return getattr(self, f"{self.phase}_loss")(fake, batch[1])

    def main_loss(self, fake, real):
        error, fooled, weight = F.mse_loss(fake, real), F.softplus(-self.critic(fake)).mean(), 0.5
        if self.adaptive:
            last = self.generator[-1].weight
            a, b = (torch.autograd.grad(term, last, retain_graph=True)[0].norm() for term in (error, fooled))
            weight = a / (b + 1e-4)
        return {"loss": error + weight * fooled, "error": error}

    def critic_loss(self, fake, real):
        score = self.critic(real.requires_grad_())
        [slope] = torch.autograd.grad(score.sum(), real, create_graph=True)
        penalty = slope.square().sum(1).mean()
        return {"loss": (F.softplus(-score) + F.softplus(self.critic(fake))).mean() + penalty, "penalty": penalty}


CRITIC = {"parameters": ["critic"], "phase": "critic", "optimizer": "SGD", "lr": 0.3, "clip_norm": 0.2}
GAN = {"batch_size": 16, "steps": 7, "weight_decay": 0.0, "log_every": 1, "optimizers": {"critic": CRITIC}}
LATE = GAN | {"optimizers": {"critic": CRITIC | {"start_step": 1, "every": 2}}}


def plain_gan(task, critic_steps, x=X, y=Y):
    generator = torch.optim.AdamW(task.generator.parameters(), 0.05, weight_decay=0)
    critic, losses = torch.optim.SGD(task.critic.parameters(), 0.3), {}
    for step in range(7):
        task.zero_grad()
        task.main_loss(task.generator(x), y)["loss"].backward()
        generator.step()
        if step in critic_steps:
            task.zero_grad()
            loss = task.critic_loss(task.generator(x).detach(), y.clone())["loss"]
            loss.backward()
            nn.utils.clip_grad_norm_(task.critic.parameters(), 0.2)
            critic.step()
            losses[step + 1] = loss.item()
    return losses


MUON = {
    "batch_size": 16,
    "lr": 0.01,
    "clip_norm": 0.5,
    "weight_decay": 0.1,
    "optimizers": {"matrices": {"parameters": ["model.[02].weight"], "optimizer": "Muon", "lr": 0.02}},
}


def plain_muon():
    net = seeded()
    muon = torch.optim.Muon([net[0].weight, net[2].weight], 0.02, weight_decay=0.1)
    biases = {"params": [net[index].bias for index in (0, 2, 4)], "weight_decay": 0}
    adamw = torch.optim.AdamW([{"params": [net[4].weight]}, biases], 0.01, weight_decay=0.1)
    for _ in range(6):
        net.zero_grad()
        F.mse_loss(net(X), Y).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        muon.step()
        adamw.step()
    return net


def match_plain_loops_and_resume():
    for name, settings, critic_steps in (("every", GAN, range(7)), ("late", LATE, (1, 3, 5))):
        fit(task := Gan(), PAIRS, run_dir=name, micro_batch_size=3, **settings)
        losses = plain_gan(plain := Gan(), critic_steps)
        assert_close_state(task, plain)
        assert logged("train/critic/loss", name) == pytest.approx(losses, rel=1e-5)
        assert all(parameter.requires_grad for parameter in task.parameters()) and task.phase == "main"

    # With equal samples, the adaptive weight of each micro-batch is the whole batch's.
    x, y = X[:1].expand(16, -1), Y[:1].expand(16, -1)
    fit(task := Gan(adaptive=True), list(zip(x, y, strict=True)), run_dir="adaptive", micro_batch_size=3, **GAN)
    plain_gan(plain := Gan(adaptive=True), range(7), x, y)
    assert_close_state(task, plain, rtol=1e-4, atol=1e-4)

    fit(task := supervised(), PAIRS, run_dir="muon", micro_batch_size=3, **MUON)
    assert_close_state(task.model, plain_muon(), rtol=0, atol=2e-3)  # Muon orthogonalizes in bf16
    assert (task.model[0].weight - seeded()[0].weight).abs().max() > 0.03

    for name, new_task, settings in (("gan", lambda: Gan(True, True), LATE), ("both", supervised, MUON)):
        settings = settings | {"batch_size": 10, "micro_batch_size": 2, "log_every": 2, "ema": 0.9, "precision": "bf16"}
        for run_dir, stop in ((f"{name}-unbroken", None), (name, 1), (name, 3), (name, None)):
            fit(new_task(), PAIRS, run_dir=run_dir, stop_after=stop, **settings)
        assert_same_run(name, f"{name}-unbroken")


@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_gan_and_muon_match_plain_loops_and_resume_exactly(count):
    on_ranks(count, match_plain_loops_and_resume)


def count_what_is_reduced():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    running, sizes = trainer(Gan(), PAIRS, **GAN), []

    def note(group, bucket):
        sizes.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    for step in running.steps():
        for phase in running._state.engine.phases if step == 6 else ():
            phase.accumulation.objective.module.register_comm_hook(None, note)
    return sizes


def test_a_phase_reduces_only_its_own_gradients():
    sizes = [sum(p.numel() for p in network.parameters()) for network in Gan().children()]
    assert on_ranks(2, count_what_is_reduced) == [sizes] * 2


def test_the_table_and_the_log_show_each_optimizer(capsys):
    entry = CRITIC | {"lr": at.Linear(0.7), "schedules": {"momentum": 0.5}, "weight_decay": 0.25}
    run = fit(Gan(), PAIRS, **GAN | {"optimizers": {"judge": entry}})
    said = capsys.readouterr().err
    assert re.search(r"\nmain +AdamW +main +1 +0 +2 +48 +generator.0.weight", said)
    assert re.search(r"\njudge +SGD +critic +1 +0.25 +2 +24 +critic.0.weight", said)
    wanted = {"lr": 0.05, "judge/lr": 0.1, "judge/momentum": 0.5, "judge/weight_decay": 0.25, "critic/skipped_steps": 0}
    assert {key: run.metrics[f"train/{key}"] for key in wanted} == pytest.approx(wanted)
    assert {"train/error", "train/critic/penalty", "train/critic/grad_norm", "train/grad_norm"} <= run.metrics.keys()


def test_an_optimizer_that_is_not_due_has_no_part_in_its_phases_clipping():
    entry = {"parameters": ["model.0"], "start_step": 3}
    fit(task := supervised(), PAIRS, batch_size=16, optimizer="SGD", clip_norm=0.1, optimizers={"trunk": entry})
    net = seeded()
    net[0].requires_grad_(False)
    take_steps(net, torch.optim.SGD(net.parameters(), 0.05), 3, clip_norm=0.1).requires_grad_(True)
    assert_close_state(task.model, take_steps(net, torch.optim.SGD(net.parameters(), 0.05), 3, clip_norm=0.1))
    assert not hasattr(task, "phase")


def test_steps_in_which_nothing_is_due_pass_over_their_batches():
    seen = []
    task = Regression()
    task.predict = lambda batch: seen.append(batch["index"].tolist()) or task.net(batch["x"])
    fit(task, run_dir="all", micro_batch_size=4)
    every, seen[:] = list(seen), []
    fit(task, micro_batch_size=4, log_every=1, optimizers={"net": {"parameters": "net", "start_step": 2, "every": 2}})
    assert seen == every[:2] + every[4:6] + every[8:10]  # the first batch is the trial
    assert list(logged("train/loss")) == [3, 5]


class Failing(Gan):
    def __init__(self):
        super().__init__(noisy=True)
        self.register_buffer("after_updates", torch.zeros(()))

    def after_update(self):
        self.after_updates += 1

    def critic_loss(self, fake, real):
        return super().critic_loss(fake, real)["loss"] * self.scheduled["poison"]


def poison(*steps):
    return {"poison": lambda step, _: torch.nan if step + 1 in steps else 1.0}


def test_a_phase_is_skipped_on_its_own(capsys):
    running = trainer(task := Failing(), PAIRS, schedules=poison(3), **GAN)
    states = {step: {name: t.clone() for name, t in task.state_dict().items()} for step in running.steps()}
    changed = {name for name in states[2] if not torch.equal(states[2][name], states[3][name])}
    assert changed == {name for name in states[2] if not name.startswith("critic")}
    assert (task.generator[1].num_batches_tracked, task.after_updates) == (13, 7)
    assert (rows()[-1]["train/skipped_steps"], rows()[-1]["train/critic/skipped_steps"]) == (0, 1)
    assert "the phase critic of step 3 was skipped: non-finite loss = nan" in capsys.readouterr().err


def test_too_many_failures_of_one_phase_save_a_step_that_an_unbroken_run_passes_through():
    settings = GAN | {"schedules": poison(2, 3, 4), "log_every": 7}
    fit(Failing(), PAIRS, run_dir="patient", stop_after=3, **settings)
    with pytest.raises(at.RunError, match=r"the phase critic of step 3 .* 2 in a row"):
        fit(Failing(), PAIRS, max_nonfinite_steps=2, **settings)
    assert saved_steps() == [3]
    torch.testing.assert_close(saved("run"), saved("patient"), rtol=0, atol=0)


def test_an_exception_in_a_later_phase_saves_no_half_step():
    task, calls = Gan(), iter(range(1, 100))
    loss = task.critic_loss
    task.critic_loss = lambda fake, real: 1 / 0 if next(calls) == 4 else loss(fake, real)
    with pytest.raises(ZeroDivisionError, match="in the phase 'critic'"):
        fit(task, PAIRS, save_every=2, **GAN)
    assert saved_steps() == [2] and all(parameter.requires_grad for parameter in task.parameters())


def test_a_mistake_in_a_phase_that_starts_late_shows_at_once():
    task = Gan()
    task.critic_loss = lambda fake, real: task.critik(fake)
    with pytest.raises(AttributeError, match="critik"):
        fit(task, PAIRS, **GAN | {"optimizers": {"critic": CRITIC | {"start_step": 5}}})
    assert not Path("run").exists()


def test_the_trial_of_a_late_phase_leaves_no_trace_in_a_parameter_that_predict_writes():
    class Coded(Gan):
        def __init__(self):
            super().__init__()
            self.codebook = nn.Parameter(torch.zeros(2), requires_grad=False)

        def predict(self, batch):
            self.codebook.data.add_(0.1)
            return super().predict(batch) + self.codebook

    for stop in (2, None):
        fit(task := Coded(), PAIRS, stop_after=stop, **LATE)
    assert task.codebook[0].item() == pytest.approx(0.1 * (7 + 3))


@pytest.mark.slow
def test_a_penalty_that_the_first_step_does_not_show_fails_with_the_remedy_under_compile():
    class Lazy(Gan):
        has_penalty = False

        def critic_loss(self, fake, real):
            return super().critic_loss(fake, real) if self.has_penalty else self.critic(fake).mean()

    running = trainer(Lazy(), PAIRS, compile="aot_eager", **GAN)
    with pytest.raises(RuntimeError) as failure:
        for step in running.steps():
            running.task.has_penalty = step >= 2
    assert "turn compile off" in " ".join(failure.value.__notes__)


def test_each_phase_has_its_own_noise_counts_and_batch():
    noise = {}

    class Taking(Regression):
        def counts(self, batch):
            return (batch["mask"] == (self.phase == "main")).sum()

        def loss(self, outputs, batch):
            noise[self.phase], mask = torch.rand(()), batch.pop("mask") == (self.phase == "main")
            assert batch["y"].mul_(100).abs().max() < 1000
            return at.Mean((outputs * mask).sum(), mask.sum()) + outputs.mean()

    fit(Taking(), micro_batch_size=3, optimizers={"head": {"parameters": ["net.4"], "phase": "head"}})
    assert noise["main"] != noise["head"]


def test_a_task_keeps_a_phase_of_its_own_unless_the_run_has_phases():
    task = Regression()
    task.phase = "pretraining"
    fit(task, optimizers={"head": {"parameters": ["net.4"]}})
    assert task.phase == "pretraining"
    task = Gan()
    task.phase = nn.Parameter(torch.zeros(1))
    with pytest.raises(at.InputError, match="has one of its own"):
        fit(task, PAIRS, run_dir="other", **GAN)
    with pytest.raises(AttributeError, match="is set only if an entry"):
        fit(Gan(), PAIRS, run_dir="other")


def test_evaluation_and_a_loaded_task_are_in_the_main_phase():
    run = fit(task := Gan(), PAIRS, PAIRS, **GAN)
    assert run.metrics["val/error"] == pytest.approx(F.mse_loss(task.generator(X), Y).item())
    assert at.load("run", Gan()).phase == "main"
    with pytest.raises(at.InputError, match="evaluation has none"):
        fit(Gan(adaptive=True), PAIRS, PAIRS, run_dir="adaptive", **GAN)


def train_compiled():
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        fit(task := Gan(), PAIRS, run_dir=run_dir, stop_after=stop, micro_batch_size=4, compile="aot_eager", **LATE)
    plain_gan(plain := Gan(), (1, 3, 5))
    assert_close_state(task, plain)


@pytest.mark.slow
def test_a_phase_with_a_gradient_penalty_says_that_it_is_not_compiled():
    job = Job(train_compiled, count=2)
    job.results()
    assert_same_run("run", "unbroken")
    assert re.findall(r"compile: the phase (\w+) runs uncompiled", job.output) == ["critic"] * 2  # a resume knows


def train_with_a_scaler():
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        accelerator = Accelerator()
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        fit(task := Gan(), PAIRS, None, accelerator, run_dir=run_dir, stop_after=stop, micro_batch_size=5, **LATE)
    plain_gan(plain := Gan(), (1, 3, 5))
    assert_close_state(task, plain)


def test_with_fp16s_loss_scale():
    Job(train_with_a_scaler).results()
    assert_same_run("run", "unbroken")


def test_auto_micro_batches():
    assert fit(Gan(), PAIRS, micro_batch_size="auto", **GAN).config["micro_batch_size"] == 16


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        (
            {"a": {"parameters": ["net"]}, "b": {"parameters": ["*.4.bias"]}},
            r"both .*a.param.*b.param.* claim net.4.bias",
        ),
        ({"a": {"parameters": ["net.4", "nett"]}}, r"optimizers.a.parameters: 'nett' matches nothing. Did you mean"),
        ({"a": {"parameters": ["net.0.bias"]}}, "matches is frozen"),
        ({"a": {"parameters": []}}, "is empty"),
        ({"a": {"lr": 1}}, "optimizers.a.parameters is required"),
        ({"a": {"parameters": "net", "evry": 2}}, "unknown key optimizers.a.evry. Did you mean 'every'"),
        ({"a": {"parameters": "net", "every": 0}}, "optimizers.a.every must be positive"),
        ({"main": {"parameters": "net"}}, "name of the top-level optimizer"),
        ({"a": {"parameters": "net", "phase": "x/y"}}, "only letters"),
        ({"a": {"parameters": "net.4", "clip_norm": 2}}, "clipped as a whole, but clip_norm is None, optimizers.a"),
        ({"a": {"parameters": "net.4", "optimizer": "Muon"}}, "optimizers.a.optimizer: .* matrices alone"),
        ({"a": {"parameters": "net", "schedules": {"momentum": 0.9}}}, "AdamW has no field 'momentum'"),
        ({"a": {"parameters": "net", "optimizer": {"class_path": "SGD", "init_args": {"lr": 1}}}}, "optimizers.a.lr"),
    ],
)
def test_a_bad_entry_is_refused_by_name(optimizers, message):
    with pytest.raises(at.InputError, match=message):
        fit(Regression(), freeze=["net.0.bias"], optimizers=optimizers)


def test_a_tied_parameter_is_claimed_under_any_of_its_names():
    task = supervised(lambda: nn.Sequential(first := nn.Linear(4, 4), nn.Tanh(), first, nn.Linear(4, 2)))
    with pytest.raises(at.InputError, match=r"claim model\.0\.bias"):
        fit(task, PAIRS, optimizers={"a": {"parameters": "model.0"}, "b": {"parameters": "model.2"}})


def test_a_change_to_the_optimizers_needs_allow_changes():
    first, second = ({name: {"parameters": f"net.{n}", "phase": name}} for name, n in (("a", 0), ("b", 4)))
    fit(Regression(), stop_after=1)
    with pytest.raises(at.InputError, match=r"\(optimizers\.a: null"):
        fit(Regression(), optimizers=first | second)
    fit(Regression(), optimizers=first | second, stop_after=2, allow_changes=["optimizers"])
    for changed in ({}, second | first, first | {"b": second["b"] | {"lr": 0.1}}):
        with pytest.raises(at.InputError, match=r"other settings \(optimizers"):
            fit(Regression(), optimizers=changed)


def test_muon_with_adamw_from_a_config_file():
    Path("muon.yaml").write_text(
        "task: toys.Regression\ntrain_data: toys.Points\nrun_dir: run\nsteps: 4\n"
        'optimizers:\n  matrices: {parameters: ["net.?.weight"], optimizer: Muon, lr: 2e-2}\n'
    )
    assert main(["train", "muon.yaml", "--stop_after", "2", "--optimizers.matrices.optimizer.momentum", "0.8"]) == 0
    assert main(["train", "run"]) == 0
    manifest = json.loads((at.Run("run").last_checkpoint / "manifest.json").read_text())
    muon = manifest["optimizers"]["matrices"]
    assert (manifest["format_version"], manifest["optimizer"]["class"], muon["class"]) == (3, "AdamW", "Muon")
    assert muon["groups"][0]["fields"]["momentum"] == 0.8 and list(muon["state"]) == ["net.0.weight", "net.4.weight"]
    assert at.Run("run").step == 4


@pytest.mark.parametrize("container", [list, lambda both: dict(zip(("fast", "slow"), both, strict=True))])
def test_your_own_loop_saves_and_loads_several_optimizers_also_over_the_same_parameters(container):
    def start():
        net = seeded(mlp)
        return net, [torch.optim.Adam(net.parameters(), 0.01), torch.optim.Adam(net[0].parameters(), 0.02, (0.5, 0.9))]

    def train(net, optimizers):
        for optimizer in optimizers * 2:
            take_steps(net, optimizer, 1)

    train(*(unbroken := start()))
    at.save_checkpoint("run", unbroken[0], container(unbroken[1]), step=2)
    net, optimizers = start()
    at.load_checkpoint("run", net, container(optimizers))
    for each in (unbroken, (net, optimizers)):
        train(*each)
    assert_same_state(net, unbroken[0])
    with pytest.raises(at.InputError, match="holds no optimizer 'other'"):
        at.load_checkpoint("run", net, {"other": optimizers[0]})
