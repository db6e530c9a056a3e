"""Hosts and a SLURM cluster for tests, in network namespaces from which nothing else can be reached."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}: see CONTRIBUTING.md")


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_for(condition, *logs, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "".join(Path(log).read_text()[-3000:] for log in logs if Path(log).exists())
        time.sleep(0.2)


class Host:
    """A namespace. The folder `disk` is its own, and is `self.disk` to the test."""

    def __init__(self):
        need("ip")
        self.name = f"accel-train-{uuid.uuid4().hex[:8]}"
        self.disk, self.log, self.started = Path(self.name), Path(f"{self.name}.log"), []
        if (made := subprocess.run(["ip", "netns", "add", self.name], capture_output=True, text=True)).returncode:
            pytest.skip(f"needs the right to make network namespaces ({made.stderr.strip()})")
        self.ip("link set lo up")
        self.disk.mkdir()
        Path("disk").mkdir(exist_ok=True)

    def ip(self, words):
        ip(f"-n {self.name} {words}")

    def start(self, *words):
        lead = ["ip", "netns", "exec", self.name, "sh", "-c", 'mount --bind "$0" disk && exec "$@"', self.disk]
        with self.log.open("a") as log:
            self.started.append(subprocess.Popen([*lead, *map(str, words)], stdout=log, stderr=log))
        return self.started[-1]

    def kill(self):
        """All that runs here, which is what `start` has started and their children."""
        for process in ip(f"netns pids {self.name}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(process), signal.SIGKILL)
        for process in self.started:
            process.kill()
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        ip(f"netns delete {self.name}")


@contextlib.contextmanager
def two_hosts():
    """At 10.0.0.1 and 10.0.0.2, with a cable between their interfaces `eth0`."""
    with Host() as first, Host() as second:
        first.ip(f"link add eth0 type veth peer name eth0 netns {second.name}")
        for number, host in enumerate((first, second), 1):
            host.ip(f"address add 10.0.0.{number}/24 dev eth0")
            host.ip("link set eth0 up")
        yield first, second


_SLURM = """
ClusterName=test
SlurmctldHost={hostname}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=127.0.0.1 NodeHostname={hostname} NodeAddr=127.0.0.1 Port=7001 CPUs=1
NodeName=127.0.0.2 NodeHostname={hostname} NodeAddr=127.0.0.1 Port=7002 CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def slurm(monkeypatch):
    """A controller and two nodes. Their names are addresses, so that they resolve. Yields the Host that has them."""
    need("munged", "slurmctld", "slurmd", "sbatch")
    with tempfile.TemporaryDirectory() as folder, Host() as host:  # a socket's path must be short
        host.ip("address add 127.0.0.2/8 dev lo")  # without which SLURM resolves nothing
        Path(folder, "slurm.conf").write_text(_SLURM.format(folder=folder, hostname=socket.gethostname().split(".")[0]))
        Path(folder, "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
        Path(folder, "key").write_bytes(os.urandom(64))
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        files = (f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed"))
        host.start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_for(Path(folder, "munge").exists, host.log)
        host.start("slurmctld", "-D")
        for node in ("127.0.0.1", "127.0.0.2"):
            host.start("slurmd", "-D", "-N", node)
        yield host
