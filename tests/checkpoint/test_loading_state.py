"""Whatever torch loads is loaded: through a module's own hooks, into meta tensors, and into helpers."""

import pytest
import torch
from diffusers.training_utils import EMAModel
from plain import PAIRS, X, assert_same_state, mlp, seeded, supervised, take_steps
from torch import nn
from torch.ao import quantization
from torch.utils.data import TensorDataset
from toys import assert_identical, assert_same_run, fit

import accel_train as at

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")


def quantization_aware():
    net = mlp()
    net.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return quantization.prepare_qat(net.train())


def weight_normed(normalize=nn.utils.parametrizations.weight_norm):
    return nn.Sequential(normalize(nn.Linear(4, 8)), nn.Linear(8, 2))


def old_weight_normed():
    return weight_normed(nn.utils.weight_norm)


LOADERS = {
    "load_weights": lambda task: at.load_weights(task, "run"),
    "load_checkpoint": lambda task: at.load_checkpoint("run", task),
    "load": lambda task: at.load("run", task),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(("old", "new"), [(quantization_aware, quantization_aware), (old_weight_normed, weight_normed)])
def test_a_modules_load_hooks_run_as_they_do_in_torch(old, new, loader):
    fit(trained := supervised(old), PAIRS)
    ours, torchs = supervised(new), supervised(new)
    torchs.load_state_dict(trained.state_dict())
    LOADERS[loader](ours)
    assert_same_state(ours, torchs)


def test_quantization_aware_training_resumes():
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        fit(supervised(quantization_aware), PAIRS, PAIRS, run_dir=run_dir, stop_after=stop, eval_every=2, log_every=1)
    assert_same_run("run", "unbroken")


def test_a_run_can_start_from_weights_that_need_load_hooks():
    fit(trained := supervised(quantization_aware), PAIRS)
    task = supervised(quantization_aware)
    fit(task, PAIRS, run_dir="next", load_weights="run", lr=0.0, steps=1)
    assert_identical(list(task.parameters()), list(trained.parameters()))


@pytest.mark.parametrize("loader", LOADERS)
def test_a_load_that_fails_undoes_what_the_hooks_did(loader):
    def with_more():
        return quantization_aware().append(nn.Linear(2, 2))

    fit(supervised(quantization_aware), PAIRS)
    task = supervised(with_more)
    with pytest.raises(at.InputError, match=r"model\.5\.weight"):
        LOADERS[loader](task)
    assert_same_state(task, supervised(with_more))


def tied():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2))
    net[2].weight = net[0].weight
    return net


def on_meta():
    with torch.device("meta"):
        return supervised(tied)


@pytest.mark.parametrize("loader", LOADERS)
def test_meta_tensors_are_filled_and_stay_tied(loader):
    fit(trained := supervised(tied), PAIRS)
    LOADERS[loader](task := on_meta())
    assert_same_state(task, trained)
    assert task.model[2].weight is task.model[0].weight and task.model[0].weight.requires_grad


def test_a_tied_meta_tensor_is_filled_from_a_file_that_has_one_of_its_names():
    source = supervised(tied)
    torch.save({name: value for name, value in source.state_dict().items() if name != "model.0.weight"}, "net.pth")
    at.load_weights(task := on_meta(), "net.pth")
    assert_same_state(task, source)


def test_an_optimizer_built_over_meta_tensors_goes_on_after_a_load():
    net, empty = seeded(tied), on_meta().model
    first, second = (torch.optim.AdamW(module.parameters()) for module in (net, empty))
    at.save_checkpoint("run", take_steps(net, first, 2), first, step=2)
    at.load_checkpoint("run", empty, second)
    assert_same_state(take_steps(empty, second, 2), take_steps(net, first, 2))


def test_a_task_on_the_meta_device_resumes_but_cannot_start():
    with pytest.raises(at.InputError, match="meta device"):
        fit(on_meta(), PAIRS)
    fit(supervised(tied), PAIRS, run_dir="unbroken")
    fit(supervised(tied), PAIRS, stop_after=2)
    fit(on_meta(), PAIRS)
    assert_same_run("run", "unbroken")


def test_meta_tensors_that_were_not_loaded_are_named(capsys):
    at.save_checkpoint("run", supervised(tied), step=1)
    at.load_weights(on_meta(), "run", exclude="model.3")
    assert "model.3.weight, model.3.bias are still on the meta device" in capsys.readouterr().err


class WithEma(at.Supervised):
    def __init__(self, model, loss_fn):
        super().__init__(model, loss_fn)
        self.ema = EMAModel(model.parameters(), decay=0.9)

    def after_update(self):
        self.ema.step(self.model.parameters())


def test_diffusers_ema_is_saved_and_passes_over_skipped_steps():
    x = X.clone()
    x[3] = torch.nan
    data, unbroken, resumed = TensorDataset(x, X[:, :2]), supervised(kind=WithEma), supervised(kind=WithEma)
    fit(unbroken, data, run_dir="unbroken", steps=8)
    fit(supervised(kind=WithEma), data, steps=8, stop_after=5)
    fit(resumed, data, steps=8)
    for task in (resumed, at.load("run", supervised(kind=WithEma))):
        assert task.ema.optimization_step == 4  # every other batch holds the NaN
        assert_identical(task.ema.shadow_params, unbroken.ema.shadow_params)


def test_state_with_no_helper_is_reported(capsys):
    at.save_checkpoint("with", supervised(kind=WithEma), step=1)
    at.load_checkpoint("with", supervised())
    assert "no place for the saved state of ema" in capsys.readouterr().err


class Merging(nn.Linear):
    """Folds its update into the frozen weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(4, 2, bias=False)
        self.weight.requires_grad_(False)
        self.update, self.is_merged = nn.Parameter(torch.zeros(2, 4)), False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -self.update.data if mode else self.update.data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.is_merged else self.weight + self.update).T


@pytest.mark.parametrize("loader", LOADERS)
def test_a_load_gives_the_stored_model_in_either_mode(loader):
    fit(trained := supervised(Merging), PAIRS)
    task = supervised(Merging)
    for training in (False, False, True):
        LOADERS[loader](task.train(training))
        torch.testing.assert_close(task.model(X), trained.model(X))
        assert task.training == (training and loader != "load")


def test_a_checkpoint_that_was_saved_in_eval_mode_loads_in_either():
    fit(trained := supervised(Merging), PAIRS)
    at.save_checkpoint("merged", trained.eval(), step=1)
    for training in (False, True):
        at.load_checkpoint("merged", task := supervised(Merging).train(training))
        torch.testing.assert_close(task.model(X), trained.model(X))


def test_merging_for_an_evaluation_leaves_no_rounding_behind():
    fit(scored := supervised(Merging), PAIRS, PAIRS, eval_every=1)
    fit(unscored := supervised(Merging), PAIRS, run_dir="unscored")
    assert_same_state(scored, unscored)
