"""FSDP2, through Accelerate's own preparation.

Accelerate turns FSDP into DDP on a CPU, so there the tests tell it afterwards that it may shard.
"""

import contextlib
import os
import re

import pytest
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import PartialState
from plain import PAIRS, supervised
from ranks import Job, on_ranks
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from toys import EVERYTHING, Averaged, Points, Regression, assert_same_run, fit, rows, saved, trainer

import accel_train as at


def gathered_plainly(tensor, full_tensor=DTensor.full_tensor):
    """Gloo has no CUDA variant of the coalesced all-gather that torch would use."""
    if not tensor.placements[0].is_shard():
        return full_tensor(tensor)
    shards = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shards, tensor.to_local().detach().cpu())
    return torch.cat(shards).to(tensor.device)


def sharding_accelerator(precision, gpu, blocks=("Linear",)):
    wrap = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": list(blocks)}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, reshard_after_forward=True, **wrap)
    if gpu and torch.cuda.device_count() == 1:  # two shards on one card, which NCCL refuses
        os.environ["LOCAL_RANK"] = "0"
        torch.distributed.init_process_group("gloo")
        DTensor.full_tensor = gathered_plainly
    accelerator = Accelerator(cpu=not gpu, mixed_precision=precision, fsdp_plugin=plugin)
    if not gpu:
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
    return accelerator


class Checked(Averaged):
    def loss(self, outputs, batch):
        assert outputs.dtype == batch["y"].dtype == torch.float32
        return super().loss(outputs, batch)

    def preview(self, batch):
        return {"average": self.average(batch["x"])}


def train(run_dir, stop=None, accelerator=None):
    task, data = Checked(norm=False), Points(30, noisy=True)
    data.x[3] = torch.nan
    settings = EVERYTHING | {"steps": 9, "micro_batch_size": 3, "log_every": 2, "eval_every": 2, "tf32": False}
    fit(task, data, Points(7), accelerator, run_dir=run_dir, stop_after=stop, **settings)
    return task


def sharded(jobs, gpu, precision="no"):
    accelerator = sharding_accelerator(precision, gpu)
    for job in jobs:
        weight = train(*job, accelerator).net[0].weight
        assert isinstance(weight, DTensor) and weight.to_local().shape == (4, 4)


