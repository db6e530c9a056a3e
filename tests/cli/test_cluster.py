"""The launch files that we ship, on a real SLURM and on two hosts that share no disk."""

import os
import re
import sys
from pathlib import Path

import pytest
import troubled
from clusters import slurm, two_hosts, wait_for
from ranks import on_ranks
from toys import assert_identical, assert_same_run, saved

from accel_train.cli import main
from accel_train.config.files import bundled

pytestmark = pytest.mark.cluster

ACCELERATE = f"accelerate launch --config_file {bundled()['launch/multi-node']} --num_processes 2"
ACCELERATE += " --main_process_ip 10.0.0.1 --machine_rank {rank}"
TORCHRUN = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 10.0.0.1 --rdzv-conf is_host={is_first}"
TORCHRUN += " --local-addr 10.0.0.{number}"


@pytest.fixture(autouse=True)
def _this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[1]), str(Path(__file__).parents[2])]))
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def launch(hosts, launcher, *arguments):
    launchers = []
    for rank, host in enumerate(hosts):
        words = launcher.format(rank=rank, is_first=rank == 0, number=rank + 1).split()
        launchers.append(
            host.start("env", "GLOO_SOCKET_IFNAME=eth0", *words, troubled.__file__, "disk/run", *arguments)
        )
    return launchers


def exit_codes(hosts, launchers):
    wait_for(lambda: None not in [launcher.poll() for launcher in launchers], *(host.log for host in hosts))
    return [launcher.returncode for launcher in launchers]


def assert_finishes_as_unbroken(hosts, launchers):
    assert exit_codes(hosts, launchers) == [0, 0], [host.log.read_text() for host in hosts]
    assert "from step 1" in hosts[0].log.read_text() and not list(hosts[1].disk.iterdir())
    on_ranks(2, troubled.train, "unbroken")
    assert_same_run(hosts[0].disk / "run", "unbroken")


@pytest.mark.parametrize("dying", [None, 0, 1], ids=["the link", "the main host", "the other host"])
def test_the_job_ends_when_a_part_falls_silent_and_the_same_command_finishes_it(dying):
    with two_hosts() as hosts:
        launchers = launch(hosts, ACCELERATE, "wait")
        wait_for(Path("waiting").exists, *(host.log for host in hosts))
        hosts[1].ip("link set eth0 down")  # a host that loses its power says no goodbye either
        if dying is not None:
            hosts[dying].kill()
        Path("waiting").unlink()
        assert all(exit_codes(hosts, launchers))
        for rank in {0, 1} - {dying}:
            assert f"process {rank} exits, as it has not heard from process {1 - rank}" in hosts[rank].log.read_text()
        hosts[1].ip("link set eth0 up")
        assert_finishes_as_unbroken(hosts, launch(hosts, ACCELERATE))


@pytest.mark.parametrize("launcher", [ACCELERATE, TORCHRUN], ids=["static", "c10d"])
def test_the_launchers_of_two_hosts_restart_after_a_killed_worker(launcher):
    with two_hosts() as hosts:
        assert_finishes_as_unbroken(hosts, launch(hosts, f"{launcher} --max_restarts 1", "kill"))


CONFIG = """
task: {class_path: toys.Masked, init_args: {dropout: 0.2}}
train_data: {class_path: toys.Points, init_args: {noisy: true}}
steps: 1e6
batch_size: 8
micro_batch_size: 2
save_every: null
"""


def train_until(step):
    assert main(["train", "c.yaml", "--run_dir", "unbroken", "--stop_after", str(step)]) == 0


def test_slurm_signals_before_the_time_limit_and_the_requeued_job_goes_on(monkeypatch):
    """Only the resources differ from the bundled script's, and the signal comes as early as SLURM sends it."""
    Path("c.yaml").write_text(CONFIG)
    Path("job.sbatch").write_text(bundled()["launch/slurm"].read_text().replace("#SBATCH --gres=gpu:8\n", ""))
    flags = "--ntasks-per-node=1 --cpus-per-task=1 --time=5 --signal=USR1@200 --output=job.log"
    log = Path("job.log")
    with slurm(monkeypatch) as host:
        submit = ["env", "GLOO_SOCKET_IFNAME=lo", "sbatch", *flags.split(), "job.sbatch", "c.yaml", "--run_dir", "run"]
        assert host.start(*submit).wait() == 0, host.log.read_text()
        wait_for(lambda: log.exists() and re.search(r"resuming.*\nstep ", log.read_text(), re.DOTALL), host.log, log)
        assert host.start("scancel", "--signal=TERM", "1").wait() == 0
        wait_for(lambda: log.read_text().count("saved and stopped") == 2, host.log, log)
    first, last = map(int, re.findall(r"saved and stopped after step (\d+)", log.read_text()))
    assert f"from step {first}" in log.read_text() and "2 processes" in log.read_text()
    on_ranks(2, train_until, last)
    assert_identical(saved("run"), saved("unbroken"))
