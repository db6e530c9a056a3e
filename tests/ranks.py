"""Real processes for tests, forked from a server that has already paid for the imports."""

import gc
import importlib.util
import multiprocessing
import os
import socket
import sys
import time
import uuid
from pathlib import Path

import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest", "accel_train.cli.commands"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _child(file, name, args, environment, stem):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    spec = importlib.util.spec_from_file_location("scenario", file)
    scenario = sys.modules["scenario"] = importlib.util.module_from_spec(spec)  # where torch.compile can find it
    spec.loader.exec_module(scenario)
    result = getattr(scenario, name)(*args)
    if "WORLD_SIZE" in environment:
        assert torch.distributed.get_world_size() == int(environment["WORLD_SIZE"])
        torch.distributed.barrier()
    torch.save(result, f"{stem}.pt")
    sys.stderr.flush()


class Job:
    """A module-level function, running on `count` ranks with the environment that a launcher would give them."""

    def __init__(self, function, *args, count=1):
        folder = Path(".jobs").absolute()
        folder.mkdir(exist_ok=True)
        self.stems = [folder / uuid.uuid4().hex for _ in range(count)]
        self.processes, port = [], free_port()
        for rank, stem in enumerate(self.stems):
            names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            names |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
            environment = dict(os.environ) | ({key: str(value) for key, value in names.items()} if count > 1 else {})
            target = (function.__code__.co_filename, function.__name__, args, environment, str(stem))
            self.processes.append(_context.Process(target=_child, args=target))
            self.processes[-1].start()

    @property
    def output(self):
        return "".join(log.read_text() for stem in self.stems if (log := stem.with_suffix(".log")).exists())

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline and any(p.is_alive() for p in self.processes), self.output
            time.sleep(0.005)

    def exit_codes(self, timeout_s=180):
        deadline = time.monotonic() + timeout_s
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, f"the job hung:\n{self.output}"
        return [process.exitcode for process in self.processes]

    def results(self, timeout_s=180):
        assert not any(self.exit_codes(timeout_s)), self.output
        return [torch.load(stem.with_suffix(".pt"), weights_only=False) for stem in self.stems]


def on_ranks(count, function, *args):
    return Job(function, *args, count=count).results()
