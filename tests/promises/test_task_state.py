"""What training changes in a Task comes back on a resume, and is undone in a skipped step and after an evaluation."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import json
import random

import numpy as np
import pytest
import torch
from plain import PAIRS, X, Y, mlp, seeded
from ranks import on_ranks
from torch import nn
from torch.distributions import Normal
from torch.utils.data import TensorDataset
from toys import Points, Regression, assert_identical, assert_same_run, fit, trainer

import accel_train as at


class Stage(enum.Enum):
    COARSE, FINE = 1.0, 2.0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    count: int


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Meter:
    def __init__(self):
        self.values = collections.deque(maxlen=3)

    def add(self, value):
        self.values.append(value)
        return sum(self.values)


class Unencodable(Meter):
    def state_dict(self):
        return {"meter": self}

    def load_state_dict(self, state):
        raise AssertionError("its state dict cannot have been saved")


def counted(table, key):
    table[key] += 1
    return table[key]


def slotted(state):
    state.count += 1
    return state.count


def swapped(state, _):
    state.reverse()
    return state, state[0](torch.tensor(-0.5))


def appended(state, x):
    state.append(x.mean())
    return state, sum(state[-5:]) + len(state) / 100


def halved(state, x):
    state[0][:2] += x.mean()
    return state, state[1].sum()


def with_view():
    whole = torch.zeros(4)
    return [whole, whole[1:]]


def hidden(state, x):
    state[0](x)
    return state, state[0].running_mean


def in_place(use):
    return lambda state, x: (state, use(state, x))


def replaced(new, use=lambda state: state):
    return lambda state, x: (now := new(state, x), use(now))


def lazily(build, use):
    return lambda state, x: (now := state or build(), use(now))


# Each kind builds a state, and turns it and the inputs into the next state and a number that the outputs depend on.
KINDS = {
    "counter": (int, replaced(lambda count, _: count + 1)),
    "flag": (bool, replaced(lambda flag, _: not flag)),
    "NumPy number": (np.float32, replaced(lambda n, _: n + np.float32(0.1), lambda n: float(n * n))),
    "enum": (lambda: Stage.COARSE, replaced(lambda s, _: Stage(3 - s.value), lambda s: s.value)),
    "new tensor": (lambda: torch.zeros(4), replaced(lambda centre, x: centre.lerp(x.mean(0), 0.1))),
    "tensor in place": (lambda: torch.zeros(4), in_place(lambda centre, x: centre.data.lerp_(x.mean(0), 0.1))),
    "large tensor": (lambda: torch.zeros(2**19), in_place(lambda bank, x: bank.data.add_(x.mean())[:4])),
    "view": (with_view, halved),
    "array": (lambda: np.zeros(4), in_place(lambda sums, x: np.add(sums, x.mean(0).numpy(), out=sums).sum())),
    "torch generator": (torch.Generator, in_place(lambda g, _: torch.rand((), generator=g))),
    "NumPy generator": (lambda: {"a": [np.random.default_rng(0)]}, in_place(lambda g, _: g["a"][0].random())),
    "RandomState": (lambda: np.random.RandomState(0), in_place(lambda g, _: g.randn())),
    "bound method": (lambda: random.Random(0).random, in_place(lambda draw, _: draw())),
    "partial": (lambda: functools.partial(torch.rand, 4, generator=torch.Generator()), in_place(lambda f, _: f())),
    "Sobol": (lambda: torch.quasirandom.SobolEngine(4, True, seed=0), in_place(lambda sobol, _: sobol.draw(1))),
    "late Sobol": (lambda: None, lazily(lambda: torch.quasirandom.SobolEngine(4), lambda sobol: sobol.draw(1))),
    "late generator": (lambda: None, lazily(lambda: np.random.default_rng(0), lambda g: g.random())),
    "late helper": (lambda: None, lazily(Meter, lambda meter: meter.add(1.0))),
    "late defaultdict": (lambda: None, lazily(lambda: collections.defaultdict(int), lambda d: counted(d, len(d)))),
    "large dict": (lambda: dict.fromkeys(range(2000), 0), in_place(lambda table, _: counted(table, 1500))),
    "helper": (Meter, in_place(lambda meter, x: meter.add(x.mean()))),
    "helper with an odd state dict": (Unencodable, in_place(lambda meter, x: meter.add(x.mean()))),
    "slots": (Slotted, in_place(lambda state, _: slotted(state))),
    "new record": (lambda: Frozen(0), replaced(lambda old, _: Frozen(old.count + 1), lambda now: now.count)),
    "functions": (lambda: [torch.relu, torch.tanh], swapped),
    "long list": (lambda: [torch.tensor(1.0)] * 100, appended),
    "hidden module": (lambda: [nn.BatchNorm1d(4, affine=False)], hidden),
}


class Stateful(at.Task):
    """In every mode, the state moves and the outputs depend on it."""

    def __init__(self, kinds):
        super().__init__()
        self.net = seeded(mlp)
        for kind in kinds:
            setattr(self, kind, KINDS[kind][0]())
        self.kinds = tuple(kinds)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.teacher = nn.Parameter(torch.zeros(4), requires_grad=False)

    def predict(self, batch):
        shift = self.calls.add_(1) + self.teacher.data.add_(1)
        for kind in self.kinds:
            state, number = KINDS[kind][1](getattr(self, kind), batch[0])
            setattr(self, kind, state)
            shift = shift + number
        self.scratch = Normal(outputs := self.net(batch[0] + 0.01 * shift), 1.0, validate_args=False)
        return outputs

    def loss(self, outputs, batch):
        return (outputs - batch[1]).square().mean()


@pytest.mark.parametrize("kind", KINDS)
def test_state_is_resumed_and_is_undone_after_an_evaluation(kind):
    fit(unbroken := Stateful([kind]), PAIRS, run_dir="unbroken")
    fit(Stateful([kind]), PAIRS, PAIRS, stop_after=3, eval_every=1)
    fit(resumed := Stateful([kind]), PAIRS, PAIRS, eval_every=2)
    assert_identical(resumed.state_dict(), unbroken.state_dict())
    assert_identical(at.load("run", Stateful([kind]))((X, Y)), unbroken.eval()((X, Y)))


@pytest.mark.parametrize("micro_batch_size", [4, 2])
def test_a_skipped_step_leaves_no_trace_in_any_state(micro_batch_size):
    spoiled, settings = X.clone(), {"batch_size": 4, "micro_batch_size": micro_batch_size, "steps": 12, "log_every": 1}
    spoiled[3] = torch.nan
    run = fit(skipping := Stateful(KINDS), TensorDataset(spoiled, Y), **settings)
    counts = [row.get("train/skipped_steps", 0) for row in run.history]
    steps = [counts.index(count) + 1 for count in set(counts) - {0}]
    assert len(steps) == 3
    fit(passing_over := Stateful(KINDS), PAIRS, run_dir="other", skip_steps=steps, **settings)
    assert_identical(skipping((X, Y)), passing_over((X, Y)))


def test_loading_undoes_later_training_and_leaves_the_users_own_settings():
    class Warm(Stateful):
        def after_update(self):
            if self.calls == 5:
                self.counter += 100
                self.is_late = True

    run = fit(task := Warm(["counter"]), PAIRS, save_every=2)
    task.threshold = 0.7
    at.load(run.run_dir / "checkpoints/step-00000002", task)
    assert (task.counter, task.calls, task.threshold, hasattr(task, "is_late")) == (2, 2, 0.7, False)


def test_a_setting_that_training_leaves_alone_is_not_stored():
    task = Stateful([])
    task.threshold = 0.5
    fit(task, PAIRS)
    (task := Stateful([])).threshold = 0.7
    assert at.load("run", task).threshold == 0.7


def test_a_constant_that_is_built_with_other_values_is_refused():
    def task(seed):
        (task := Stateful([])).features = torch.randn(64, 64, generator=torch.Generator().manual_seed(seed))
        return task

    fit(task(0), PAIRS, stop_after=2)
    with pytest.raises(at.InputError, match=r"features.*other values.*seed"):
        fit(task(1), PAIRS)
    (rounded := task(0)).features.mul_(1 + 1e-6)
    assert fit(rounded, PAIRS, stop_after=4).step == 4
    assert fit(task(1), PAIRS, allow_changes=True).step == 6


def test_a_copy_of_a_trained_task_has_state_of_its_own():
    fit(task := Stateful(["counter", "slots"]), PAIRS)
    del task.scratch
    fit(other := copy.deepcopy(task), PAIRS, run_dir="other")
    loaded = at.load("other", Stateful(["counter", "slots"]))
    assert (task.counter, other.counter, loaded.counter, loaded.slots.count) == (6, 12, 12, 12)


def test_a_mode_that_is_set_in_mid_run_is_resumed():
    def train(run_dir, **settings):
        running = trainer(Stateful([]), PAIRS, run_dir=run_dir, **settings)
        for step in running.steps():
            if step == 2:
                running.task.net.eval()

    train("unbroken"), train("run", stop_after=3), train("run")
    assert_same_run("run", "unbroken")


class SettingUp(at.Supervised):
    """Does its set-up in the first forward pass, and notes that in a flag, as transformers does for its hooks."""

    def __init__(self, way):
        super().__init__(seeded(mlp), nn.functional.mse_loss)
        self.way, self.is_scaled = way, False

    def predict(self, batch):
        if not self.is_scaled:  # which depends on the data, and must not be done again
            self.model[0].weight.data /= batch[0].std()
            self.is_scaled = True
        if not getattr(self.model, "is_ready", False):
            self.model.is_ready = True
            if self.way == "hook":
                self.model[0].register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
            else:
                self.model.prior = Normal(0.0, 2.0)
        return super().predict(batch) * (1 if self.way == "hook" else self.model.prior.scale)


@pytest.mark.parametrize("way", ["hook", "object"])
def test_set_up_that_no_checkpoint_holds_is_done_again(way):
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        fit(SettingUp(way), PAIRS, PAIRS, run_dir=run_dir, stop_after=stop, eval_at_start=True)
    assert_same_run("run", "unbroken")


UNSAVABLE = {
    "an iterator": (itertools.count, in_place(lambda numbers, _: next(numbers))),
    "a Normal": (lambda: None, lazily(lambda: Normal(torch.zeros(4), 1.0), lambda normal: normal.loc.add_(1))),
}


@pytest.mark.parametrize("kind", UNSAVABLE)
def test_state_that_no_checkpoint_can_hold_is_refused_by_the_second_step(kind, monkeypatch):
    monkeypatch.setitem(KINDS, "odd", UNSAVABLE[kind])
    steps = []
    with pytest.raises(at.InputError, match=rf"Task's odd.* {kind}.*get_extra_state"):
        steps.extend(trainer(Stateful(["odd"]), PAIRS).steps())
    assert len(steps) <= 1


def test_state_that_has_no_place_is_refused_unless_changes_are_allowed(capsys):
    def without_helper():
        del (task := Stateful(["helper"])).helper
        task.kinds = ()
        return task

    fit(Stateful(["helper"]), PAIRS, stop_after=2)
    with pytest.raises(at.InputError, match=r"no place for the saved state of helper\.values.*allow_changes"):
        fit(without_helper(), PAIRS)
    assert fit(without_helper(), PAIRS, allow_changes=True).step == 6


def test_a_checkpoint_cannot_name_a_class_that_the_task_does_not_know(capsys):
    from accel_train.checkpoint import format

    path = fit(Stateful(["late helper"]), PAIRS).last_checkpoint
    manifest = format.read_manifest(path)
    forged = json.loads(json.dumps(manifest.attributes).replace('"Meter"', '"Normal"'))
    format.replace_manifest(path, dataclasses.replace(manifest, attributes=forged))
    assert getattr(at.load(path, Stateful(["late helper"])), "late helper") is None
    assert "no place for the saved state of late helper" in capsys.readouterr().err


class Codebook(at.Supervised):
    def __init__(self, reduces=False):
        super().__init__(seeded(mlp), nn.functional.mse_loss)
        self.reduces = reduces
        self.model[1] = self.same_norm = nn.BatchNorm1d(8)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def predict(self, batch):
        total = batch[0].sum(0)
        if self.reduces:
            torch.distributed.all_reduce(total)
        self.total += total
        self.cache = torch.zeros(1 + torch.distributed.get_rank())
        return super().predict(batch)


def test_an_evaluation_leaves_a_tables_entries_in_their_order():
    class Evicting(Regression):
        def evaluate(self, batch):
            self.cache.pop("oldest", None)
            self.cache["newest"] = 3
            return {"error": (self.predict(batch) - batch["y"]).abs().mean(1)}

    task = Evicting()
    task.cache = {"oldest": 1, "newer": 2}
    at.evaluate(task, Points(3))
    assert list(task.cache.items()) == [("oldest", 1), ("newer", 2)]


def keep_state_on_ranks():
    kinds = [kind for kind in KINDS if kind != "large tensor"]
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        fit(Stateful(kinds), PAIRS, PAIRS, run_dir=run_dir, stop_after=stop, batch_size=12, eval_every=2)
    assert_same_run("run", "unbroken")
    fit(Stateful(kinds), PAIRS, run_dir="moved", stop_after=3, batch_size=12)

    settings = {"batch_size": 12, "steps": 4}
    with pytest.raises(at.InputError, match=r"buffers total from its own.*local_buffers"):
        fit(Codebook(), PAIRS, run_dir="refused", **settings)
    fit(task := Codebook(reduces=True), PAIRS, run_dir="reduced", **settings)
    torch.testing.assert_close(task.total, 3 * X.sum(0))
    for run_dir, stop in (("local", None), ("resumed", 2), ("resumed", None)):
        fit(Codebook(), PAIRS, run_dir=run_dir, stop_after=stop, local_buffers=["total"], **settings)
    assert_same_run("local", "resumed")


@pytest.mark.slow
def test_each_of_three_ranks_gets_its_own_state_back_and_buffers_must_agree():
    on_ranks(3, keep_state_on_ranks)
    fit(task := Stateful([kind for kind in KINDS if kind != "large tensor"]), PAIRS, run_dir="moved", batch_size=12)
    assert task.counter == 3 + 3 * 3
