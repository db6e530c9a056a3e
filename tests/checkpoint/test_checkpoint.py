import copy
import json
import os
import stat

import pytest
import torch
from accelerate import Accelerator
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn
from toys import Regression, assert_identical, fit, saved_steps

import accel_train as at
from accel_train.checkpoint import format
from accel_train.cli import main


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(2)
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
        self.b.weight = self.a.weight
        self.half_width = nn.Parameter(torch.randn(2).bfloat16())
        self.register_buffer("ids", torch.randint(0, 2**60, (3,)))

    def forward(self):
        x = self.norm(self.conv(torch.linspace(0, 1, 32).reshape(1, 2, 4, 4))).relu().mean((2, 3))
        return (self.b(self.a(x)) * self.half_width).square().sum()


def update(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := model()).backward()
        return loss

    optimizer.step(closure)


OPTIMIZERS = {
    name: (lambda parameters, cls=cls: cls(parameters, lr=0.01))
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and name not in ("Optimizer", "SparseAdam", "Muon", "LBFGS")
} | {
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True, amsgrad=True),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, eps=(1e-7, 1e-3)),  # or it depends on order
    "momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "Muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2]),
    "LBFGS": lambda parameters: torch.optim.LBFGS([p for p in parameters if p.ndim == 2], max_iter=3, lr=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_if_never_saved(name):
    torch.manual_seed(0)
    first, second = Awkward(), Awkward()
    optimizers = OPTIMIZERS[name](first.parameters()), OPTIMIZERS[name](list(second.parameters())[::-1])
    optimizers[0].param_groups[0]["lr"] *= 0.5
    for _ in range(2):
        update(first, optimizers[0])
    at.save_checkpoint("run", torch.compile(first), optimizers[0], step=2, extra={"note": ("a", 1)})
    loaded = at.load_checkpoint("run", nn.DataParallel(second), optimizers[1])
    assert (loaded.step, loaded.extra) == (2, {"note": ("a", 1)})
    for model, optimizer in zip((first, second), optimizers, strict=True):
        update(model, optimizer)
    assert_identical(first.state_dict(), second.state_dict())


def test_files_are_plain_and_readable():
    earlier, model = os.umask(0o027), Awkward()
    try:
        path = at.save_checkpoint("run", model, step=7)
    finally:
        os.umask(earlier)
    assert {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.iterdir()} == {
        "manifest.json": 0o640,
        "model.safetensors": 0o640,
    }
    assert_identical(load_file(path / "model.safetensors"), dict(model.state_dict()))


def own_loop(stop):
    accelerator, model = Accelerator(cpu=True), Regression().net
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(at.parameter_groups(model, 0.1)))
    for step in range(start := at.load_checkpoint("run", model, optimizer, missing_ok=True).step, stop):
        at.apply_schedules(optimizer, step, 4, lr=at.Cosine(0.1))
        accelerator.backward(model(torch.ones(1, 4)).sum())
        optimizer.step()
        at.save_checkpoint("run", model, optimizer, step=step + 1, keep=2)
    return start


def test_the_thin_modules_in_a_plain_distributed_loop():
    assert [on_ranks(2, own_loop, stop) for stop in (2, 4)] == [[0, 0], [2, 2]]
    assert saved_steps() == [3, 4]
    assert load_file("run/checkpoints/step-00000004/model.safetensors").keys() == Regression().net.state_dict().keys()


def test_a_misfit_changes_nothing_and_an_old_step_is_not_overwritten():
    at.save_checkpoint("run", Regression(), step=5)
    other = Regression(width=9)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match=r"shapes differ for net\.0\.weight"):
        at.load_checkpoint("run", other)
    assert_identical(other.state_dict(), before)
    with pytest.raises(ValueError, match="already holds step 5"):
        at.save_checkpoint("run", other, step=4, keep=1)


def rewrite(checkpoint, **entries):
    manifest = json.loads((checkpoint / "manifest.json").read_text()) | entries
    (checkpoint / "manifest.json").write_text(json.dumps(manifest | {"sha256": format._checksum(manifest)}))


def test_a_newer_format_is_refused_and_left_in_place():
    rewrite(fit(Regression(), save_every=3).last_checkpoint, format_version=99)
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        fit(Regression())
    assert saved_steps() == [3, 6]


def test_a_manifest_cannot_point_outside():
    checkpoint = fit(Regression()).last_checkpoint
    files = json.loads((checkpoint / "manifest.json").read_text())["files"]
    rewrite(checkpoint, files=files | {"../../config.yaml": files["model.safetensors"]})
    with pytest.raises(ValueError, match="not a checkpoint's own"):
        at.load(checkpoint)


@pytest.mark.parametrize(
    "spec",
    [
        {"class_path": "logging.FileHandler", "init_args": {"filename": "made"}},
        {"class_path": "numpy.memmap", "init_args": {"filename": "made", "mode": "w+", "shape": 1}},
        {"class_path": "numpy.savetxt", "init_args": {"fname": "made", "X": [1]}},
    ],
)
def test_a_checkpoint_builds_nothing_but_tasks_and_data(spec, capsys):
    checkpoint = fit(Regression()).last_checkpoint
    rewrite(checkpoint, config={"val_data": spec})
    assert main(["eval", "run"]) != 0 and "may only name" in capsys.readouterr().err
    for task in (spec, {"class_path": "accel_train.Supervised", "init_args": {"model": spec, "loss_fn": spec}}):
        rewrite(checkpoint, task=task)
        with pytest.raises(ValueError, match="may only name"):
            at.load("run")
    assert not os.path.exists("made")


def test_load_rebuilds_a_task_or_takes_one():
    fit(trained := Regression(5, norm=True))
    loaded = at.load("run")
    assert type(loaded) is Regression and not loaded.training
    assert_identical(loaded.state_dict(), trained.state_dict())

    def supervised():
        return at.Supervised(nn.Linear(2, 1), nn.MSELoss())

    fit(trained := supervised(), torch.utils.data.TensorDataset(torch.ones(4, 2), torch.ones(4, 1)), run_dir="pairs")
    with pytest.raises(ValueError, match=r"task=\.\.\."):
        at.load("pairs")
    assert_identical(at.load("pairs", task=supervised()).state_dict(), trained.state_dict())


def test_state_that_cannot_be_saved_is_refused_at_the_first_step():
    task = Regression()
    task.numbers = iter(range(3))
    with pytest.raises(ValueError, match=r"numbers is an iterator"):
        fit(task, steps=1000, save_every=None)
    del task.numbers
    assert not os.path.exists("run")
    task.register_buffer("laplacian", torch.eye(3).to_sparse(), persistent=False)
    task.register_buffer("counts", torch.zeros(3))
    task.mask = nn.Parameter(torch.tensor([-torch.inf]), requires_grad=False)
    assert fit(task).step == 6


def test_an_own_loop_may_keep_its_files_beside_the_checkpoints(tmp_path):
    (tmp_path / "log.txt").write_text("mine")
    at.save_checkpoint(tmp_path, Regression(), step=1)
    assert at.load_checkpoint(tmp_path, Regression()).step == 1


class Loose(Regression):
    def __init__(self, sizes: tuple[int], scale: int, name: str):
        super().__init__()
        self.given = sizes, scale, name
        self.scripted = torch.jit.trace(nn.Tanh(), torch.ones(1))


def test_load_takes_back_what_the_constructor_once_took():
    fit(Loose((8, 16), 0.5, None))
    assert at.load("run").given == ((8, 16), 0.5, None)
