"""FSDP2 on real CPU ranks, against the same runs in one process."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from plain import PAIRS, seeded, supervised
from ranks import Job, on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from toys import EVERYTHING, Averaged, Points, Regression, assert_identical, fit, rows, trainer

import accel_train as at
from accel_train.checkpoint.shards import open_tensors
from accel_train.cli import main

FILES = ("model.safetensors", "optimizer.safetensors", "ema.safetensors")
LINEAR = {"modules": ["net.[04]", "average.[04]"]}
NET = {"modules": ["net.[04]"]}
DEVICES = [False, pytest.param(True, marks=pytest.mark.gpu)]


def whole(run_dir):
    contents = open_tensors(run_dir, FILES)
    return {file: contents.tensors[file] for file in FILES}


def assert_same(a, b):
    assert_identical(whole(a), whole(b))
    assert rows(a) == rows(b)


def assert_close(a, b, **tolerances):
    torch.testing.assert_close(whole(a), whole(b), **({"rtol": 1e-4, "atol": 1e-4} | tolerances))
    assert rows(a) == [pytest.approx(row, rel=1e-3) for row in rows(b)]


def on_one_card(gpu):
    """Two shards on one card, which NCCL refuses. Gloo has no CUDA variant of the all-gather that DTensor uses."""
    if not gpu or torch.cuda.device_count() > 1:
        return

    def gathered_plainly(tensor, full_tensor=DTensor.full_tensor):
        if not tensor.placements[0].is_shard():
            return full_tensor(tensor)
        shards = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(shards, tensor.to_local().detach().cpu())
        return torch.cat(shards).to(tensor.device)

    os.environ["LOCAL_RANK"] = "0"
    torch.distributed.init_process_group("gloo")
    DTensor.full_tensor = gathered_plainly


class Checked(Averaged):
    def loss(self, outputs, batch):
        assert outputs.dtype == batch["y"].dtype == torch.float32
        return super().loss(outputs, batch)

    def preview(self, batch):
        return {"average": self.average(batch["x"])}


def train(run_dir, stop=None, **more):
    task, data = Checked(norm=False), Points(30, noisy=True)
    data.x[3] = torch.nan
    settings = EVERYTHING | {"steps": 9, "micro_batch_size": 3, "log_every": 2, "eval_every": 2, "tf32": False}
    fit(task, data, Points(7), run_dir=run_dir, stop_after=stop, ema=0.7, **settings | more)
    return task


def sharded(jobs, gpu=False, **settings):
    on_one_card(gpu)
    for job in jobs:
        weight = train(*job, **{"fsdp": LINEAR} | settings).net[0].weight
        assert isinstance(weight, DTensor) and len(weight.to_local()) < len(weight)


@pytest.mark.parametrize("gpu", DEVICES)
def test_sharded_runs_resume_exactly_and_move_to_and_from_unsharded_ones(gpu):
    task = train("alone")
    train("moved", 3)
    on_ranks(2, sharded, [("unbroken", None), ("run", 4), ("run", None), ("moved", 6)], gpu)
    train("moved")
    assert_same("run", "unbroken")
    assert_close("run", "alone"), assert_close("moved", "alone")
    assert rows()[-2]["train/skipped_steps"] >= 2

    assert main(["export", "run", "all.safetensors"]) == main(["inspect", "run"]) == 0
    torch.testing.assert_close(load_file("all.safetensors"), {k: v.cpu() for k, v in task.state_dict().items()})
    assert_identical(dict(at.load("run", Checked(norm=False)).state_dict()), load_file("all.safetensors"))
    assert_identical(
        at.load("run", Checked(norm=False), ema=True).net[0].weight.data, whole("run")[FILES[2]]["net.0.weight"]
    )

    from torch.distributed import checkpoint

    read = {"net.4.weight": torch.empty(3, 8)}
    checkpoint.load(read, storage_reader=checkpoint.HuggingFaceStorageReader(str(at.Run("run").last_checkpoint)))
    assert_identical(read["net.4.weight"], load_file("all.safetensors")["net.4.weight"])


def in_two_groups():
    sharded([("grouped", None), ("run", 3), ("run", 6)], fsdp=LINEAR | {"group_size": 2})
    sharded([("run", 7)])
    with pytest.raises(at.InputError, match="does not divide the 4 processes"):
        train("refused", fsdp={"group_size": 3})


@pytest.mark.slow
def test_groups_hold_one_copy_each_and_a_run_moves_between_any_counts():
    train("alone")
    on_ranks(4, in_two_groups)
    on_ranks(3, sharded, [("run", None)])
    assert_close("grouped", "alone"), assert_close("run", "alone")
    assert len(list(at.Run("grouped").last_checkpoint.glob("shard-*"))) == 2


def spoil_and_resume():
    sharded([("unbroken", None), ("run", 6)], save_every=2, keep=None)
    if torch.distributed.get_rank() == 0:
        Path("run/checkpoints/step-00000006/shard-00001-of-00002.safetensors").unlink()
        with Path("run/checkpoints/step-00000004/shard-00002-of-00002.safetensors").open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\x55")
    torch.distributed.barrier()
    sharded([("run", None)], save_every=2, keep=None)


def test_a_missing_or_damaged_shard_is_noticed():
    job = Job(spoil_and_resume, count=2)
    job.results()
    assert "shard-00001-of-00002.safetensors is missing" in job.output
    assert "shard-00002-of-00002.safetensors does not match" in job.output and "from step 2" in job.output
    assert_same("run", "unbroken")


def without_a_shared_disk():
    """A path under /proc/self/cwd is another folder for each process."""
    Path(own := f"machine-{os.environ['RANK']}").mkdir()
    os.chdir(own)
    sharded([("/proc/self/cwd/unbroken", None), ("/proc/self/cwd/run", 4), ("/proc/self/cwd/run", None)])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_machines_need_no_shared_disk():
    on_ranks(2, without_a_shared_disk)
    assert not list(Path("machine-1").iterdir())
    assert_same("machine-0/run", "machine-0/unbroken")


def in_bf16(gpu):
    sharded([("run", None)], gpu, precision="bf16")


@pytest.mark.parametrize("gpu", [pytest.param(False, marks=pytest.mark.slow), DEVICES[1]])
def test_the_loss_stays_in_fp32_under_bf16(gpu):
    on_ranks(2, in_bf16, gpu)
    assert rows()[-1]["val/loss"] < rows()[1]["val/loss"]


class Meeting(Regression):
    loss, batch_loss = at.Task.loss, torch.var


class Phased(Regression):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) * (1 if self.phase == "main" else 2)


class Tied(Regression):
    def __init__(self):
        super().__init__(width=4)
        self.net[1] = seeded(lambda: nn.Linear(4, 4))
        self.net[1].weight = self.net[0].weight


def kinds():
    import schedulefree

    head = {"parameters": ["net.4"]}
    return {
        "phases": (Phased, {"optimizers": {"head": head | {"phase": "head", "every": 2}}}),
        "start_step": (Regression, {"optimizers": {"head": head | {"start_step": 4}}}),
        "batch_loss": (Meeting, {}),
        "unfreeze": (Regression, {"unfreeze": {"net.0": 4}, "ema": 0.7, "save_frozen": False, "save_every": 1}),
        "left out": (Regression, {"freeze": ["net.0.weight"], "save_frozen": False, "clip_norm": 0.1}),
        "tied": (Tied, {}),
        "recomputed": (Regression, {"activation_checkpointing": ["net.0"]}),
        "schedule-free": (Regression, {"optimizer": schedulefree.AdamWScheduleFree}),
    }


def train_every_kind(is_sharded):
    for name, (kind, settings) in kinds().items():
        settings |= {"micro_batch_size": 2, "eval_every": 2, "fsdp": is_sharded and NET}
        for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)) if is_sharded else [("alone", None)]:
            fit(kind(), Points(), Points(7), run_dir=f"{name}/{run_dir}", stop_after=stop, **settings)
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)) if is_sharded else [("alone", None)]:
        task = Regression().requires_grad_(True)
        task.net[0].requires_grad_(False)
        for step in trainer(task, run_dir=f"by hand/{run_dir}", stop_after=stop, fsdp=is_sharded and NET).steps():
            task.net[0].requires_grad_(step >= 2)
    if not is_sharded:
        return
    import prodigyopt

    with pytest.raises(at.InputError, match=r"Prodigy keeps state .* cannot be restored under FSDP"):
        fit(supervised(), PAIRS, optimizer=prodigyopt.Prodigy, fsdp=True)
    with pytest.raises(at.InputError, match="cannot resize what FSDP has sharded"):
        task.edit_rows("net.4", keep=[0])


@pytest.mark.slow
def test_every_kind_of_training_resumes_and_equals_one_process():
    train_every_kind(is_sharded=False)
    on_ranks(2, train_every_kind, True)
    for name in [*kinds(), "by hand"]:
        assert_same(f"{name}/run", f"{name}/unbroken")
        assert_close(f"{name}/run", f"{name}/alone")
    assert "net.0.weight" not in whole("left out/run")["model.safetensors"]


def as_the_launcher_asks():
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP")
    os.environ.update(FSDP_TRANSFORMER_CLS_TO_WRAP="Linear,DecoderBlock", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    fit(task := Tied(), clip_norm=0.1, micro_batch_size=4)
    assert task.net[1].weight is task.net[0].weight
    os.environ["PARALLELISM_CONFIG_TP_SIZE"] = "2"
    with pytest.raises(at.InputError, match="tensor parallelism"):
        trainer(Regression())
    return isinstance(task.net[4], FSDPModule)


def test_a_launchers_config_shards_on_a_cpu_too_and_keeps_ties():
    job = Job(as_the_launcher_asks, count=2)
    assert job.results() == [True, True] and "has no DecoderBlock" in job.output
    fit(Tied(), run_dir="alone", clip_norm=0.1, micro_batch_size=4)
    assert_close("run", "alone")


PROJECT = """
import os, pathlib, torch
from torch import nn
import accel_train as at

