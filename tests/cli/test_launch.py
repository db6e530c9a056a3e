"""The real launcher, with the configs that we ship."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import troubled
from accelerate import Accelerator
from accelerate.commands.config.config_args import load_config_from_file
from ranks import Job, free_port, on_ranks
from toys import Regression, assert_same_run, fit, saved, saved_steps

from accel_train.cli import main
from accel_train.config.files import bundled

CONFIG = """
task: {class_path: toys.Masked, init_args: {dropout: 0.2}}
train_data: {class_path: toys.Points, init_args: {noisy: true}}
val_data: {class_path: toys.Points}
run_dir: run
steps: 6
batch_size: 8
micro_batch_size: 2
"""


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    Path("c.yaml").write_text(CONFIG)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[1]), str(Path(__file__).parents[2])]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", os.pathsep.join([os.getcwd(), str(Path(sys.executable).parent), os.environ["PATH"]]))


def run_launcher(config, *flags, program=("-m", "accel_train", "train", "c.yaml")):
    from accelerate.commands.launch import launch_command, launch_command_parser

    words = ["--config_file", bundled()[f"launch/{config}"], *flags, *program]
    launch_command(launch_command_parser().parse_args(list(map(str, words))))


def launch(config, *flags):
    """`accelerate launch`, in a process that has imported torch already."""
    return Job(run_launcher, config, *flags)


def finish(*launchers):
    """When one launcher fails, the others would wait five minutes for it."""
    processes = [launcher.processes[0] for launcher in launchers]
    deadline = time.monotonic() + 300
    while None in (codes := [p.exitcode for p in processes]) and not any(codes) and time.monotonic() < deadline:
        time.sleep(0.02)
    output = "".join(launcher.output for launcher in launchers)
    for process in processes:
        process.terminate()
    assert codes == [0] * len(launchers), output
    return output


def assert_equals_one_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        assert main(["train", "c.yaml", "--run_dir", "alone"]) == 0
    torch.testing.assert_close(saved("run"), saved("alone"))


@pytest.mark.slow
def test_several_processes_without_a_gpu():
    output = finish(launch("multi-gpu", "--num_processes", 2, "--main_process_port", free_port()))
    assert output.count("on cpu, 2 processes") == 1
    assert_equals_one_process()


@pytest.mark.slow
def test_a_run_whose_launcher_is_killed_saves_and_exits():
    Path("c.yaml").write_text(CONFIG.replace("steps: 6", "steps: 20000\nsave_every: null\nlog_every: 1"))
    launcher = launch("one-gpu")
    launcher.wait_for(lambda: "step 1/" in launcher.output)
    launcher.processes[0].terminate()
    assert all(launcher.exit_codes())
    deadline = time.monotonic() + 120
    while "saved and stopped" not in launcher.output:
        assert time.monotonic() < deadline, launcher.output[-2000:]
        time.sleep(0.01)
    assert saved_steps()[0] < 20000


@pytest.mark.slow
def test_two_nodes_on_loopback():
    flags = ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    output = finish(*[launch("multi-node", *flags, "--machine_rank", rank) for rank in (0, 1)])
    assert output.count("on cpu, 2 processes") == 1
    assert_equals_one_process()


def restart_a_killed_worker(port, own):
    flags = ["--num_processes", 3, "--main_process_port", port, "--max_restarts", 1]
    run_launcher("multi-gpu", *flags, program=[troubled.__file__, "run", "kill", own])


@pytest.mark.slow
@pytest.mark.parametrize("own", ["", "own"], ids=["the Trainer's Accelerator", "the script's"])
def test_the_launcher_restarts_its_workers_and_the_run_goes_on_to_the_same_bits(own):
    assert "from step 1" in finish(Job(restart_a_killed_worker, free_port(), own))
    on_ranks(3, troubled.train, "unbroken")
    assert_same_run("run", "unbroken")


def test_the_other_launcher_configs_parse():
    assert load_config_from_file(str(bundled()["launch/one-gpu"])).num_processes == 1
    assert load_config_from_file(str(bundled()["launch/fsdp2"])).fsdp_config["fsdp_version"] == 2


def with_a_lonely_accelerator():
    fit(Regression(), accelerator=Accelerator())


def test_two_independent_runs_are_refused():
    job = Job(with_a_lonely_accelerator, count=2)
    assert job.exit_codes() == [1, 1] and "cpu=True" in job.output


@pytest.mark.slow
def test_the_slurm_script_requeues_after_its_signal():
    """With stand-ins for SLURM's two commands, as the real ones in test_cluster.py need root."""
    scripts = {
        "srun": 'echo $2 > cpus; shift 2; echo $$ > pid; SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 exec "$@"',
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
    }
    for name, body in scripts.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    command = ["bash", bundled()["launch/slurm"], "c.yaml", "--steps", "1e6", "--log_every", "1"]
    job = subprocess.Popen(command, env=os.environ | {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"})
    while not Path("run/metrics.jsonl").exists():
        assert job.poll() is None
        time.sleep(0.1)
    os.kill(int(Path("pid").read_text()), signal.SIGUSR1)
    assert job.wait(60) == 128 + signal.SIGUSR1
    assert Path("requeued").read_text() == "requeue 7\n" and saved_steps()
    assert Path("cpus").read_text() == "--cpus-per-task=8\n"
