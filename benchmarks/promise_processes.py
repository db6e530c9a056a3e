"""Runs a job in real processes, which can be killed. They are forked from a server that has paid for the imports."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from dataclasses import dataclass

import torch
from promise_loops import PASSES, PAUSED, Net

TIMEOUT_S = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "accel_train.trainer", "lightning", "transformers.trainer"])


class TrialError(Exception):
    """The trial did not go as planned, so it says nothing about the library."""


@dataclass(frozen=True)
class Outcome:
    """What the main process had when its loop returned or raised. `steps` counts only those of this start."""

    weights: dict
    steps: int
    score: float | None
    error: str | None

    def finished(self):
        if self.error:
            raise TrialError(self.error)
        return self


def _rank(library, job, folder, rank, port):
    os.chdir(folder)
    tempfile.tempdir = str(folder)  # where Lightning stages a checkpoint: in view, and on the same file system
    os.environ |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled"}
    if job.processes > 1:
        os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(job.processes))
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    log = os.open(f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)

    net, score, error = Net(job), None, None
    try:
        score = library.train(job, net)
        if job.processes > 1:
            assert torch.distributed.get_world_size() == job.processes
            torch.distributed.barrier()
    except Exception as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}"
    if rank == 0:
        torch.save(Outcome(net.state_dict(), len(PASSES) // job.accumulation, score, error), "outcome.pt")


class Start:
    """One start of a job in a folder, which may hold an earlier start's checkpoints."""

    def __init__(self, library, job, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.processes = [
            _context.Process(target=_rank, args=(library, job, folder, rank, port)) for rank in range(job.processes)
        ]
        for process in self.processes:
            process.start()

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline or not all(process.is_alive() for process in self.processes):
                self.kill()
                raise TrialError("the job hung, or ended before it could be killed")
            time.sleep(0.0005)

    def wait_for_pause(self):
        self.wait_until((self.folder / PAUSED).exists)

    def go_on(self):
        (self.folder / PAUSED).unlink()

    def kill(self):
        """With SIGKILL."""
        for process in self.processes:
            process.kill()
            process.join()

    def outcome(self):
        for process in self.processes:
            process.join(TIMEOUT_S)
        codes = [process.exitcode for process in self.processes]
        self.kill()
        if any(code != 0 for code in codes):
            raise TrialError(f"the job hung or crashed, with the exit codes {codes}")
        return torch.load(self.folder / "outcome.pt", weights_only=False)