class Net(at.Supervised):
    def __init__(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
        model[1].weight = model[0].weight
        super().__init__(model, nn.functional.mse_loss)
        self.register_buffer("shift", torch.randn(2))
        self.register_buffer("scale", torch.arange(1.0, 3.0), persistent=False)
        if not model[0].weight.is_meta:
            with open("built", "a") as file:
                file.write(os.environ.get("RANK", "-"))

    def predict(self, batch):
        return super().predict(batch) * self.scale + self.shift

def data():
    return [(x, x[:2]) for x in torch.rand(16, 4)]
"""


def command(*words):
    Path("built").write_text("") if os.environ.get("RANK", "0") == "0" else None
    assert main(["train", "net.yaml", *words]) == 0
    return Path("built").read_text()


def train_from_a_config():
    loading = ["--load_weights", "alone", "--freeze", "[model.2]", "--save_frozen", "false"]
    jobs = [["run", "--stop_after", "2"], ["run"], ["loaded", "--load_weights", "run"]]
    built = []
    for words in [*jobs, ["small", *loading, "--stop_after", "2"], ["small", *loading]]:
        built.append(command("--run_dir", *words))
        torch.distributed.barrier()
    assert main(["check", "net.yaml"]) == main(["replay", "run", "--step", "4"]) == 0
    return built


@pytest.mark.slow
def test_from_a_config_only_the_main_process_builds_the_weights_and_only_at_a_fresh_start():
    Path("sharded_project.py").write_text(PROJECT)
    Path("net.yaml").write_text("task: sharded_project.Net\ntrain_data: sharded_project.data\nsteps: 4\nfsdp: true\n")
    Job(command, "--run_dir", "alone").results()
    assert on_ranks(2, train_from_a_config)[0] == ["0", "", "", "0", ""]
    assert_close("run", "alone")
    Job(command, "--run_dir", "loaded-alone", "--load_weights", "run").results()
    assert_close("loaded", "loaded-alone")
    assert "model.2.weight" not in whole("small")["model.safetensors"]


def in_a_plain_loop():
    from torch.distributed.fsdp import fully_shard

    Accelerator(cpu=True)
    nets = [fully_shard(nn.Linear(4, 3)) for _ in range(2)]
    optimizers = [torch.optim.AdamW(net.parameters()) for net in nets]
    nets[0](torch.ones(4)).sum().backward()
    optimizers[0].step()
    at.save_checkpoint("run", nets[0], optimizers[0], step=1, background=True)
    at.wait_for_checkpoint()
    with pytest.raises(at.InputError, match="already holds step 1"):
        at.save_checkpoint("run", nets[0], step=1)
    at.load_checkpoint("run", nets[1], optimizers[1])
    states = [[net.weight, each.state[net.weight]["exp_avg"]] for net, each in zip(nets, optimizers, strict=True)]
    assert_identical(*([tensor.full_tensor() for tensor in state] for state in states))


@pytest.mark.slow
def test_a_plain_loop_saves_and_loads_shards():
    on_ranks(2, in_a_plain_loop)
    assert len(list(Path("run/checkpoints/step-00000001").glob("shard-*"))) == 2


def retrace(is_sharded):
    data = Points(32, noisy=True)
    data.x[3] = torch.nan
    settings = EVERYTHING | {"micro_batch_size": 2, "log_every": 1, "save_every": 2, "keep": None}

    def new(data):
        run_dir = f"run-{is_sharded}"
        return trainer(Averaged(norm=False), data, Points(7), run_dir=run_dir, fsdp=is_sharded and LINEAR, **settings)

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
    assert_same("branch-True", "run-True")


def sharded_losses():
    from promises.test_usual_losses import Usual
    from usual_losses import LOSSES, collate, samples

    size, results = 3 if "WORLD_SIZE" in os.environ else 10, []
    for name in ("ignore_index", "cross-entropy and batch Dice", "InfoNCE"):
        task = Usual(LOSSES[name][1])
        units = [path for path, module in task.named_modules() if isinstance(module, nn.Conv2d)]
        settings = {"steps": 2, "batch_size": 10, "micro_batch_size": size, "optimizer": "SGD", "lr": 0.1}
        config, data = at.TrainConfig(run_dir=f"{name}-{size}", fsdp={"modules": units}, **settings), samples()
        run = at.Trainer(task, data, config, val_data=data, collate_fn=collate).fit()
        results.append((whole(run.run_dir)["model.safetensors"], torch.tensor(run.metrics["val/loss"])))
    return results


def test_a_loss_written_as_usual_is_exact_when_sharded():
    torch.testing.assert_close(on_ranks(2, sharded_losses)[0], sharded_losses())
