"""`patience`, `plateau`, and intervals in epochs."""

import pytest
import torch
from plain import PAIRS, logged, supervised
from ranks import Job, on_ranks
from reporting.test_trackers import offline_runs
from toys import Points, Regression, assert_same_run, fit, rows, saved_steps

import accel_train as at

SCORES = [5, 4, 4, 3, 6, torch.nan, 3, 2, 7, 7, 7, 7, 1, 9, 9, 9, 9, 9, 9, 9]


class Scripted(Regression):
    def evaluate(self, batch):
        return {"loss": self.scheduled["score"]}


def train(**settings):
    script = {"score": lambda step, _: SCORES[step // 2]}
    usual = {"steps": 40, "eval_every": 2, "log_every": 5, "best_metric": "val/loss", "schedules": script}
    return fit(Scripted(), None, Points(3), **usual | settings)


def stop_and_resume():
    for run_dir, stop in (("unbroken", None), ("run", 11), ("run", 20), ("run", None), ("run", None)):
        train(run_dir=run_dir, stop_after=stop, patience=4, plateau={"patience": 2, "factor": 0.5})


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_that_stops_early_is_logged_scored_and_saved_and_stays_finished(count):
    job = Job(stop_and_resume, count=count)
    job.results()
    assert_same_run("run", "unbroken")
    assert max(logged("val/loss")) == max(logged("train/loss")) == at.Run("run").step == 24
    assert at.Run("run").best_checkpoint.name == "step-00000016"
    assert logged("train/lr") == {5: 0.05, 10: 0.05, 15: 0.025, 20: 0.025, 24: 0.0125}
    assert "has ended early, at step 24: nothing to do" in job.output


def test_only_more_patience_with_allow_changes_goes_on():
    assert train(patience=3).step == 14
    for settings in ({"patience": 9}, {}, {"patience": 3, "steps": 50, "allow_changes": True}):
        assert train(**settings).step == 14
    assert train(patience=4, allow_changes=["patience"]).step == 24


def test_plateau_is_torchs():
    train(plateau={"patience": 3, "factor": 0.3}, log_every=1)
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.05), {}
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=2)  # which cuts at one more
    for step in range(1, 41):
        expected[step] = optimizer.param_groups[0]["lr"]
        if step % 2 == 0:
            theirs.step(SCORES[step // 2 - 1])
    assert logged("train/lr") == pytest.approx(expected) and len(set(expected.values())) == 5


def test_with_plateau_the_evaluations_are_part_of_the_mathematics():
    train(plateau={"patience": 3}, stop_after=3)
    with pytest.raises(at.InputError, match="eval_every: 2 -> 4"):
        train(plateau={"patience": 3}, eval_every=4)


def test_a_failure_of_the_last_save_is_made_up_for(monkeypatch):
    from accel_train.checkpoint import format

    replace = format.replace_manifest
    with monkeypatch.context() as patch:
        patch.setattr(format, "replace_manifest", lambda path, new: 1 / 0 if new.step == 14 else replace(path, new))
        with pytest.raises(ZeroDivisionError):
            train(patience=3, save_every=2)
    for run_dir in ("run", "unbroken"):
        train(patience=3, save_every=2, run_dir=run_dir)
    assert_same_run("run", "unbroken")


def upload():
    train(patience=3, ema=0.9, wandb={"upload_best": True})


@pytest.mark.slow
def test_a_run_that_stops_early_uploads_its_best_weights():
    on_ranks(1, upload)
    [run] = offline_runs()
    [artifact] = [each for each in run["artifact"] if each.type == "model"]
    assert {entry.path for entry in artifact.manifest.contents} == {"model.safetensors", "ema.safetensors"}


def test_an_epoch_ends_in_the_step_that_sees_its_last_sample():
    fit(Regression(), Points(20), Points(3), epochs=4.4, eval_every_epochs=1, save_every_epochs=1.5, keep=None)
    assert list(logged("val/loss")) == [3, 5, 8, 10, 11]
    assert saved_steps() == [4, 8, 11]
    fit(Regression(), Points(80), Points(3), steps=8, eval_every_epochs=0.1, run_dir="tenths")
    assert [row["step"] for row in rows("tenths") if "val/loss" in row] == list(range(1, 9))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patience": 2, "eval_every": 1}, "set best_metric and eval_every"),
        ({"plateau": {"patience": 2}, "best_metric": "val/loss"}, "set best_metric and eval_every"),
        ({"plateau": {"patience": 2, "factor": 2}}, "a factor between 0 and 1"),
        ({"eval_every": 2, "eval_every_epochs": 1}, "once"),
        ({"save_every_epochs": 1}, "only iterable.* Give save_every"),
    ],
)
def test_settings_that_could_do_nothing_are_refused(settings, message):
    with pytest.raises(at.InputError, match=message):
        fit(Regression(), iter(Points()), **settings)


def test_a_summary_names_the_step_of_a_figure_that_is_older_than_the_checkpoint():
    def summary(stop_after):
        run = fit(supervised(), PAIRS, PAIRS, steps=6, log_every=2, eval_every=3, stop_after=stop_after)
        return {line.split()[0]: " ".join(line.split()[2:]) for line in str(run).splitlines() if "/loss" in line}

    assert summary(4) == {"train/loss": "", "val/loss": "at step 3"}
    assert summary(5) == {"train/loss": "at step 4", "val/loss": "at step 3"}
    assert summary(None) == {"train/loss": "", "val/loss": ""}
