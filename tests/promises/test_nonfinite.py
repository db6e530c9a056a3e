"""Promise 6: a non-finite step never reaches the weights, the buffers or a checkpoint."""

import copy

import pytest
import torch
from accelerate import Accelerator
from ranks import Job, on_ranks
from torch.optim.optimizer import register_optimizer_step_post_hook
from toys import (
    EVERYTHING,
    Averaged,
    Masked,
    Points,
    Regression,
    assert_identical,
    fit,
    rows,
    saved,
    saved_steps,
    trainer,
)

import accel_train as at
from accel_train.data.order import stream

ORDER = stream(0, 48, 0, 48)[0]
CULPRIT = ORDER[2 * 8 + 5]  # in step 3, and in the second rank's micro-batch


class Spoilt(Averaged):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("peak", torch.zeros(2))
        self.register_buffer("mask", torch.tensor([-torch.inf]))

    def predict(self, batch):
        self.hit = (batch["index"] == CULPRIT).any()
        self.peak = self.peak + torch.where(self.hit & (self.how == "buffer"), torch.inf, 1.0)
        return self.net(batch["x"] * torch.where(self.hit & (self.how == "input"), torch.nan, 1.0))

    def loss(self, outputs, batch):
        extra = (outputs * 0 + ~(self.hit & (self.how == "gradient"))).sqrt().mean()
        extra = extra + torch.where(self.hit & (self.how == "constant"), torch.inf, 0.0)
        return {"loss": (outputs - batch["y"]).square().mean() + extra, "extra": extra}


def states(task, **settings):
    """The Task's state and the optimizer's, after each step."""
    running, seen, stepped = trainer(task, Points(48), micro_batch_size=4, **EVERYTHING, **settings), {}, []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        for step in running.steps():
            seen[step] = copy.deepcopy((task.state_dict(), stepped[-1].state_dict()["state"]))
    return seen


def assert_only_step_three_was_skipped(seen):
    assert_identical(seen[3], seen[2])
    assert not any(torch.equal(seen[4][0][n], seen[3][0][n]) for n in ("net.0.weight", "average.0.weight"))


CASES = [(how, "AdamW") for how in ("input", "gradient", "constant", "buffer")] + [("input", "RMSprop")]


@pytest.mark.parametrize(("how", "optimizer"), CASES)
def test_the_step_is_skipped_and_named(how, optimizer, capsys):
    assert_only_step_three_was_skipped(states(Spoilt(how), optimizer=optimizer))
    report = next(line for line in capsys.readouterr().err.splitlines() if "skipped" in line)
    assert "step 3 " in report and f"(point-{CULPRIT})" in report
    assert ("extra = " if how in ("input", "constant") else "gradient or buffer") in report
    assert rows()[0]["train/skipped_steps"] == 1 and rows()[0]["train/loss"] > 0


def spoil_one_rank():
    return [states(Spoilt(how), optimizer=optimizer, run_dir=None) for how, optimizer in CASES]


def test_all_ranks_skip_together():
    for first, second in zip(*on_ranks(2, spoil_one_rank), strict=True):
        assert_only_step_three_was_skipped(first)
        assert_identical(second[3][1], second[2][1])
        assert_identical(first[6][0]["net.0.weight"], second[6][0]["net.0.weight"])


def in_place(target, source):
    target.data.mul_(0.5).add_(source.data, alpha=0.5)


def reassigned(target, source):
    target.data = 0.5 * target.data + 0.5 * source.data


@pytest.mark.parametrize("average", [in_place, reassigned, lambda t, s: torch._foreach_lerp_([t], [s], 0.5)])
def test_a_hand_written_ema_is_skipped_too(average):
    task = Spoilt("input")
    task.after_update = lambda: average(task.average[0].weight, task.net[0].weight)
    seen = states(task)
    assert_only_step_three_was_skipped(seen)
    expected = (seen[3][0]["average.0.weight"] + seen[4][0]["net.0.weight"]) / 2
    torch.testing.assert_close(seen[4][0]["average.0.weight"], expected)


@pytest.mark.parametrize("limit", [1, 3])
def test_several_in_a_row_stop_the_run_with_good_weights(limit):
    data, task = Points(48), Regression(norm=True)
    data.x[ORDER[16 : 16 + 8 * limit]] = torch.nan
    with pytest.raises(at.RunError, match=f"step {2 + limit} was skipped.*{limit} in a row"):
        fit(task, data, max_nonfinite_steps=limit, save_every=None)
    fit(Regression(norm=True), data, run_dir="clean", stop_after=2)
    assert saved_steps() == [2]
    assert_identical(saved("run"), saved("clean"))
    assert_identical(dict(task.state_dict()), saved("clean"))


def test_non_finite_weights_are_never_saved():
    running = trainer(Regression(), save_every=2, keep=1)
    with pytest.raises(at.RunError, match=r"net\.0\.bias hold non-finite"):
        for step in running.steps():
            if step == 4:
                running.task.net[0].bias.data[0] = torch.nan
    assert saved_steps() == [2]


def with_scaler(run_dir, stop=None, broken=False):
    """Accelerate has no fp16 on a CPU, so give it a scaler by hand, whose scale overflows float32 at first."""
    accelerator, task = Accelerator(), Masked()
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-4)
    data = Points()
    data.y *= torch.nan if broken else 1e6
    settings = {"steps": 12, "micro_batch_size": 3, "clip_norm": 1.0, "max_nonfinite_steps": 2, "log_every": 1}
    fit(task, data, accelerator=accelerator, run_dir=run_dir, stop_after=stop, **settings)


def test_a_scalers_overflow_is_no_failure_but_a_bad_loss_is():
    for arguments in [("unbroken",), ("run", 3), ("run",)]:
        Job(with_scaler, *arguments).results()
    assert rows() == rows("unbroken")
    assert 3 < rows()[-1]["train/skipped_steps"] < 10
    assert all(1e5 < row["train/grad_norm"] < 1e7 for row in rows() if "train/grad_norm" in row)
    job = Job(with_scaler, "broken", None, True)
    assert job.exit_codes() == [1] and "2 in a row" in job.output