DEVICES = [False, pytest.param(True, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("gpu", DEVICES)
def test_sharded_runs_resume_exactly_and_move_to_and_from_unsharded_ones(gpu):
    train("alone")
    train("moved", 3)
    on_ranks(2, sharded, [("unbroken", None), ("run", 4), ("run", None), ("moved", 6)], gpu)
    train("moved")
    assert_same_run("run", "unbroken")
    for run_dir in ("run", "moved"):
        for file in ("model.safetensors", "optimizer.safetensors"):
            torch.testing.assert_close(saved(run_dir, file), saved("alone", file))
        assert rows(run_dir) == [pytest.approx(row, rel=1e-4) for row in rows("alone")]
    assert rows()[-2]["train/skipped_steps"] >= 2


@pytest.mark.parametrize("gpu", DEVICES)
def test_the_loss_stays_in_fp32_under_bf16(gpu):
    on_ranks(2, sharded, [("run", None)], gpu, "bf16")
    assert rows()[-1]["val/loss"] < rows()[1]["val/loss"]


def train_with_other_optimizers():
    import prodigyopt
    import schedulefree

    accelerator = sharding_accelerator("no", gpu=False)
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        settings = {"optimizer": schedulefree.AdamWScheduleFree, "eval_every": 2, "stop_after": stop}
        fit(Regression(), Points(), Points(7), accelerator, run_dir=run_dir, **settings)
    fit(supervised(), PAIRS, accelerator=accelerator, run_dir="flat", optimizer=prodigyopt.Prodigy, steps=1)


@pytest.mark.slow
def test_another_optimizer_resumes_when_sharded_or_is_warned_of_by_the_first_step():
    job = Job(train_with_other_optimizers, count=2)
    job.results()
    assert_same_run("run", "unbroken")
    assert re.findall(r"warning: (\w+) .* may not resume under FSDP", job.output) == ["Prodigy"]


WIDENED = {
    "optimizers": {"matrices": {"parameters": ["net.4.weight"], "optimizer": "Muon", "lr": 0.02}},
    "ema": 0.7,
    "freeze": ["net.0.weight"],
    "save_frozen": False,
    "clip_norm": 0.1,
    "micro_batch_size": 2,
    "eval_every": 2,
}


def train_widened():
    accelerator = sharding_accelerator("no", gpu=False)
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        fit(Regression(), Points(), Points(7), accelerator, run_dir=run_dir, stop_after=stop, **WIDENED)
    for entry in ({"phase": "head"}, {"start_step": 2}):
        with pytest.raises(at.InputError, match="FSDP cannot run several phases"):
            optimizers = {"head": {"parameters": "net.4"} | entry}
            fit(Regression(), accelerator=accelerator, run_dir="refused", optimizers=optimizers)

    class Meeting(Regression):
        loss, batch_loss = at.Task.loss, torch.var

    with pytest.raises(at.InputError, match="FSDP cannot run the two passes"):
        fit(Meeting(), accelerator=accelerator, run_dir="refused")


@pytest.mark.slow
def test_several_optimizers_ema_and_save_frozen_work_when_sharded_and_the_rest_is_refused():
    on_ranks(2, train_widened)
    assert_same_run("run", "unbroken")
    fit(Regression(), Points(), Points(7), run_dir="alone", **WIDENED)
    for file in ("model.safetensors", "ema.safetensors"):
        torch.testing.assert_close(saved("run", file), saved("alone", file), rtol=0, atol=2e-3)  # Muon works in bf16
    assert rows()[-1] == pytest.approx(rows("alone")[-1], rel=1e-2)


def clip_with_nothing_frozen():
    DTensor.full_tensor = gathered_plainly  # so that a machine with no GPU tries it too
    accelerator = sharding_accelerator("no", gpu=False, blocks=["Linear", "DecoderBlock"])
    fit(task := Regression(), accelerator=accelerator, clip_norm=0.1, micro_batch_size=4)
    return isinstance(task.net[0], FSDPModule)


def test_clipping_with_nothing_frozen_and_a_block_that_the_task_lacks():
    job = Job(clip_with_nothing_frozen, count=2)
    assert job.results() == [True, True] and "has no DecoderBlock" in job.output
    fit(Regression(), run_dir="alone", clip_norm=0.1, micro_batch_size=4)
    torch.testing.assert_close(saved("run"), saved("alone"))


def retrace(is_sharded):
    accelerator = sharding_accelerator("no", gpu=False) if is_sharded else None
    data = Points(32, noisy=True)
    data.x[3] = torch.nan
    settings = EVERYTHING | {"micro_batch_size": 2, "log_every": 1, "save_every": 2, "keep": None}

    def new(data):
        return trainer(Averaged(norm=False), data, Points(7), accelerator, run_dir=f"run-{is_sharded}", **settings)

    findings = new(Points(32, noisy=True)).check()
    original = new(data)
    original.fit()
    replays = [new(data).replay(step) for step in range(1, 5)]
    new(data).branch(f"branch-{is_sharded}", 3).fit()
    with pytest.raises(at.InputError, match="Build a new Task") if is_sharded else contextlib.nullcontext():
        original.replay(5)
    return findings, replays


@pytest.mark.slow
def test_check_replay_and_branch_work_when_sharded():
    _, expected = retrace(is_sharded=False)
    for findings, replays in on_ranks(2, retrace, True):
        assert findings.failed == []
        for replay, alone in zip(replays, expected, strict=True):
            assert replay.matches_log and replay.samples == alone.samples
            assert (replay.first_nonfinite, replay.nonfinite_samples) == (
                alone.first_nonfinite,
                alone.nonfinite_samples,
            )
            assert replay.grad_norms == pytest.approx(alone.grad_norms, rel=1e-4, nan_ok=True)
            assert replay.update_norms == pytest.approx(alone.update_norms, rel=1e-3)
    assert [replay.nonfinite_samples for replay in expected if replay.was_skipped] == [["point-3"]]
    assert_same_run("branch-True", "run-True")


def sharded_losses():
    from promises.test_usual_losses import Usual
    from usual_losses import LOSSES, collate, samples

    accelerator = sharding_accelerator("no", False, ["Conv2d"]) if "WORLD_SIZE" in os.environ else None
    size, results = 3 if accelerator else 10, []
    for name in ("ignore_index", "cross-entropy and batch Dice", "InfoNCE"):
        settings = {"steps": 2, "batch_size": 10, "micro_batch_size": size, "optimizer": "SGD", "lr": 0.1}
        config, data = at.TrainConfig(run_dir=f"{name}-{size}", **settings), samples()
        task = Usual(LOSSES[name][1])
        run = at.Trainer(task, data, config, val_data=data, accelerator=accelerator, collate_fn=collate).fit()
        results.append((saved(run.run_dir), torch.tensor(run.metrics["val/loss"])))
    return results


def test_a_loss_written_as_usual_is_exact_when_sharded():
    torch.testing.assert_close(on_ranks(2, sharded_losses)[0], sharded_losses())
